"""Compiles many programs on other threads, and shows the progress."""

import collections
import contextvars
import itertools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.executable import LoadedExecutable

Progress: TypeAlias = Callable[[int, int], object]
Compile: TypeAlias = Callable[[], LoadedExecutable]

_Key = TypeVar("_Key")


def compile_in_parallel(
    keys: Sequence[_Key],
    trace: Callable[[_Key], Compile],
    take: Callable[[_Key, LoadedExecutable], object],
    progress: Progress,
    *,
    threads: int,
    ahead: int,
) -> None:
    """For each key, `trace` gives a function that compiles, and `take` gets its result, in order.

    Both are called on this thread, whose JAX settings apply. At most `ahead` keys have been traced
    and not yet taken.
    """
    untraced, started = iter(keys), collections.deque[Future[LoadedExecutable]]()
    progress(0, len(keys))
    pool = ThreadPoolExecutor(threads, "ifrt-compile")
    try:
        for done, key in enumerate(keys, 1):
            for later in itertools.islice(untraced, ahead - len(started)):
                started.append(_submit(pool, trace(later)))
            take(key, started.popleft().result())
            progress(done, len(keys))
    finally:
        pool.shutdown(cancel_futures=True)  # or an error or Ctrl-C would wait for them all


def compile_in_background(compile: Compile) -> "Future[LoadedExecutable]":
    """Starts one compile on a thread of its own."""
    pool = ThreadPoolExecutor(1, "ifrt-compile")
    try:
        return _submit(pool, compile)
    finally:
        pool.shutdown(wait=False)


def _submit(pool: ThreadPoolExecutor, compile: Compile) -> "Future[LoadedExecutable]":
    """In the caller's context, so that the compile is billed to the caller's request."""
    return pool.submit(contextvars.copy_context().run, compile)


def checked_progress(client: Client, progress: Progress | None) -> Progress:
    """Checks the arguments for compiling many shapes, and gives what shows their progress."""
    if not isinstance(client, Client):
        raise InvalidArgumentError(
            f"client should come from ifrt.get_client(), got {type(client).__name__}"
        )
    if progress is not None and not callable(progress):
        raise InvalidArgumentError(
            f"progress should be a function of (done, total) or None, got {progress!r}"
        )
    return progress or _show_on_terminal


def _show_on_terminal(done: int, total: int) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        end = "\n" if done == total else ""
        print(f"\rcompiled {done} of {total} shapes", end=end, file=sys.stderr, flush=True)
