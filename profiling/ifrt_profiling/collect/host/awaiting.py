"""Follows what a request's first task awaits, and so passes over work that nobody waits for."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ifrt_profiling.collect.host import stacks

_MAX_TASKS = 16
# Where a task waits for other tasks, without saying for which.
_FOR_TASKS = ("/starlette/middleware/base.py", "/asyncio/taskgroups.py", "/handlers/asgi.py")
_FUNCTIONS_FOR_TASKS = ("_wait", "wait_for", "TaskGroup.__aexit__")
# Where a task or a thread waits for another thread.
_FOR_THREADS = (
    *("/anyio/to_thread.py", "/asyncio/threads.py", "/asgiref/sync.py"),
    *("/concurrent/futures/_base.py", "/queue.py"),
)


class Awaiting(NamedTuple):
    """The task at the end of the chain, and where it is suspended."""

    task: Any
    stack: stacks.Stack

    @property
    def place(self) -> stacks.Place:
        return stacks.place_of(self.stack, is_in_loop=True)

    @property
    def may_be_for_thread(self) -> bool:
        """A bare future, as from `run_in_executor`, has no frames of Python's own."""
        is_in_python = bool(self.stack) and "/asyncio/" in self.stack[0][0]
        return waits_for_thread(self.stack) or not is_in_python


def waits_for_thread(stack: stacks.Stack) -> bool:
    return any(file.endswith(_FOR_THREADS) or name == "Thread.join" for file, name, _ in stack[:8])


def follow(
    first: Any, stack_of: Callable[[Any], stacks.Stack], others: Callable[[], Sequence[Any]]
) -> Awaiting:
    """`others` gives all the request's tasks. It stays at the last line of the user's."""
    chain = [Awaiting(first, stack_of(first))]
    while len(chain) < _MAX_TASKS:
        task, stack = chain[-1]
        if (inner := _awaited_task(task)) is not None:
            chain.append(Awaiting(inner, stack_of(inner)))
        elif _waits_for_tasks(stack):
            seen = [each.task for each in chain]
            rest = [Awaiting(t, stack_of(t)) for t in others()[:_MAX_TASKS] if t not in seen]
            # A handler lies under its framework's frames, and work that it set aside does not.
            if rest := [each for each in rest if each.place.is_users]:
                chain.append(max(rest, key=lambda e: (not _waits_for_tasks(e.stack), len(e.stack))))
            else:
                break
        else:
            break
    return next((each for each in reversed(chain) if each.place.is_users), chain[-1])


def _awaited_task(task: Any) -> Any:
    """The one that it awaits itself, or through `gather`."""
    awaited = getattr(task, "_fut_waiter", None)
    futures = getattr(awaited, "_children", [awaited])
    return next((each for each in futures if hasattr(each, "get_coro") and not each.done()), None)


def _waits_for_tasks(stack: stacks.Stack) -> bool:
    """By the frames inside its innermost line of the user's."""
    inner = list(itertools.takewhile(lambda frame: not stacks.is_users(frame[0]), stack))[:4]
    return any(file.endswith(_FOR_TASKS) or name in _FUNCTIONS_FOR_TASKS for file, name, _ in inner)
