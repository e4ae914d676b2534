"""The process at one moment: what each thread works for, and how much CPU time each has had."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ifrt_profiling.collect.host import stacks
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


class Moment:
    """It reads stacks and tasks only when asked. `watcher` is the native id of the watcher.

    Attributes:
        overdue_ns: By how much the watcher came late, as it does when it has to wait for the GIL.
    """

    def __init__(
        self, native: Any, watcher: int, planned_ns: int, *, has_late_requests: bool
    ) -> None:
        self._native, self._threads = native, native.python_threads()
        schedules = native.schedules(has_late_requests, watcher)
        self.counters = Counters(
            time.monotonic_ns(), time.process_time_ns(), schedules, has_late_requests
        )
        self.overdue_ns = max(self.counters.ns - planned_ns, 0)
        self._stacks: dict[int, stacks.Stack] = {}
        self._tasks: dict[Any, dict[Request | None, list[Any]]] = {}

    @functools.cached_property
    def threads(self) -> dict[int, Thread]:
        """By ident."""
        return {
            ident: Thread(ident, native_id, (context and context.get(REQUEST)) or None)
            for ident, native_id, context in self._threads
        }

    def use_peek(self, peek: Iterable[Any], requests: Iterable[Request]) -> None:
        """Takes what cpp/peeker.cc saw, which knows a request only by its address."""
        by_address = {id(request): request for request in requests}
        self.threads = {}
        for ident, native_id, address, stack in peek:
            self.threads[ident] = Thread(ident, native_id, by_address.get(address))
            self._stacks[ident] = stack

    def threads_of(self, request: Request) -> list[Thread]:
        return self._by_request.get(request, [])

    def stack(self, ident: int) -> stacks.Stack:
        if ident not in self._stacks:
            self._stacks[ident] = self._native.stack_of_thread(ident)
        return self._stacks[ident]

    def collections(self, since_ns: int) -> list[tuple[int, int]]:
        """When the garbage collector's longer pauses since then began and ended."""
        return self._native.collections(since_ns)  # type: ignore[no-any-return]

    def awaiting(self, request: Request, first: Any) -> tuple[Any, stacks.Place]:
        """The task of a request that awaits at a line of the user's, and that line.

        `first` entered the request. Middleware may have left the handler to another task.
        """
        candidates: list[tuple[Any, stacks.Place]] = [(first, self._place_of(first))]
        others = self._tasks_by_request(first.get_loop()).get(request, ())
        candidates += ((task, self._place_of(task)) for task in others[:16] if task is not first)
        # The user's own middleware is outside the handler, so the first task is the last choice.
        return next((each for each in reversed(candidates) if each[1].is_users), candidates[-1])

    def _place_of(self, task: Any) -> stacks.Place:
        return stacks.place_of(self._native.stack_of_coroutine(task.get_coro()), is_in_loop=True)

    @functools.cached_property
    def _by_request(self) -> dict[Request | None, list[Thread]]:
        found: dict[Request | None, list[Thread]] = {}
        for thread in self.threads.values():
            found.setdefault(thread.request, []).append(thread)
        return found

    def _tasks_by_request(self, loop: Any) -> dict[Request | None, list[Any]]:
        if loop not in self._tasks:
            found = self._tasks.setdefault(loop, {})
            with contextlib.suppress(RuntimeError):  # the loop's thread kept changing them
                for task in asyncio.all_tasks(loop):
                    found.setdefault(_request_of(task), []).append(task)
        return self._tasks[loop]


def _request_of(task: Any) -> Request | None:
    """Before Python 3.12, a task tells only the garbage collector of its context."""
    contexts = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    return next((each.get(REQUEST) for each in contexts if type(each) is contextvars.Context), None)
