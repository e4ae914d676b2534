"""What the exporters of live events have in common."""

import abc
import atexit
import collections
import contextlib
import math
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Self

from ifrt_profiling.collect.meter import Meter
from ifrt_py import Client, DeadlineExceededError, ExecutionRecord, extend

SETTLE_SECONDS = 0.5
_PERIOD_SECONDS = 0.25
_PATIENCE_SECONDS = 5.0


class Exporter(abc.ABC):
    """An observer, and a context manager. If it fails or falls behind, no execution notices.

    A record's bill depends on what ran beside it, and an export cannot be taken back. So events
    wait for `SETTLE_SECONDS`, and are then exported in order, on the observer's thread.
    """

    def _start(self, client: Client | None, on_launch: extend.LaunchHook | None = None) -> None:
        self._waiting = collections.deque[tuple[float, Sequence[extend.Event]]]()  # with arrivals
        self._meter, self._looked, self._exports = Meter(), time.monotonic(), 0
        self._in_flight_at_close: Sequence[extend.Event] = ()
        self._has_started, self._is_ending, self._has_ended = (threading.Event() for _ in range(3))
        self._stream = extend.subscribe(self._take, client, on_launch)
        self._stream.when_idle(_PERIOD_SECONDS, self._look)
        self._stream.when_closed(self._end)
        self._has_started.set()
        atexit.register(self._before_exit)  # so before an SDK that was set up earlier shuts down

    @abc.abstractmethod
    def _export_records(self, records: Sequence[ExecutionRecord], device_ns: Sequence[int]) -> None:
        """The members of a batch come together."""

    @abc.abstractmethod
    def _export_end(self, end: extend.RequestEnd) -> None:
        """It is called once for each request, as nothing can replace an outcome that is out."""

    @property
    def errors(self) -> int:
        """How many times exporting raised. The first is logged."""
        return self._stream.errors

    @property
    def dropped(self) -> int:
        """How many records it missed by falling behind."""
        return self._stream.dropped

    def flush(self, timeout: float | None = None) -> None:
        """Waits for the work in flight, then at most `timeout` for its records to be exported."""
        self._stream.flush(timeout)
        self._export_all(timeout)

    def close(self) -> None:
        """Exports what has ended, and stops."""
        self._in_flight_at_close = self._stream.in_progress()
        self._stream.close()
        exports = -1
        while self._is_ending.is_set() and exports < self._exports:  # or it is stuck
            exports = self._exports
            self._has_ended.wait(_PATIENCE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.errors} errors, {self.dropped} dropped>"

    def _take(self, events: Sequence[extend.Event]) -> None:
        self._has_started.wait()
        if not isinstance(events[0], extend.Compile):
            self._waiting.append((time.monotonic(), events))
        if time.monotonic() - self._looked > _PERIOD_SECONDS:
            self._look()

    def _look(self, settle_seconds: float = SETTLE_SECONDS) -> None:
        """Sees what is in flight. All that has ended by then is queued ahead of the release."""
        self._looked = now = time.monotonic()
        if self._waiting and self._waiting[0][0] <= now - settle_seconds:
            in_flight = self._stream.in_progress()
            self._stream.call_in_turn(lambda: self._release(now - settle_seconds, in_flight))

    def _export_all(self, timeout: float | None) -> None:
        self._stream.call_in_turn(lambda: self._look(0))
        for _ in range(2):  # for the look, and then for the release that it has queued
            self._stream.wait(timeout)

    def _before_exit(self) -> None:
        with contextlib.suppress(DeadlineExceededError):
            if not self._stream.is_closed:
                self._stream.in_progress()  # which queues what has just ended
                self._export_all(_PATIENCE_SECONDS)

    def _end(self) -> None:
        self._is_ending.set()
        try:
            self._release(math.inf, self._in_flight_at_close)
        finally:
            atexit.unregister(self._before_exit)
            self._has_ended.set()

    def _release(self, arrived_by: float, in_flight: Sequence[extend.Event]) -> None:
        due = []
        while self._waiting and self._waiting[0][0] <= arrived_by:
            due.append(self._waiting.popleft()[1])
        later = _records([*(events for _, events in self._waiting), in_flight])
        bills = iter(self._meter.bill(_records(due), later))
        for events in due:
            try:
                if records := _records([events]):
                    self._export_records(records, [next(bills) for _ in records])
                for event in events:
                    if isinstance(event, extend.RequestEnd) and not event.is_revision:
                        self._export_end(event)
            except Exception as error:
                self._stream.count_error(error)
            self._exports += 1


def _records(batches: Iterable[Sequence[extend.Event]]) -> list[ExecutionRecord]:
    return [event for events in batches for event in events if isinstance(event, ExecutionRecord)]


def encodable(text: str) -> str:
    """`text` with its lone surrogates escaped. One of them fails a whole scrape or batch."""
    return text.encode(errors="backslashreplace").decode()
