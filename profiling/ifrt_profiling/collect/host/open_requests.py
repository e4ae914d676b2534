"""The requests that the watcher knows of, and one round of its work on them."""

import collections
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ifrt_profiling.collect.host.looks import LateRequest
from ifrt_profiling.collect.host.moment import Counters, Moment, Peek
from ifrt_profiling.collect.host.usual import SOONEST_NS, Usual
from ifrt_profiling.store.schema import Looks
from ifrt_py import Request, extend

MAX_OPEN = 65_536
MAX_LOOKS = 32
"""Of one request, that it holds before it hands them on."""

PERIOD_NS, LONGEST_PERIOD_NS = 10_000_000, 250_000_000
CALM_PERIOD_NS = 25_000_000
"""Between two rounds while requests come and go, and none is late."""
LONGEST_WATCH_NS = 3600 * 10**9  # as a request whose task was forgotten never ends
_LOOKS_PER_AGE = 10  # so a request that is open for long is looked at ever more rarely
_LEARNED_PER_ROUND = 32
_HELD_NS = 5 * 10**9

_Entry: TypeAlias = tuple[Request, int, Any]


class OpenRequests:
    """A request that is on time costs an entry in a queue, and no stack is read for it.

    Attributes:
        entered: The new ones, each with the thread and the task that entered it. Any thread adds.
        watcher_id: The native id of the watcher's thread, whose own CPU time does not count.
    """

    def __init__(
        self,
        extension: Any,
        take_peeks: Callable[[], list[Any]],
        publish: Callable[[Looks, Request], object],
    ) -> None:
        self.entered, self.watcher_id = collections.deque[_Entry](maxlen=MAX_OPEN), 0
        self._native, self._publish_event, self._usual = extension, publish, Usual()
        self._on_time: list[_Entry] = []
        self._late: dict[LateRequest, int] = {}  # with the time of the next look at each
        self._counters, self._looks_back = Counters(0, 0, {}), False
        self._take_peeks, self._peeks = take_peeks, list[Peek]()

    def round(self, planned_ns: float) -> float:
        """Gives the time at which there is something to do, unless a request comes first.

        A long call can take the GIL between any two of its lines.
        """
        now = time.monotonic_ns()
        entries = self._on_time + [self.entered.popleft() for _ in range(len(self.entered))]
        planned, next_late_ns = int(min(planned_ns, now)), self._find_late(entries, now)
        ended = [late for late in self._late if late.request.ended_ns]
        peeks = self._peeks + [Peek(*each) for each in self._take_peeks()]
        due = [late for late, ns in self._late.items() if peeks or ns <= now + PERIOD_NS // 2]
        moment = Moment(
            self._native, self.watcher_id, planned, has_late_requests=bool(ended or due)
        )

        @functools.cache
        def peeked(index: int) -> Moment:
            # Whoever held the GIL may have ended, and as soon as is usual for it.
            recent = (request for request, _, _ in entries)
            return moment.with_peek(peeks[index], [*recent, *(late.request for late in self._late)])

        for late in due:
            if (index := _middle_peek(peeks, late, moment.counters.ns)) is not None:
                self._look_at(late, peeked(index))
            elif not late.request.ended_ns:
                self._look_at(late, moment)
        for late in ended:
            self._late.pop(late, None)
            self._usual.learn(late.request)
            late.finish(moment)
            self._publish(late)
        # What began after this round did is for the next, which must look back that far.
        self._peeks = [peek for peek in peeks if peek.ns > now]
        self._looks_back = moment.counters.ns - now > PERIOD_NS and not self._looks_back
        if not self._looks_back:
            self._counters = moment.counters
        return min([next_late_ns, *self._late.values()])

    @property
    def has_late(self) -> bool:
        return bool(self._late)

    def publish_all(self) -> None:
        for late in self._late:
            self._publish(late)

    def forget_all(self) -> None:
        self._on_time, self._late = [], {}

    def _find_late(self, entries: Sequence[_Entry], now: int) -> float:
        """Moves those that are late to `_late`, and gives the time at which the next will be."""
        self._on_time, soonest = [], math.inf
        in_time = [e[0] for e in entries if 0 < e[0].ended_ns < e[0].received_ns + SOONEST_NS]
        others = [e for e in entries if not 0 < e[0].ended_ns < e[0].received_ns + SOONEST_NS]
        for entry in others[-MAX_OPEN:]:
            request = entry[0]
            if (late_ns := self._usual.late_at(request)) < (request.ended_ns or now):
                start = max(late_ns - CALM_PERIOD_NS, self._counters.ns, request.received_ns)
                if len(self._late) < MAX_OPEN:
                    self._late[LateRequest(*entry, self._counters, start)] = now
            elif request.ended_ns:
                in_time.append(request)
            else:
                self._on_time.append(entry)
                soonest = min(soonest, late_ns)
        for request in in_time[-_LEARNED_PER_ROUND:]:
            self._usual.learn(request)
        return soonest

    def _look_at(self, late: LateRequest, moment: Moment) -> None:
        late.look(moment)
        age = late.seen_ns - late.request.received_ns
        self._late[late] = late.seen_ns + min(age // _LOOKS_PER_AGE, LONGEST_PERIOD_NS)
        if age > LONGEST_WATCH_NS:
            del self._late[late]
            self._publish(late)
        held = late.looks
        if len(held) >= MAX_LOOKS or (held and late.seen_ns - held[0].start_ns > _HELD_NS):
            self._publish(late)

    def _publish(self, late: LateRequest) -> None:
        looks = [look for look in late.take() if look.times or look.process_cpu_ns]
        if looks:
            offset = extend.epoch_offset()
            for look in looks:
                look.start_ns += offset
            event = Looks(late.request.request_id, tuple(looks), _cores())
            self._publish_event(event, late.request)


def _middle_peek(peeks: Sequence[Peek], late: LateRequest, now: int) -> int | None:
    """The index of the one that best stands for the request's time since the last look at it."""
    start, end = late.seen_ns, late.request.ended_ns or now
    inside = (index for index, peek in enumerate(peeks) if start <= peek.ns <= end)
    return min(inside, key=lambda index: abs(2 * peeks[index].ns - start - end), default=None)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 0
