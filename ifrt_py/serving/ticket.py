"""The caller's hold on a submitted request."""

from collections.abc import Callable, Generator
from typing import Any

from ifrt_py.core import checks
from ifrt_py.core.errors import CancelledError, DeadlineExceededError
from ifrt_py.runtime.request import Request
from ifrt_py.serving.job import Outcome


class Ticket:
    """Ends exactly once, in the request's outputs or in its error. Made by `Queue.submit`.

    `await ticket` is `result()` for asyncio, and cancelling the task that awaits it is `cancel()`.
    """

    __slots__ = ("_label", "_outcome", "_request", "_withdraw")

    def __init__(
        self, label: str, outcome: Outcome, withdraw: Callable[[], bool], request: Request
    ) -> None:
        self._request = request
        self._label = label
        self._outcome = outcome
        self._withdraw = withdraw

    def result(self, timeout: float | None = None) -> list[Any]:
        """Waits for the request, and returns its flat outputs or raises its error.

        After `timeout` seconds it raises `DeadlineExceededError`, and the request goes on.
        """
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        self._outcome.wait(seconds)
        if (outcome := self._outcome.value) is None:
            late = DeadlineExceededError(
                f"{self._label} did not finish within {timeout} s; the request goes on"
            )
            self._request.abandon(late)
            raise late
        self._request.resume(outcome if isinstance(outcome, BaseException) else None)
        if isinstance(outcome, BaseException):
            raise outcome.with_traceback(None)
        return outcome

    def cancel(self) -> bool:
        """Withdraws the request. Says whether it is cancelled, so that `result` raises that.

        One that has been launched is cancelled only on a backend that can stop an execution.
        """
        return self._withdraw() or isinstance(self._outcome.value, CancelledError)

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._outcome.value is not None

    @property
    def waited(self) -> float | None:
        """The seconds from `submit` to the launch, or None if it has not been launched."""
        return self._outcome.waited

    def __await__(self) -> Generator[Any, None, list[Any]]:
        import asyncio

        try:
            yield from self._outcome.__await__()
        except asyncio.CancelledError as cancellation:
            if not self.cancel():
                self._request.abandon(cancellation)
            raise
        return self.result()

    def __repr__(self) -> str:
        outcome = self._outcome.value
        state = type(outcome).__name__ if isinstance(outcome, BaseException) else "done"
        return f"<Ticket for {self._label}: {'pending' if outcome is None else state}>"
