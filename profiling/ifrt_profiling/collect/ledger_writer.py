"""Brings a client's events to a ledger's file."""

import contextlib
from collections.abc import Sequence

from ifrt_profiling.feed import Event, feed_of
from ifrt_profiling.store.ledger_file import LedgerFile
from ifrt_profiling.store.merged_steps import StepMerger
from ifrt_py import Client, Error

# A step waits for later ones for at most the sum of these two.
STEP_SECONDS, IDLE_SECONDS = 0.4, 0.2


class LedgerWriter:
    """An observer of its own, so that a slow disk holds up nothing else.

    It closes `file` when it is closed itself, as it is with its client and at the exit.
    """

    def __init__(self, client: Client, file: LedgerFile) -> None:
        self.file = file
        self._merger = merger = StepMerger(file.append)
        try:
            self._feed = feed = feed_of(client, self._take)
        except BaseException:
            file.close()
            raise
        file.missed = lambda: feed.dropped
        feed.when_idle(IDLE_SECONDS, lambda: merger.release(STEP_SECONDS))
        feed.when_closed(self._close_file)

    @property
    def unwritten(self) -> int:
        return self.file.lost + self._feed.dropped

    def flush(self) -> None:
        """Waits for the work in flight, and until its records are in the file."""
        self._feed.flush()
        self._release()

    def close(self) -> None:
        self._feed.close()

    def catch_up(self) -> None:
        """Writes what has ended, with no wait for the device."""
        self._feed.settle()
        self._release()

    def prepare_to_end(self) -> None:
        """The same, and closes the file unless work is in flight. A later record opens it again."""
        self.catch_up()
        if not self._feed.catch_up():
            self._close_file()

    def _take(self, events: Sequence[Event]) -> None:
        self._merger(events)
        self._merger.release(STEP_SECONDS)

    def _release(self) -> None:
        with contextlib.suppress(OSError, Error):  # `unwritten` has counted them
            self._merger.release()

    def _close_file(self) -> None:
        self._release()
        self.file.close()
