"""Has a request follow its work into a `ThreadPoolExecutor`, and so into `run_in_executor`."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ifrt_py import CustomOptions, Request
from ifrt_py.extend import AMBIENT, REQUEST, Patches


def patch(patches: Patches) -> None:
    patches.wrap(ThreadPoolExecutor, "submit", _passing_request)


def _passing_request(submit: Any) -> Callable[..., Any]:
    def passing(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        request, options = REQUEST.get(), AMBIENT.get()
        if request is not None or options:
            work = functools.partial(_work_for, request, options, work)
        return submit(pool, work, *args, **kwargs)

    return passing


def _work_for(
    request: Request | None, options: CustomOptions, work: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Not in a copy of the caller's context: the program's own variables stay as they would be."""
    tokens = REQUEST.set(request), AMBIENT.set(options)
    try:
        return work(*args, **kwargs)
    finally:
        REQUEST.reset(tokens[0])
        AMBIENT.reset(tokens[1])
