"""The outcome of one call of `execute`."""

import contextlib
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any

from ifrt_py.backend import Timing
from ifrt_py.core import checks, native
from ifrt_py.core.array import Array
from ifrt_py.runtime.execution.state import WAITERS, Execution
from ifrt_py.runtime.execution.timing import best_timing


@native.struct
class ExecuteResult:
    """An execution that was launched, and may still be running.

    Attributes:
        outputs: The output arrays. They can be passed to further executions at once.
        status: With `fill_status=True`, a future that ends with the execution: in None, or in its
            error. Otherwise None.
    """

    __slots__ = ("_execution", "outputs", "status")

    outputs: list[Array]
    status: "Future[None] | None"
    _execution: Execution

    def __init__(self, outputs: list[Array], execution: Execution) -> None:
        self.outputs, self._execution = outputs, execution
        self.status = _status(execution, outputs) if execution.options.fill_status else None

    @native.fast
    def wait(self, timeout: float | None = None) -> list[Array]:
        """Waits for the execution, and returns its outputs or raises its error.

        After `timeout` seconds it raises `DeadlineExceededError`; the execution goes on.
        """
        if timeout is not None:
            timeout = checks.seconds("timeout", int(timeout) if type(timeout) is bool else timeout)
        self._execution.wait(timeout, self.outputs)
        return self.outputs

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._execution.poll(self.outputs)

    @property
    def timing(self) -> Timing | None:
        """When it ran, as its record will say. None until it has ended, or if unobserved."""
        execution = self._execution
        return best_timing(execution) if execution.is_finished and execution.observed else None

    def cancel(self) -> bool:
        """Stops the execution, if its backend can. Says whether it is cancelled.

        If so, `wait` raises `CancelledError`. Cancelling a task that awaits the result does this.
        """
        return self._execution.cancel()

    def __await__(self) -> Generator[Any, None, list[Array]]:
        if not self._execution.poll(self.outputs):
            try:
                yield from self._execution.watch().__await__()
            except GeneratorExit:  # from the collector, on any thread
                raise
            except BaseException as cancellation:
                self._execution.note_wait_failed(cancellation)
                self.cancel()
                raise
        return self.wait()

    def __repr__(self) -> str:
        state = "running"
        if self._execution.poll(self.outputs):
            state = "done" if self._execution.error is None else "failed"
        return f"<ExecuteResult of {self._execution.describe()}: {state}>"


def outputs_unless_failed(result: ExecuteResult) -> list[Array]:
    """The outputs, with no waiting. Raises the execution's error if that is known already."""
    return result.outputs if result._execution.error is None else result.wait()


class _Status(Future[None]):
    """Its timeouts are outcomes, as those of `wait` are."""

    def __init__(self, execution: Execution) -> None:
        super().__init__()
        self._execution = execution

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            error = super().exception(timeout)
        except TimeoutError as late:
            self._execution.note_wait_failed(late)
            raise
        self._execution.revise_after_timeout()
        return error


def _status(execution: Execution, outputs: list[Array]) -> "Future[None]":
    status = _Status(execution)
    status.set_running_or_notify_cancel()

    def resolve() -> None:
        with contextlib.suppress(InvalidStateError):  # a latch may call this twice
            if execution.error is None:
                status.set_result(None)
            else:
                status.set_exception(execution.error)

    if not execution.poll(outputs) and execution.completion is None:
        # It finishes on a stream's or a backend's thread, which users' callbacks must not hold up.
        execution.watch().when_open(lambda: WAITERS.submit(status, resolve))
    else:
        execution.watch().when_open(resolve)
    return status
