"""Works out what one late request has been doing since the last look at it."""

import collections
import sys
from typing import Any

import msgspec

from ifrt_profiling.collect.host import stacks
from ifrt_profiling.collect.host.awaiting import Awaiting, waits_for_thread
from ifrt_profiling.collect.host.moment import Counters, Moment, Schedule, Thread
from ifrt_profiling.store.schema import HostCauseName, Look
from ifrt_py import Request

_Times = dict[HostCauseName, int]

_BUSY = 0.2  # of the time, for a thread to count as working
_LONGEST_GUESS_NS = 30_000_000


class LateRequest:
    """Times are on the monotonic clock.

    Args:
        ident: The thread that entered the request.
        task: The task that did, if one did.
        since: The counters from before the first look.
        start_ns: From when on that look is taken to hold.

    Attributes:
        looks: Those that nobody has taken yet.
        seen_ns: Up to when they reach.
    """

    def __init__(
        self, request: Request, ident: int, task: Any, since: Counters, start_ns: int
    ) -> None:
        self.request, self.seen_ns, self._since = request, start_ns, since
        self.looks: list[Look] = []
        self._ident, self._task = ident, task
        self._is_first, self._executions, self._core_wait_ns = True, 0, 0
        # Among several threads that take turns, the watcher sometimes gets the GIL at once.
        self._recent_overdue = collections.deque[int](maxlen=4)
        self._last: Look | None = None
        self._thread: Thread | None = None  # the one that worked for it at the last look
        self._awaited: Any = None
        self._is_loop_idle = False
        self._suspected: list[Look] = []

    def look(self, moment: Moment) -> None:
        awaiting = self._task and moment.awaiting(self.request, self._task)
        if threads := self._threads_that_matter(moment, awaiting):
            self._thread = thread = max(threads, key=lambda each: self._relevance(each, moment))
            place = self._place_of(thread.ident, moment)
            look = self._of_thread(thread, place, moment)
            self._suspected = []
        elif awaiting is not None:
            self._thread, look = None, self._of_task(awaiting, moment)
        else:  # as between the pieces of a streamed reply
            self._thread, look = None, self._blank({}, stacks.Place(), moment)
        self._add(
            look, moment, min(self.request.ended_ns or moment.counters.ns, moment.counters.ns)
        )

    def finish(self, moment: Moment) -> None:
        """For the time between the last look and its end. Its stack is gone, but not its thread."""
        last, end = self._last, self.request.ended_ns
        if end <= self.seen_ns and not self._is_first:
            return
        is_short = last is not None and end - self.seen_ns <= max(
            _LONGEST_GUESS_NS, self._age() // 5
        )
        place = stacks.Place(last.location, last.inside) if last and is_short else stacks.Place()
        thread = self._thread or (None if self._task else moment.threads.get(self._ident))
        if last and is_short and (thread is None or moment.overdue_ns < _LONGEST_GUESS_NS // 2):
            look = msgspec.structs.replace(last, process_cpu_ns=0, process_wait_ns=0)
            look.times = {c: ns for c, ns in last.times.items() if c != "garbage collection"}
        elif thread is not None:
            look = self._of_thread(thread, place, moment)
        else:
            look = self._blank({}, place, moment)
        self._add(look, moment, end)

    # A thread

    def _threads_that_matter(self, moment: Moment, awaiting: Awaiting | None) -> list[Thread]:
        """Another thread than the first may do work on the side, which holds nobody up."""
        threads = moment.threads_of(self.request)
        first = [each for each in threads if each.ident == self._ident]
        if first:
            is_waiting = waits_for_thread(moment.stack(self._ident))
        else:
            is_waiting = awaiting is None or awaiting.may_be_for_thread
        return threads if is_waiting else first

    def _relevance(self, thread: Thread, moment: Moment) -> tuple[bool, bool, int]:
        """Of several threads, one that computes, or else one that the first is waiting for."""
        cpu_ns = self._cpu_ns(thread, moment)
        return cpu_ns > _BUSY * self._period(moment), thread.ident != self._ident, cpu_ns

    def _of_thread(self, thread: Thread, place: stacks.Place, moment: Moment) -> Look:
        paused = self._paused_ns(moment, moment.counters.ns)
        period = max(self._period(moment) - paused, 1)
        change = self._change(thread, moment)
        computing = min(change.cpu_ns, period)
        # Linux counts a wait for a core once it is over, so what does not fit is kept for later.
        self._core_wait_ns += min(change.core_wait_ns, self._age() + period)
        core = min(self._core_wait_ns, period - computing)
        self._core_wait_ns -= core
        idle, gil = period - computing - core, 0

        overdue, turn_ns = moment.overdue_ns - paused, int(sys.getswitchinterval() * 1e9)
        others_ns = moment.counters.process_cpu_ns - self._since.process_cpu_ns - computing
        self._recent_overdue.append(overdue)
        if max(self._recent_overdue) > turn_ns // 2 and others_ns > _BUSY * period:
            # The watcher had to wait for the GIL. A thread that wants it too wakes once in each
            # turn, to ask for it; one that sleeps, or waits for a lock, does not.
            gil = min(change.wake_ups * turn_ns, idle)
        times: _Times = {
            "computing": computing,
            "waiting for a core": core,
            "waiting for the GIL": gil,
            "blocked": idle - gil,
        }
        return self._blank(times, place, moment, self._rival(thread, moment) if gil else None)

    def _rival(self, thread: Thread, moment: Moment) -> Thread | None:
        """The busiest other Python thread is taken to have held the GIL.

        If none was busy, it was one that has ended since, and whose CPU time can no longer be read.
        """
        others = [each for each in moment.threads.values() if each is not thread]
        busiest = max(others, key=lambda each: self._cpu_ns(each, moment), default=None)
        if busiest and self._cpu_ns(busiest, moment) > _BUSY * self._period(moment):
            return busiest
        ended = [each for each in others if moment.has_ended(each)]
        return ended[0] if len(ended) == 1 else None

    # A task

    def _of_task(self, awaiting: Awaiting, moment: Moment) -> Look:
        """While another task has the loop, only what follows tells if this one was kept waiting.

        It was not if the loop then stays idle, and the task still awaits the same thing. One look
        does not show that, as a loop also seems idle while it polls for what is overdue.
        """
        task, place = awaiting.task, awaiting.place
        awaited, self._awaited = self._awaited, getattr(task, "_fut_waiter", None)
        if awaited is not self._awaited:
            self._suspected = []
        loop, was_idle = moment.threads.get(self._ident), self._is_loop_idle
        self._is_loop_idle = loop is None or not moment.is_loop_busy(loop, task.get_loop())
        if not self._is_loop_idle:
            return self._blank({"blocked event loop": 1}, place, moment, loop)
        if was_idle and self._awaited is not None and not self._awaited.done():
            for look in self._suspected:
                look.times["awaiting"] = look.times.pop("blocked event loop")
                look.blocker_location, look.blocker_id = "", None
            self._suspected = []
        return self._blank({"awaiting": 1}, place, moment)

    # Both

    def take(self) -> list[Look]:
        """The looks so far, which then no longer change."""
        looks, self.looks, self._suspected = self.looks, [], []
        return looks

    def _blank(
        self, shares: _Times, place: stacks.Place, moment: Moment, blocker: Thread | None = None
    ) -> Look:
        """A look whose times are only in proportion, and which `_add` will place in time."""
        look = Look(0, 0, shares, place.location, place.inside)
        if blocker is not None:
            look.blocker_location = self._place_of(blocker.ident, moment).location
            look.blocker_id = blocker.request.request_id if blocker.request else None
        if self._since.has_all_threads:
            for native_id, (cpu_ns, wait_ns, _) in moment.counters.schedules.items():
                cpu_before, wait_before, _ = self._since.schedules.get(native_id, (0, 0, 0))
                look.process_cpu_ns += max(cpu_ns - cpu_before, 0)
                look.process_wait_ns += max(wait_ns - wait_before, 0)
        return look

    def _add(self, look: Look, moment: Moment, end: int) -> None:
        if self._is_first:  # a pause is known exactly, also from before the request was late
            for began, ended in reversed(moment.collections(self.request.received_ns)):
                began = max(began, self.request.received_ns)
                if (ns := min(ended, self.seen_ns) - began) > 0:
                    self.looks.append(Look(began, ns, {"garbage collection": ns}, look.location))
        if end > self.seen_ns:
            look.start_ns, look.duration_ns = self.seen_ns, end - self.seen_ns
            paused, whole = self._paused_ns(moment, end), sum(look.times.values())
            rest = look.duration_ns - paused
            times = {cause: ns * rest // whole for cause, ns in look.times.items() if ns}
            times["garbage collection"] = paused
            look.times = {cause: ns for cause, ns in times.items() if ns}
            self._last, self.seen_ns = msgspec.structs.replace(look, times=dict(look.times)), end
            if not self._has_extended_last(look):
                self.looks.append(look)
                self._suspected += [look] if "blocked event loop" in look.times else []
        self._is_first, self._since = False, moment.counters
        self._executions = self.request.executions

    def _has_extended_last(self, look: Look) -> bool:
        """Looks are joined if they saw the same, with no execution launched between them."""
        if self._is_first or not self.looks or self._executions != self.request.executions:
            return False
        last = self.looks[-1]
        if _what_was_seen(last) != _what_was_seen(look):
            return False
        if "blocked event loop" in look.times and not self._suspected:  # the last is certain
            return False
        last.duration_ns += look.duration_ns
        last.process_cpu_ns += look.process_cpu_ns
        last.process_wait_ns += look.process_wait_ns
        for cause, ns in look.times.items():
            last.times[cause] = last.times.get(cause, 0) + ns
        return True

    def _place_of(self, ident: int, moment: Moment) -> stacks.Place:
        return stacks.place_of(moment.stack(ident), is_in_loop=self._task is not None)

    def _age(self) -> int:
        return self.seen_ns - self.request.received_ns

    def _period(self, moment: Moment) -> int:
        """The time that the difference of the counters is for, as far as it is this request's."""
        return moment.counters.ns - max(self._since.ns, self.request.received_ns)

    def _cpu_ns(self, thread: Thread, moment: Moment) -> int:
        return self._change(thread, moment).cpu_ns

    def _change(self, thread: Thread, moment: Moment) -> Schedule:
        """A thread that is new began with none."""
        now, then = (each.schedule(thread.native_id) for each in (moment.counters, self._since))
        return Schedule(*(max(a - b, 0) for a, b in zip(now, then, strict=True)))

    def _paused_ns(self, moment: Moment, end: int) -> int:
        pauses = moment.collections(self.seen_ns)
        return sum(max(min(ended, end) - max(began, self.seen_ns), 0) for began, ended in pauses)


def _what_was_seen(look: Look) -> tuple[object, ...]:
    causes = {"awaiting", "blocked event loop", "garbage collection"} & look.times.keys()
    return look.location, look.inside, look.blocker_location, look.blocker_id, causes
