"""The order of the requests that wait."""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic

from ifrt_py.serving.admission.queued_request import Queued, Stage

MAX_TIMED_SHAPES = 4096

_REMEMBERED_EXECUTIONS = 8
_WASTED_IN_OVERLOAD = 2
_SAFETY_FACTOR = 2


class SortedRequests(Generic[Queued]):
    """Requests in the order of a key that is unique and never changes."""

    def __init__(self, key: Callable[[Queued], Any]) -> None:
        self._key = key
        self._requests: list[Queued] = []

    def add(self, request: Queued) -> None:
        bisect.insort(self._requests, request, key=self._key)

    def discard(self, request: Queued) -> None:
        index = bisect.bisect_left(self._requests, self._key(request), key=self._key)
        if self._requests[index : index + 1] == [request]:
            del self._requests[index]

    def first(self) -> Queued | None:
        return self._requests[0] if self._requests else None

    def last(self) -> Queued:
        return self._requests[-1]

    def __iter__(self) -> Iterator[Queued]:
        return iter(self._requests)

    def __len__(self) -> int:
        return len(self._requests)


class Backlog(SortedRequests[Queued]):
    """The requests in front of the device: the highest priority first, then the oldest.

    Under overload the oldest request is always about to expire, and serving it would make every
    answer late. Only then do requests that are short of time go last. How long one will take is a
    guess, so acting on it sooner would fail requests that could have been in time.
    """

    def __init__(self) -> None:
        super().__init__(lambda request: request.rank)
        self._durations: dict[object, collections.deque[float]] = {}
        self._longest: dict[object, float] = {}
        self._wasted = collections.deque[bool](maxlen=_REMEMBERED_EXECUTIONS)
        self._overloaded_until = 0.0

    def note_execution(self, requests: Sequence[Queued], seconds: float, now: float) -> None:
        """Learns from an execution that has ended, `seconds` after its launch."""
        shape = requests[0].shape
        if shape not in self._durations and len(self._durations) >= MAX_TIMED_SHAPES:
            oldest = next(iter(self._durations))
            del self._durations[oldest], self._longest[oldest]
        durations = self._durations.setdefault(
            shape, collections.deque(maxlen=_REMEMBERED_EXECUTIONS)
        )
        durations.append(seconds)
        # The second longest, so that one slow execution says nothing about the next.
        self._longest[shape] = sorted([0.0, *durations])[-2]
        # A request that was late only because it had waited.
        timeouts = [request.timeout or 0 for request in requests if request.deadline < now]
        patience = max((timeout for timeout in timeouts if timeout > seconds), default=0)
        self._wasted.append(patience > 0)
        if not self:
            self._wasted.clear()
            self._overloaded_until = 0.0
        elif patience and sum(self._wasted) >= _WASTED_IN_OVERLOAD:
            self._overloaded_until = now + patience

    def note_expiry(self, request: Queued, now: float) -> None:
        """Overload lasts while deadlines keep passing."""
        if now < self._overloaded_until:
            self._overloaded_until = max(self._overloaded_until, now + (request.timeout or 0))

    def at(self, stage: Stage) -> Iterator[Queued]:
        return (request for request in self if request.stage is stage)

    def may_be_late(self, request: Queued, now: float) -> bool:
        """Whether the queue is overloaded and the request has little time, for one of its shape."""
        if now >= self._overloaded_until:
            return False
        return request.deadline < now + _SAFETY_FACTOR * self._longest.get(request.shape, 0.0)

    def candidates(self, now: float, among: Iterable[Queued] | None = None) -> Iterator[Queued]:
        """The requests that could be launched, best first: all of them, or those of one tenant.

        Those that may be late go behind the others of their priority that have a deadline, and
        among themselves the latest deadline goes first.
        """
        waiting = (
            request
            for request in (self if among is None else among)
            if request.stage is Stage.WAITING
        )
        for _, equals in itertools.groupby(waiting, lambda request: request.priority):
            late: list[Queued] = []
            for request in equals:
                if self.may_be_late(request, now):
                    late.append(request)
                    continue
                if request.deadline == math.inf:
                    yield from sorted(late, key=lambda request: -request.deadline)
                    late = []
                yield request
            yield from sorted(late, key=lambda request: -request.deadline)
