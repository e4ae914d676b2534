"""Brings events to a ledger's file."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ifrt_profiling.collect.coverage import Coverage
from ifrt_profiling.collect.host.watch import HostWatch
from ifrt_profiling.store import schema
from ifrt_profiling.store.ledger_file import BACKUPS, MAX_BYTES, LedgerFile
from ifrt_profiling.store.merged_steps import StepMerger
from ifrt_profiling.store.store import Entry
from ifrt_py import Client, Error
from ifrt_py.extend import Event, subscribe
from ifrt_py.extend.helpers import files

# A step waits for later ones for at most the sum of these two.
STEP_SECONDS, IDLE_SECONDS = 0.4, 0.2
MAX_SAMPLE_OPS = 50_000


class LedgerWriter:
    """An observer of its own, so that a slow disk holds up nothing else.

    It closes its file when it is closed itself, as it is with its client and at the exit.
    With no client, it covers the process. The other arguments are `LedgerFile`'s.
    """

    def __init__(
        self,
        client: Client | None,
        path: files.FilePath,
        max_bytes: int = MAX_BYTES,
        backups: int = BACKUPS,
        spare_paths: Iterable[Path] | None = None,
    ) -> None:
        self._coverage = coverage = Coverage(client)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(coverage.close)
            self.file = file = LedgerFile(path, coverage.writer, max_bytes, backups, spare_paths)
            on_failure.callback(file.close)
            self._merger = merger = StepMerger(file.append)
            self._stream = stream = subscribe(self._take, client)
            self._host = HostWatch(stream, self._take)
            on_failure.pop_all()
        file.missed = lambda: stream.dropped
        stream.when_idle(IDLE_SECONDS, lambda: merger.release(STEP_SECONDS))
        stream.when_closed(self._end)

    @property
    def unwritten(self) -> int:
        return self.file.lost + self._stream.dropped

    def flush(self) -> None:
        """Waits for the work in flight, and until its records are in the file."""
        self._host.catch_up()
        self._stream.flush()
        self._release()

    def close(self) -> None:
        self._stream.close()

    def add_sample(self, entry: Entry) -> None:
        """Has a record's ops written too, unless so many would crowd out all else."""
        if 0 < len(entry.ops) <= MAX_SAMPLE_OPS:
            ops = list(map(schema.op_values, entry.ops))
            self._stream.offer(schema.Sample(entry.record.id, entry.record.start_ns, ops))

    def catch_up(self) -> None:
        """Writes what has ended, with no wait for the device."""
        self._host.catch_up()
        self._stream.settle()
        self._release()

    def prepare_to_end(self) -> None:
        """The same, and closes the file unless work is in flight. A later record opens it again."""
        self.catch_up()
        if not self._stream.catch_up():
            self._close_file()

    def _take(self, events: Sequence[Event]) -> None:
        self._merger(events)
        self._merger.release(STEP_SECONDS)

    def _release(self) -> None:
        with contextlib.suppress(OSError, Error):  # `unwritten` has counted them
            self._merger.release()

    def _end(self) -> None:
        self._coverage.close()
        with contextlib.suppress(OSError, Error):
            self._host.close()
        self._close_file()

    def _close_file(self) -> None:
        self._release()
        self.file.close()
