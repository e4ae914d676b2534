"""One run of the profiler for a sampler, and the bounds on its memory and time."""

import contextlib
import ctypes
import functools
import mmap
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ifrt_profiling.store.store import Entry
from ifrt_py import ExecutionRecord, Op
from ifrt_py.backend import Tracer

ADMIT_SECONDS = 5.0
MAX_SECONDS = 60.0
# Stopping XLA's profiler takes several times the memory that it has filled.
MAX_GROWTH = 32 * 2**20

_POLL_SECONDS = 0.004


def joined(records: Iterable[ExecutionRecord], ops: Mapping[int, Sequence[Op]]) -> list[Entry]:
    """One process's records, each with what a tracer found for its execution."""
    ops_of = functools.cache(lambda execution_id: tuple(ops.get(execution_id, ())))
    return [Entry(record, ops_of(record.execution_id)) for record in records]


BLANK = (
    "the profiler gave no ops for work that ran, so it did not start; see the errors that XLA "
    "logged. On a GPU, check that CUPTI is installed and that no other tool is using it"
)


def is_blank(entry: Entry, tracer: object) -> bool:
    """Whether it lacks ops that the tracer should have found."""
    should_have_ops = getattr(tracer, "should_have_ops", None)
    record = entry.record
    return bool(
        not entry.ops
        and not record.error
        and should_have_ops
        and should_have_ops(record.execution_id)
    )


class Sampled(NamedTuple):
    """Whose execution it is. `request` is the request's id, or that of a plain call's record."""

    key: str
    request: int


class Session:
    """A profiler records all that runs, so it is stopped when the process has grown too much.

    Attributes:
        wanted: The executions that it is for, by the ids of their records.
        ended: The records that have come.
        reason: Why it was stopped early, if it was.
    """

    def __init__(self, start: Callable[[], Tracer], on_limit: Callable[["Session"], None]) -> None:
        self.wanted: dict[int, Sampled] = {}
        self.ended: dict[int, ExecutionRecord] = {}
        self.reason: str | None = None
        self.is_over = threading.Event()
        self._began, self._resident = time.monotonic(), _resident_bytes()
        self._tracer, self._on_limit = start(), on_limit
        self._ops: Mapping[int, Sequence[Op]] = {}
        self._stopped_ns = 0

    def watch(self) -> None:
        threading.Thread(target=self._watch, name="ifrt-sample", daemon=True).start()

    def age(self) -> float:
        return time.monotonic() - self._began

    def stop(self) -> None:
        """Only the first call counts."""
        if not self._stopped_ns:
            self._stopped_ns = time.time_ns()
            self._ops = self._tracer.stop()

    def covers(self, record: ExecutionRecord) -> bool:
        return self.reason is None or record.start_ns + record.total_ns <= self._stopped_ns

    def take_entries(self, records: Sequence[ExecutionRecord]) -> list[Entry]:
        """Those of `records` whose ops it has."""
        ops, self._ops = self._ops, {}
        entries = joined(records, ops)
        whole = [entry for entry in entries if not is_blank(entry, self._tracer)]
        if len(whole) < len(entries):
            self.reason = self.reason or BLANK
        return whole

    def _watch(self) -> None:
        while not self.is_over.wait(_POLL_SECONDS):
            if self.age() > MAX_SECONDS:
                self.reason = self.reason or f"it ran for over {MAX_SECONDS:g} s"
                self._on_limit(self)
            elif not self._stopped_ns and self._has_grown():
                self.reason = "the process ran too many ops, or grew too much, while it was sampled"
                self._on_limit(self)
        if self.reason is not None:
            # Memory that is free but resident would hide the next session's growth.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)

    def _has_grown(self) -> bool:
        # XLA's tracer knows how much of the growth may be programs' own buffers.
        excess = _resident_bytes() - self._resident - MAX_GROWTH
        return excess > 0 and excess > getattr(self._tracer, "buffer_bytes", 0)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # not Linux
        return 0
