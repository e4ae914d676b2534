"""The process at one moment: what each thread works for, and how much CPU time each has had."""

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ifrt_profiling.collect import tasks
from ifrt_profiling.collect.host import stacks
from ifrt_profiling.collect.host.awaiting import Awaiting, follow
from ifrt_py import Request
from ifrt_py.extend import REQUEST


class Schedule(NamedTuple):
    """A thread's running totals."""

    cpu_ns: int = 0
    core_wait_ns: int = 0
    wake_ups: int = 0


class Counters(NamedTuple):
    """What is kept of a moment, to compare a later one with.

    Attributes:
        ns: When it was, on the monotonic clock.
        process_cpu_ns: Of all threads, also those that have ended.
        schedules: For each Python thread but the watcher's, by its native id.
        has_all_threads: Whether native libraries' threads are among them, as while any is late.
    """

    ns: int
    process_cpu_ns: int
    schedules: dict[int, tuple[int, int, int]]
    has_all_threads: bool = False

    def schedule(self, native_id: int) -> Schedule:
        return Schedule(*self.schedules.get(native_id, ()))


class Thread(NamedTuple):
    ident: int
    native_id: int
    request: Request | None


class Peek(NamedTuple):
    """What cpp/peeker.cc saw at `ns`, while the watcher waited for the GIL.

    Each thread comes as its ident, its native id, the address of its request, and its stack.
    """

    ns: int
    threads: list[tuple[int, int, int, stacks.Stack]]


class Moment:
    """It reads stacks and tasks only when asked. `watcher` is the native id of the watcher.

    Attributes:
        overdue_ns: By how much the watcher came late, as it does when it has to wait for the GIL.
    """

    def __init__(
        self, native: Any, watcher: int, planned_ns: int, *, has_late_requests: bool
    ) -> None:
        self._native, self._watcher, self._threads = native, watcher, native.python_threads()
        schedules = native.schedules(has_late_requests, watcher)
        self.counters = Counters(
            time.monotonic_ns(), time.process_time_ns(), schedules, has_late_requests
        )
        self.overdue_ns = max(self.counters.ns - planned_ns, 0)
        self._stacks: dict[int, stacks.Stack] = {}
        self._by_request: dict[Request | None, list[Thread]] = {}
        self._tasks: dict[Any, dict[Request | None, list[Any]]] = {}

    @functools.cached_property
    def threads(self) -> dict[int, Thread]:
        """By ident."""
        return {
            ident: Thread(ident, native_id, (context and context.get(REQUEST)) or None)
            for ident, native_id, context in self._threads
        }

    def with_peek(self, peek: Peek, requests: Iterable[Request]) -> "Moment":
        """These counters, with the threads as they were then."""
        # A request that came later may have the address of one that is gone.
        by_address = {id(each): each for each in requests if each.received_ns <= peek.ns}
        then = copy.copy(self)
        then.threads, then._stacks, then._by_request = {}, {}, {}
        for ident, native_id, address, stack in peek.threads:
            then.threads[ident] = Thread(ident, native_id, by_address.get(address))
            then._stacks[ident] = stack
        return then

    def has_ended(self, thread: Thread) -> bool:
        """For a thread that a peek saw."""
        return thread.native_id != self._watcher and thread.native_id not in self.counters.schedules

    def threads_of(self, request: Request) -> list[Thread]:
        if not self._by_request:
            for thread in self.threads.values():
                self._by_request.setdefault(thread.request, []).append(thread)
        return self._by_request.get(request, [])

    def stack(self, ident: int) -> stacks.Stack:
        if ident not in self._stacks:
            self._stacks[ident] = self._native.stack_of_thread(ident)
        return self._stacks[ident]

    def collections(self, since_ns: int) -> list[tuple[int, int]]:
        """When the garbage collector's longer pauses since then began and ended."""
        return self._native.collections(since_ns)  # type: ignore[no-any-return]

    def awaiting(self, request: Request, first: Any) -> Awaiting:
        """What a request is waiting for, if `first` is the task that entered it."""
        return follow(
            first,
            lambda task: self._native.stack_of_coroutine(task.get_coro()),
            lambda: self._tasks_by_request(first.get_loop()).get(request, ()),
        )

    def is_loop_busy(self, thread: Thread, loop: Any) -> bool:
        """An idle uvloop has no frame of its own, and looks like the line that started it."""
        stack = self.stack(thread.ident)
        has_work = thread.request is not None or asyncio.current_task(loop) is not None
        return not stacks.is_idle_loop(stack) and (has_work or stacks.runs_callback(stack))

    def _tasks_by_request(self, loop: Any) -> dict[Request | None, list[Any]]:
        if loop not in self._tasks:
            found = self._tasks.setdefault(loop, {})
            with contextlib.suppress(RuntimeError):  # the loop's thread kept changing them
                for task in asyncio.all_tasks(loop):
                    found.setdefault(tasks.request_of(task), []).append(task)
        return self._tasks[loop]
