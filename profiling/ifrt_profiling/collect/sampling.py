"""The bounds on the memory and the time of a sampler's session."""

import mmap
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ifrt_profiling.collect.session import Session
from ifrt_py import ExecutionRecord
from ifrt_py.extend.helpers import OwnThread, release_free_memory

ADMIT_SECONDS = 5.0
MAX_SECONDS = 60.0
# Stopping XLA's profiler takes several times the memory that it has filled.
MAX_GROWTH = 32 * 2**20

_POLL_SECONDS = 0.004


class Sampled(NamedTuple):
    """Whose execution it is. `request` is the request's id, or that of a plain call's record."""

    key: str
    request: int


class Sampling:
    """The executions that one session is for. It is stopped when the process has grown too much.

    Attributes:
        wanted: Those executions, by the ids of their records.
        ended: The records that have come.
        launches: The ids of the executions themselves.
        reason: Why it was stopped early, if it was.
        blank: For each record that came without its ops, why.
    """

    def __init__(self) -> None:
        self.launches: set[int] = set()
        self.session = Session(self.launches)
        self.blank: dict[int, str] = {}
        self.wanted: dict[int, Sampled] = {}
        self.ended: dict[int, ExecutionRecord] = {}
        self.reason: str | None = None
        self.is_over = threading.Event()
        self._began, self._resident = time.monotonic(), _resident_bytes()

    def watch(self, on_limit: Callable[["Sampling"], None]) -> None:
        OwnThread(lambda: self._watch(on_limit), "ifrt-sample")

    def age(self) -> float:
        return time.monotonic() - self._began

    def covers(self, record: ExecutionRecord) -> bool:
        return self.reason is None or record.start_ns + record.total_ns <= self.session.stopped_ns

    def _watch(self, on_limit: Callable[["Sampling"], None]) -> None:
        while not self.is_over.wait(_POLL_SECONDS):
            if self.age() > MAX_SECONDS:
                self.reason = self.reason or f"it ran for over {MAX_SECONDS:g} s"
                on_limit(self)
            elif not self.session.stopped_ns and self._has_grown():
                self.reason = "the process ran too many ops, or grew too much, while it was sampled"
                on_limit(self)
        if self.reason is not None:
            # Memory that is free but resident would hide the next session's growth.
            release_free_memory()

    def _has_grown(self) -> bool:
        # A tracer knows how much of the growth may be programs' own buffers.
        excess = _resident_bytes() - self._resident - MAX_GROWTH
        return excess > 0 and excess > sum(each.buffer_bytes for each in self.session.tracers)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # not Linux
        return 0
