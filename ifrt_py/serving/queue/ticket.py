"""The caller's hold on a submitted request."""

from collections.abc import Callable, Generator
from typing import Any

from ifrt_py.backend import Timing
from ifrt_py.core import checks
from ifrt_py.core.errors import CancelledError, DeadlineExceededError
from ifrt_py.runtime.request import Request
from ifrt_py.serving.admission.queued_request import ResultSlot, Times


class Ticket:
    """Ends exactly once, in the request's outputs or in its error. Made by `Queue.submit`.

    `await ticket` is `result()` for asyncio, and cancelling the task that awaits it is `cancel()`.
    """

    __slots__ = ("_label", "_request", "_slot", "_withdraw")

    def __init__(
        self, label: str, slot: ResultSlot, withdraw: Callable[[], bool], request: Request
    ) -> None:
        self._request = request
        self._label = label
        self._slot = slot
        self._withdraw = withdraw

    def result(self, timeout: float | None = None) -> list[Any]:
        """Waits for the request, and returns its flat outputs or raises its error.

        After `timeout` seconds it raises `DeadlineExceededError`, and the request goes on.
        """
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        self._slot.wait(seconds)
        if (result := self._slot.value) is None:
            late = DeadlineExceededError(
                f"{self._label} did not finish within {timeout} s; the request goes on"
            )
            self._request.abandon(late)
            raise late
        self._request.resume(result if isinstance(result, BaseException) else None)
        if isinstance(result, BaseException):
            raise result.with_traceback(None)
        return result

    def cancel(self) -> bool:
        """Withdraws the request. Says whether it is cancelled, so that `result` raises that.

        One that has been launched is cancelled only on a backend that can stop an execution.
        """
        return self._withdraw() or isinstance(self._slot.value, CancelledError)

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._slot.value is not None

    @property
    def waited(self) -> float | None:
        """The seconds from `submit` to the launch, or None if it has not been launched."""
        return self._slot.waited

    @property
    def times(self) -> Times | None:
        """Its queue time and run time, once it has its outputs. None if nobody observes it."""
        return self._slot.times

    @property
    def timing(self) -> Timing | None:
        """The same as `ExecuteResult.timing`, for the execution that gave its outputs."""
        return self._slot.timing

    def when_done(self, callback: Callable[[], object]) -> None:
        """Has `callback` called once it has ended, and after Ctrl-C perhaps twice.

        The queue's lock is held meanwhile, so it should only wake another thread.
        """
        self._slot.when_open(callback)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        import asyncio

        try:
            yield from self._slot.__await__()
        except asyncio.CancelledError as cancellation:
            if not self.cancel():
                self._request.abandon(cancellation)
            raise
        return self.result()

    def __repr__(self) -> str:
        result = self._slot.value
        state = type(result).__name__ if isinstance(result, BaseException) else "done"
        return f"<Ticket for {self._label}: {'pending' if result is None else state}>"
