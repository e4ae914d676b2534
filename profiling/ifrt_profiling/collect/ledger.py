"""A record of every request and execution, always on."""

import collections
import itertools
import threading
from collections.abc import Sequence
from typing import Any

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.requests import Requests
from ifrt_profiling.collect.checks import check_client
from ifrt_profiling.collect.coverage import Coverage
from ifrt_profiling.collect.host.open_requests import MAX_LOOKS
from ifrt_profiling.collect.host.watch import HostWatch
from ifrt_profiling.collect.ledger_writer import LedgerWriter
from ifrt_profiling.collect.sampler import Samplers
from ifrt_profiling.store.ledger_file import BACKUPS, MAX_BYTES
from ifrt_profiling.store.merged_steps import StepMerger
from ifrt_profiling.store.schema import Looks
from ifrt_profiling.store.store import Entry, Store
from ifrt_profiling.text import identity, plain_key
from ifrt_py import Client, ExecutionRecord, OptionValue
from ifrt_py.extend import Compile, Event, RequestEnd, counts_as_loss, subscribe
from ifrt_py.extend.helpers import checks, files

_LOOKS_PER_REQUEST = 2  # on average, as few requests have any


class Ledger(Requests):
    """The latest requests and records. It needs no profiler. A context manager.

    It also watches the requests that are slower than usual, to explain their time on the host.

    Args:
        client: The client to watch. By default, every client of the process, also later ones.
        capacity: How many records, and how many requests, to keep in memory. The oldest go first.
        path: A JSON Lines file to which each of them is also appended. Only its owner can read it.
        max_bytes: The size at which that file becomes `path.1`, and each older one moves up.
        backups: How many of those older files to keep.
    """

    def __init__(
        self,
        client: Client | None = None,
        capacity: int = 100_000,
        *,
        path: files.FilePath | None = None,
        max_bytes: int = MAX_BYTES,
        backups: int = BACKUPS,
    ) -> None:
        capacity = checks.integer("capacity", capacity, 1)
        max_bytes = checks.integer("max_bytes", max_bytes, 1)
        backups = checks.integer("backups", backups, 1)
        check_client(client)
        self._records: collections.deque[ExecutionRecord] = collections.deque(maxlen=capacity)
        self._ends: collections.deque[RequestEnd] = collections.deque(maxlen=capacity)
        self._compiles: collections.deque[Compile] = collections.deque(maxlen=capacity)
        self._looks = collections.deque[Looks]()
        self._room_for_looks = _LOOKS_PER_REQUEST * capacity + MAX_LOOKS
        self._batches = self._forgotten = 0
        self._known_books: tuple[object, Books] | None = None
        self._lock = threading.Lock()
        self._writer = None if path is None else LedgerWriter(client, path, max_bytes, backups)
        self._for_memory = StepMerger(self._keep)
        self._stream = subscribe(self._for_memory, client)
        self._coverage, self._samplers = Coverage(client), Samplers(self._stream)
        self._host = HostWatch(self._stream, self._keep)
        self._stream.when_closed(self._end)

    def records(self, key: OptionValue | None = None) -> list[ExecutionRecord]:
        """The records of `key`, or all, in the order of their requests.

        A record arrives a moment after its execution ends; `flush` waits for it. The steps of an
        `Engine` that follow each other have one record, whose counter `engine.steps` counts them.
        """
        self._for_memory.release()
        with self._lock:
            kept = list(self._records)
        if key is not None:
            wanted = identity(plain_key(key))
            kept = [record for record in kept if identity(record.key) == wanted]
        return sorted(kept, key=lambda record: record.id)

    @property
    def dropped(self) -> int:
        """How many records, or requests that have none, are no longer in memory or never came."""
        return self._forgotten + self._stream.dropped

    @property
    def unwritten(self) -> int:
        """How many records did not reach the file, and how many other requests' outcomes."""
        return self._writer.unwritten if self._writer else 0

    @property
    def removed(self) -> int:
        """How many records were in the files that its rotation has deleted."""
        return self._writer.file.removed if self._writer else 0

    def flush(self) -> None:
        """Waits for the work in flight, and until its records are in memory and in the file."""
        self._stream.flush()
        self._for_memory.release()
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        """Flushes and stops recording. The records can still be read."""
        self._stream.flush()
        self._stream.close()
        self._for_memory.release()
        if self._writer is not None:
            self._writer.close()

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Ledger with {len(self._records)} records, {self.dropped} dropped>"

    def _end(self) -> None:
        self._coverage.close()
        self._host.close()

    def _keep_looks(self, event: Looks) -> None:
        with self._lock:
            self._looks.append(event)
            self._room_for_looks -= len(event.looks)
            while self._room_for_looks < 0:
                self._room_for_looks += len(self._looks.popleft().looks)
            self._batches += 1

    def _keep(self, events: Sequence[Any]) -> None:
        if isinstance(events[0], Looks):
            self._keep_looks(*events)
            return
        places = {ExecutionRecord: self._records, RequestEnd: self._ends, Compile: self._compiles}
        kept: Any = places[type(events[0])]
        with self._lock:
            excess = max(len(kept) + len(events) - kept.maxlen, 0)
            if kept is not self._records:
                leaving = itertools.islice(itertools.chain(kept, events), excess)
                excess = sum(map(counts_as_loss, leaving))
            kept.extend(events)
            self._forgotten += excess
            self._batches += 1

    def _books(self) -> Books:
        self._host.catch_up()
        in_progress, samples = self._stream.catch_up(), self._samplers.samples()
        self._for_memory.release()
        with self._lock:
            state = self._batches, [sample.record.id for sample in samples], in_progress
            if (known := self._known_books) is not None and known[0] == state:
                return known[1]
            records = list(self._records)
            others: list[Event | Looks] = [*self._compiles, *self._looks, *self._ends]
        ops, writer = {sample.record.id: sample.ops for sample in samples}, self._coverage.writer()
        entries = (Entry(record, ops.pop(record.id, ())) for record in records)
        store = Store().add_live(entries, others, writer)
        store.add_in_progress(in_progress, writer.writer)
        store.other_samples = [sample for sample in samples if sample.record.id in ops]
        store.dropped = self.dropped
        self._known_books = state, (books := Books(store.finish()))
        return books
