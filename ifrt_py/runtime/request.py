"""What a user's caller asked for: any number of executions, compiles and waits."""

import contextvars
import time
from typing import Any, Self

from ifrt_py.core import checks
from ifrt_py.core.ambient import AMBIENT, REQUEST, with_ambient
from ifrt_py.core.custom_options import PROFILING_KEY
from ifrt_py.core.errors import FailedPreconditionError
from ifrt_py.core.execute_options import ExecuteOptions, checked_options
from ifrt_py.core.outcomes import Outcome
from ifrt_py.runtime.execution.member import Member, next_id, state_of
from ifrt_py.runtime.execution.request_state import RequestState


class Request(Member):
    """A caller's options, for executions that may be launched later and on other threads.

    Make it on the caller's thread or task: it captures the time, the ambient custom options and
    the context. As a context manager, it is what `request` describes. Otherwise it is a part of the
    enclosing request, or else ends with its last `LoadedExecutable.execute_for` or with
    `LoadedExecutable.record_failure`.

    Args:
        options: The caller's options.
        weight: Its claim on the run time of a shared execution, such as its number of rows.
    """

    __slots__ = ("_tokens",)

    def __init__(self, options: ExecuteOptions | None = None, weight: int = 1) -> None:
        is_plain = type(weight) is int and weight > 0  # the full check would double the cost
        self.weight = weight if is_plain else checks.integer("weight", weight, 1)
        self.id = next_id()
        self.options = checked_options(options)
        self.custom_options = with_ambient(self.options.custom_options)
        self.received_ns = time.monotonic_ns()
        self.context = contextvars.copy_context()
        self._state, self._is_new = REQUEST.get(), True

    def __enter__(self) -> Self:
        state = self._state
        if state is None or state.context is not self.context:  # the enclosing one's
            state = RequestState(self.id, self.custom_options, self.received_ns, self.context)
        if state.is_held:
            raise FailedPreconditionError(
                f"{self!r} has been entered before; make a new one, or give other threads its "
                "context with contextvars.copy_context().run"
            )
        self._state, state.is_held, state.is_scope = state, True, True
        if (outer := REQUEST.get()) is not None:
            state.parent_id = outer.id
        self._tokens = AMBIENT.set(self.custom_options), REQUEST.set(state)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._state is not None
        self._state.end(error)
        try:
            AMBIENT.reset(self._tokens[0])
            REQUEST.reset(self._tokens[1])
        except ValueError:  # a generator that is closed by another task, which never had them
            pass

    def __repr__(self) -> str:
        return f"Request(id={self.id}, custom_options={self.custom_options})"


def request(key: Any, **options: Any) -> Request:
    """For a `with` block whose executions, tickets and compiles are all one request.

    `key` is its profiling key, and `options` are further custom options. They apply to this thread
    or task, and to the tasks that it starts. An exception that leaves the block is the outcome.
    """
    if key is not None:
        options[PROFILING_KEY] = key
    return Request(ExecuteOptions(custom_options=options))


def end_as(block: Request, outcome: Outcome, error: str | None) -> None:
    """For middleware: ends a block before it is left, as its caller has had the answer."""
    state_of(block).end_as(outcome, error)
