"""Which request an asyncio task works for."""

import contextvars
import gc
from typing import Any

from ifrt_py import Request
from ifrt_py.extend import REQUEST


def context_of(task: Any) -> contextvars.Context | None:
    """Before Python 3.12, a task tells only the garbage collector of its context."""
    found = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    return next((each for each in found if type(each) is contextvars.Context), None)


def request_of(task: Any) -> Request | None:
    context = context_of(task)
    return None if context is None else context.get(REQUEST)
