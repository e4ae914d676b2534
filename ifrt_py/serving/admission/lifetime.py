"""How the threads of a `Queue` or an `Engine` start, and what ends them."""

import abc
import atexit
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from ifrt_py.core import checks
from ifrt_py.serving.admission.admission import Admission

_JOIN_SECONDS = 0.2


class Lifetime:
    """Runs `work` on one thread and the admission's timer on another, until the work is over.

    The admission is closed by `close`, when `owner` is garbage, or when the interpreter exits.
    `work` must return once the admission `is_over`.
    """

    def __init__(
        self, owner: object, admission: Admission[Any], name: str, work: Callable[[], None]
    ) -> None:
        self._admission, self._process = admission, os.getpid()
        atexit.register(self._at_exit)
        self._timer = start_thread(f"{name}-time", admission.run_timer)
        self._worker = start_thread(name, lambda: self._run(work))
        weakref.finalize(owner, admission.close_soon).atexit = False

    def close(self, cancel: bool, timeout: float | None, *, wait_for_device: bool) -> None:
        """Returns once every request has ended. See `Queue.close`.

        Without `wait_for_device`, it does not wait for a thread that a run or a compile holds up.
        """
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        if not self._is_forked():
            self._admission.close(cancel=cancel)
            self._admission.drain(seconds)
            self._worker.join(None if wait_for_device else _JOIN_SECONDS)

    def _run(self, work: Callable[[], None]) -> None:
        work()
        self._timer.join()
        atexit.unregister(self._at_exit)

    def _is_forked(self) -> bool:
        """A forked child has none of the threads, and one of them may have held the lock."""
        return os.getpid() != self._process

    def _at_exit(self) -> None:
        """A thread that is inside the backend when the interpreter stops can abort the process."""
        if not self._is_forked():
            self._admission.close(cancel=True)
            self._worker.join()


class ClosedByWith(abc.ABC):
    """Closes at the end of a `with` or `async with` block, and cancels if the block raised."""

    @abc.abstractmethod
    def close(self, *, cancel: bool = False, timeout: float | None = None) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        self.close(cancel=kind is not None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *rest: object) -> None:
        import asyncio

        await asyncio.to_thread(self.__exit__, kind)


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A daemon thread that is running `work`."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
