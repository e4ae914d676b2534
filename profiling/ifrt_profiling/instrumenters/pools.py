"""Has a request follow its work into a pool of threads or of processes, and no further."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ifrt_py import CustomOptions, Request
from ifrt_py.extend import AMBIENT, REQUEST, Patches

_NO_OPTIONS = CustomOptions()


def patch_threads(patches: Patches) -> None:
    pool = sys.modules["concurrent.futures.thread"].ThreadPoolExecutor
    patches.wrap(pool, "submit", _passing_to_thread)


def patch_processes(patches: Patches) -> None:
    pool = sys.modules["concurrent.futures.process"].ProcessPoolExecutor
    patches.wrap(pool, "submit", _passing_to_process)


def patch_multiprocessing(patches: Patches) -> None:
    """Its workers are forked as it is made, and would keep that moment's request for good."""
    pool = sys.modules["multiprocessing.pool"].Pool
    patches.wrap(pool, "__init__", working_for(None, _NO_OPTIONS))


@contextlib.contextmanager
def working_for(request: Request | None, options: CustomOptions) -> Iterator[None]:
    """Not in a copy of the caller's context: the program's own variables stay as they would be."""
    tokens = REQUEST.set(request), AMBIENT.set(options)
    try:
        yield
    finally:
        REQUEST.reset(tokens[0])
        AMBIENT.reset(tokens[1])


def _passing_to_thread(submit: Any) -> Callable[..., Any]:
    def passing(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        request, options = REQUEST.get(), AMBIENT.get()
        if request is not None or options:
            work = functools.partial(_in_thread, request, options, work)
        return submit(pool, work, *args, **kwargs)

    return passing


def _in_thread(
    request: Request | None, options: CustomOptions, work: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with working_for(request, options):
        return work(*args, **kwargs)


def _passing_to_process(submit: Any) -> Callable[..., Any]:
    def passing(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        request, options = REQUEST.get(), AMBIENT.get()
        if request is not None or options:
            work = functools.partial(_in_process, request and request.request_id, options, work)
        with working_for(None, _NO_OPTIONS):  # as this may fork the workers
            return submit(pool, work, *args, **kwargs)

    return passing


def _in_process(
    request_id: Any, options: Mapping[str, Any], work: Any, /, *args: Any, **kwargs: Any
) -> Any:
    own = CustomOptions(options)
    with working_for(request_id and Request.of_another_process(request_id, own), own):
        return work(*args, **kwargs)
