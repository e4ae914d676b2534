"""The one thread that looks at late requests, for as long as the process has a ledger."""

import asyncio
import collections
import contextlib
import gc
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ifrt_profiling.collect.host.looks import LateRequest
from ifrt_profiling.collect.host.moment import Counters, Moment
from ifrt_profiling.collect.host.usual import SOONEST_NS, Usual
from ifrt_profiling.store.schema import Looks
from ifrt_py import Request, extend
from ifrt_py.extend.helpers import OwnThread, native, once

MAX_OPEN = 65_536
MAX_LOOKS = 32
"""Of one request, that it holds before it hands them on."""

PERIOD_NS, LONGEST_PERIOD_NS = 10_000_000, 250_000_000
_LOOKS_PER_AGE = 20  # so a request that is open for long is looked at ever more rarely
_MAX_LOAD, _BURST_NS = 0.02, 2 * 10**9  # of a core, on average over that time
_LEARNED_PER_ROUND = 32
_HELD_NS = 5 * 10**9

_Entry: TypeAlias = tuple[Request, int, Any]  # with the thread and the task that entered it


class HostWatch:
    """Has the watcher's `Looks` go through a ledger's stream. Without the extension, none come.

    `observer` is the stream's own, and takes the last of them once the stream has closed.
    """

    def __init__(self, stream: extend.EventStream, observer: Callable[[Any], object]) -> None:
        self._stream, self._observer = stream, observer
        self._watcher = _watchers().join(self)

    def catch_up(self) -> None:
        """Queues all that has been seen so far."""
        if self._watcher is not None and not self._stream.is_closed:
            self._watcher.catch_up()

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            try:
                watcher.catch_up()
            finally:
                _watchers().leave(self)

    def offer(self, event: Looks, request: Request) -> None:
        if self._stream.covers(request) and self._stream.is_closed:
            self._observer([event])
        elif self._stream.covers(request):
            self._stream.offer(event)


class _Watchers:
    """Starts a watcher for the first ledger of the process, and stops it after the last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: _Watcher | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def join(self, member: HostWatch) -> "_Watcher | None":
        with self._lock:
            if (extension := native.extension("ifrt_profiling")) is not None:
                self._running = self._running or _Watcher(extension)
                self._running.members += (member,)
            return self._running

    def leave(self, member: HostWatch) -> None:
        with self._lock:
            if (watcher := self._running) is not None:
                watcher.members = tuple(each for each in watcher.members if each is not member)
                if not watcher.members:
                    self._running = None
                    watcher.stop()

    def _after_fork(self) -> None:
        watcher, self._running, self._lock = self._running, None, threading.RLock()
        if watcher is not None:
            watcher.stop()


@once
def _watchers() -> _Watchers:
    return _Watchers()


class _Watcher:
    """A request that is on time costs it an entry in a queue. It reads no stack for such a one."""

    def __init__(self, extension: Any) -> None:
        self.members: tuple[HostWatch, ...] = ()
        self._native, self._usual = extension, Usual()
        self._entered = collections.deque[_Entry](maxlen=MAX_OPEN)
        self._on_time: list[_Entry] = []
        self._late: dict[LateRequest, int] = {}  # with the time of the next look at each
        self._counters = Counters(0, 0, {})
        self._planned_ns: float = math.inf
        self._is_asleep = self._is_stopped = self._has_failed = False
        self._alarm, self._lock = queue.SimpleQueue[None](), threading.RLock()
        self._native_id = 0
        self._peeker = extension.Peeker(extend.REQUEST)
        self._thread = OwnThread(self._serve, "ifrt-watch")
        gc.callbacks.append(extension.on_collection)
        self._stop_hearing = extend.watch_blocks(self._note)

    def stop(self) -> None:
        self._is_stopped = True
        self._stop_hearing()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._native.on_collection)
        if self._thread.is_alive():
            self._peeker.stop()
            self._alarm.put(None)
            self._thread.join(1.0)

    def catch_up(self) -> None:
        with self._lock:
            self._round(may_look=False)
            for late in self._late:
                self._publish(late)
            if self._planned_ns < math.inf:
                self._peeker.expect_watcher(int(max(self._planned_ns, time.monotonic_ns())))

    def _note(self, request: Request) -> None:
        loop = asyncio._get_running_loop()
        self._entered.append((request, threading.get_ident(), loop and asyncio.current_task(loop)))
        if self._is_asleep:
            self._is_asleep, self._planned_ns = False, min(self._planned_ns, request.received_ns)
            self._peeker.expect_watcher(request.received_ns)
            self._alarm.put(None)

    def _serve(self) -> None:
        self._native_id = threading.get_native_id()
        used, paid_ns = 0, 0.0  # its CPU time so far, and by when it will have earned that
        while not self._is_stopped:
            has_traffic, due_ns = bool(self._entered), math.inf
            try:
                with self._lock:
                    due_ns = self._round(may_look=True)
            except Exception:
                self._forget_all()
            now, spent, used = (
                time.monotonic_ns(),
                time.thread_time_ns() - used,
                time.thread_time_ns(),
            )
            paid_ns = min(max(paid_ns, now - _BURST_NS) + spent / _MAX_LOAD, now + 10**9)
            self._planned_ns = soonest = max(now + PERIOD_NS, paid_ns)
            if not has_traffic and due_ns > soonest:  # then the next request has to wake it
                self._planned_ns, self._is_asleep = due_ns, True
                if self._entered:  # one came before it could know that
                    self._planned_ns = soonest
            self._sleep()
            self._is_asleep = False

    def _sleep(self) -> None:
        seconds = (self._planned_ns - time.monotonic_ns()) / 1e9
        if seconds < math.inf:
            self._peeker.expect_watcher(int(self._planned_ns))
        if seconds > 0 and not self._is_stopped:
            with contextlib.suppress(queue.Empty):
                self._alarm.get(timeout=None if seconds == math.inf else seconds)

    def _forget_all(self) -> None:
        self._on_time, self._late = [], {}
        if not self._has_failed:
            self._has_failed = True
            logging.getLogger("ifrt_profiling").exception("some host time will have no cause")

    def _round(self, *, may_look: bool) -> float:
        """Gives the time at which there is something to do, unless a request comes first."""
        now, peek = time.monotonic_ns(), self._peeker.take()
        next_late_ns = self._find_late(now)
        ended = [late for late in self._late if late.request.ended_ns]
        soon = now + PERIOD_NS // 2
        due = [late for late, ns in self._late.items() if peek or (may_look and ns <= soon)]
        if may_look or ended or due:
            planned = int(min(self._planned_ns, now))
            moment = Moment(
                self._native, self._native_id, planned, has_late_requests=bool(ended or due)
            )
            if peek and due:
                on_time = (request for request, _, _ in self._on_time)
                moment.use_peek(peek, [*on_time, *(late.request for late in self._late)])
            for late in due:
                # One that ended in the first half of the wait may have been gone at the peek.
                if not late.request.ended_ns or (
                    peek and late.request.ended_ns > (planned + now) / 2
                ):
                    self._look_at(late, moment)
            for late in ended:
                del self._late[late]
                self._usual.learn(late.request)
                late.finish(moment)
                self._publish(late)
            self._counters = moment.counters
        return min([next_late_ns, *self._late.values()])

    def _find_late(self, now: int) -> float:
        """Moves those that are late to `_late`, and gives the time at which the next will be."""
        entries = self._on_time + [self._entered.popleft() for _ in range(len(self._entered))]
        self._on_time, soonest = [], math.inf
        in_time = [e[0] for e in entries if 0 < e[0].ended_ns < e[0].received_ns + SOONEST_NS]
        others = [e for e in entries if not 0 < e[0].ended_ns < e[0].received_ns + SOONEST_NS]
        for entry in others[-MAX_OPEN:]:
            request = entry[0]
            if (late_ns := self._usual.late_at(request)) < (request.ended_ns or now):
                start = max(late_ns - PERIOD_NS, self._counters.ns, request.received_ns)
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
        held = late.looks
        if len(held) >= MAX_LOOKS or (held and late.seen_ns - held[0].start_ns > _HELD_NS):
            self._publish(late)

    def _publish(self, late: LateRequest) -> None:
        looks: Sequence[Any] = [look for look in late.take() if look.times or look.process_cpu_ns]
        if looks:
            offset = extend.epoch_offset()
            for look in looks:
                look.start_ns += offset
            event = Looks(late.request.request_id, tuple(looks), _cores())
            for member in self.members:
                member.offer(event, late.request)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 0
