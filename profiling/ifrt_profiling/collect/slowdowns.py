"""Notices when an executable turns slow, so that a sampler can profile what nobody marked."""

import collections
import math
import statistics
import time
from collections.abc import Iterable

from ifrt_profiling.text import GENERATED_COUNTER
from ifrt_py import ExecutionRecord
from ifrt_py.extend import Shapes

SAMPLES = 3
"""How many runs to profile once it is slow, and as many once it has recovered, to compare with."""
PAUSE_SECONDS, OWN_PAUSE_SECONDS = 10.0, 60.0
"""The least time between two incidents of any executables, and of one."""
MAX_KINDS = 4096

_REMEMBERED, _ENOUGH, _IN_A_ROW = 64, 8, 3
_SLOWER, _LEAST_NS = 2.0, 1_000_000


class _History:
    """The runs of one executable at one set of shapes.

    Attributes:
        streak: How many in a row have been slow, or if it `is_slow`, how many have not.
    """

    def __init__(self) -> None:
        self.times = collections.deque[int](maxlen=_REMEMBERED)
        self.limit_ns, self.streak, self.count = math.inf, 0, 0
        self.is_slow = False

    def has_turned(self, ns: int) -> bool:
        """What is usual stands still while it is slow, or it would seem to recover by itself."""
        is_over = ns > self.limit_ns
        self.streak = self.streak + 1 if is_over != self.is_slow else 0
        if not self.is_slow:
            self.times.append(ns)
            self.count += 1
            if self.count % _ENOUGH == 0:
                usual = statistics.median(self.times)
                self.limit_ns = max(_SLOWER * usual, usual + _LEAST_NS)
        return self.streak >= _IN_A_ROW


class Slowdowns:
    """An executable is slow once some runs in a row take twice what is usual for their shapes.

    Attributes:
        wanted: For each executable, how many of its next runs to profile.
    """

    def __init__(self) -> None:
        self.wanted: dict[str, int] = {}
        self._histories: dict[tuple[str, Shapes], _History] = {}
        self._incidents: dict[str | None, float] = {}  # when the last began; None is for any

    def note(self, records: Iterable[ExecutionRecord]) -> None:
        """The members of a batch count as one run."""
        for record in {record.execution_id: record for record in records}.values():
            if record.first_run or record.error or record.execution_id is None:
                continue
            history = self._history(name := record.executable, record.input_shapes)
            steps = max(int(record.counters.get(GENERATED_COUNTER, 1)), 1)
            has_turned = history.has_turned((record.run_ns + record.shared_ns) // steps)
            if has_turned and (history.is_slow or self._may_begin_incident(name)):
                history.is_slow, history.streak = not history.is_slow, 0
                self.wanted[name] = SAMPLES

    def take(self, executable: str) -> bool:
        """Whether to profile the run that is about to be launched."""
        if (count := self.wanted.pop(executable, 0)) > 1:
            self.wanted[executable] = count - 1
        return count > 0

    def _history(self, name: str, shapes: Shapes) -> _History:
        history = self._histories.pop((name, shapes), None) or _History()
        self._histories[name, shapes] = history  # so the least recent is first
        if len(self._histories) > MAX_KINDS:
            del self._histories[next(iter(self._histories))]
        return history

    def _may_begin_incident(self, name: str) -> bool:
        now = time.monotonic()
        if now - self._incidents.get(None, -math.inf) < PAUSE_SECONDS:
            return False
        recent = {each: at for each, at in self._incidents.items() if now - at < OWN_PAUSE_SECONDS}
        if name not in recent:
            self._incidents = {**recent, name: now, None: now}
        return name not in recent
