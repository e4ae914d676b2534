"""What a user's caller asked for: any number of executions, compiles and waits."""

import contextvars
import enum
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from ifrt_py.core import checks, outcomes
from ifrt_py.core.ambient import AMBIENT, with_ambient
from ifrt_py.core.custom_options import PROFILING_KEY, CustomOptions
from ifrt_py.core.errors import FailedPreconditionError
from ifrt_py.core.events import RequestEnd
from ifrt_py.core.execute_options import ExecuteOptions, checked_options
from ifrt_py.runtime import ids
from ifrt_py.runtime.ids import across_processes, next_id
from ifrt_py.runtime.outbox import Outbox

MAX_WIRE_STRETCHES = 256

_Result = TypeVar("_Result")

REQUEST: "contextvars.ContextVar[Request | None]" = contextvars.ContextVar(
    "ifrt_request", default=None
)
"""The request that this thread or task works for, if it has one."""
CALLER_WAITS = contextvars.ContextVar("ifrt_caller_waits", default=False)
"""Set while a queue launches on the thread of a caller who will sit a short run out."""


class State(enum.Enum):
    OPEN = "its caller has no answer yet, or may ask for more"
    ABANDONED = "its caller has stopped waiting, and may wait again"
    ENDED = "its caller has the answer"


class EndedBy(enum.Enum):
    LAST_EXECUTION = "nobody says when it ends, so its latest execution does"
    HOLDER = "a ticket, a stream or a call that has made it"
    BLOCK = "the end of its `with` block"


# Looking a member up is slow enough to show in the cost of a request.
_OPEN, _ABANDONED, _ENDED = State
_LAST_EXECUTION, _HOLDER, _BLOCK = EndedBy


class Step(NamedTuple):
    """One request's membership in one execution. It becomes one record.

    Attributes:
        whole: The request that the record belongs to: `request`, or the one that it is a part of.
        id: The record's id.
        waiting_since_ns: When its wait for this execution began, on the monotonic clock.
        counters: For this record alone.
    """

    request: "Request"
    whole: "Request"
    id: int
    waiting_since_ns: int
    counters: Mapping[str, int] | None


class Ending(NamedTuple):
    """Tells the recorder what a request's caller saw, at `end_ns` on the monotonic clock."""

    request: "Request"
    end_ns: int
    outcome: outcomes.Outcome
    error: str | None
    is_final: bool


ENDINGS = Outbox[Ending]()
_NO_CONTEXT = contextvars.Context()
_block_watchers: list[Callable[["Request"], object]] = []


class Request:
    """A caller's options, for executions that may be launched later and on other threads.

    Make it on the caller's thread or task: it captures the time, the ambient custom options and
    the context. As a context manager, it is what `request` describes. Otherwise it is a part of the
    enclosing request, or else ends with its last `LoadedExecutable.execute_for` or with
    `LoadedExecutable.record_failure`. A part has no outcome of its own.

    Its attributes are for reading. Only its own methods change them.

    Args:
        options: The caller's options.
        weight: Its claim on the run time of a shared execution, such as its number of rows.

    Attributes:
        id: Its number in this process, which is also the id of its first record.
        request_id: As in its records: unique across processes, and shared by its parts.
        received_ns: When it was made, on the monotonic clock.
        deadline: When its queue will give it up, on the clock of `time.monotonic`; or infinity.
        priority: Its priority in its queue.
        parent_id: For a block, the `request_id` of the request that it was entered in.
        clients: The states of the clients that it has used. Their observers hear of its end.
        executable: The name of the first that it asked for, or "".
        executions: How many observed executions it has launched.
        first_use_ns: When it first launched or compiled something, on the monotonic clock; or 0.
        ended_ns: When it ended, if anyone observed that; or 0.
        wire: See `RequestEnd.wire`.
    """

    __slots__ = (
        *("id", "request_id", "options", "custom_options", "weight", "received_ns", "context"),
        *("executions", "_latest_client", "_whole", "_state", "_ended_by", "_has_step", "_tokens"),
        *("_latest_step", "ended_ns", "__dict__"),
    )  # fmt: skip
    _latest_step: int  # a `Step.id`, once it has had one that may end it

    # Many requests never change these, and each field that is set would show in a tiny call.
    deadline: float = math.inf
    priority: int = 0
    parent_id: int | None = None
    clients: tuple[object, ...] = ()
    executable: str = ""
    first_use_ns: int = 0
    wire: tuple[int, ...] = ()
    _abandoned_on = 0  # the id of the execution that its caller stopped waiting for
    _is_reported = False
    _waiting_again_ns = 0
    _counters: Mapping[str, int] | None = None

    def __init__(self, options: ExecuteOptions | None = None, weight: int = 1) -> None:
        is_plain = type(weight) is int and weight > 0  # the full check would double the cost
        self.weight = weight if is_plain else checks.integer("weight", weight, 1)
        self.id = number = next_id()
        self.options = options = checked_options(options)
        self.custom_options = with_ambient(options.custom_options)
        self.received_ns = time.monotonic_ns()
        self.context = contextvars.copy_context()
        self._whole = whole = REQUEST.get()
        self.request_id: int = whole.request_id if whole else (ids.origin or ids.draw()) + number
        self._state, self._ended_by, self._has_step = _OPEN, _LAST_EXECUTION, False
        self.executions = self.ended_ns = 0
        self._latest_client: object = None

    @classmethod
    def of_call(
        cls,
        number: int,
        options: ExecuteOptions,
        custom_options: CustomOptions,
        called_ns: int,
        whole: "Request | None",
    ) -> Self:
        """For the plain call whose execution is `number`. Most calls never need one."""
        self = cls()  # its options must not be merged with this thread's ambient ones
        self.options, self.custom_options = options, custom_options
        self.id, self.received_ns = number, called_ns
        self.request_id = across_processes(number) if whole is None else whole.request_id
        self._whole, self._ended_by = whole, _HOLDER
        return self

    @classmethod
    def of_another_process(
        cls, request_id: int, custom_options: CustomOptions, received_ns: int = 0
    ) -> Self:
        """For work that is done here for that request. Its own process says how it ends."""
        self = cls()
        self.request_id, self.custom_options = request_id, custom_options
        self.received_ns = received_ns or self.received_ns
        self._whole, self._ended_by = None, _HOLDER
        return self

    def part(self, options: ExecuteOptions, weight: int, received_ns: int) -> "Request":
        """A part of it, which has waited since `received_ns`."""
        part = self.run(Request, options, weight)
        part.received_ns = received_ns
        return part

    @property
    def whole(self) -> "Request":
        """The request that it is a part of, or else itself."""
        return self._whole or self

    @property
    def is_scope(self) -> bool:
        """Whether it has been entered as a `with` block."""
        return self._ended_by is _BLOCK

    @property
    def ends_here(self) -> bool:
        """Whether this process has yet to say how it ends. A forked child's is its parent's."""
        return self._state is not _ENDED and self.request_id == across_processes(self.id)

    @property
    def is_held(self) -> bool:
        """Whether a block or a holder says when it ends, and not its last execution."""
        return self._ended_by is not _LAST_EXECUTION

    @property
    def is_reported(self) -> bool:
        """Whether observers have been given an end of it."""
        return self._is_reported

    # Who ends it

    def __enter__(self) -> Self:
        if self._ended_by is not _LAST_EXECUTION or self._state is not _OPEN:
            raise FailedPreconditionError(
                f"{self!r} has been entered before; make a new one, or give other threads its "
                "context with contextvars.copy_context().run"
            )
        self._ended_by = _BLOCK
        if self._whole is not None:
            self._whole, self.request_id = None, across_processes(self.id)
        if _block_watchers:
            for watcher in _block_watchers:
                watcher(self)
        if (outer := REQUEST.get()) is not None:
            self.parent_id = outer.request_id
        self._tokens = AMBIENT.set(self.custom_options), REQUEST.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)
        try:
            AMBIENT.reset(self._tokens[0])
            REQUEST.reset(self._tokens[1])
        except ValueError:  # a generator that is closed by another task, which never had them
            pass
        # Its executions and their outputs outlive it, and must not keep the caller's variables.
        del self._tokens
        if not ENDINGS.is_read:
            self.context = _NO_CONTEXT

    def hold(self, deadline: float = math.inf, priority: int = 0) -> None:
        """Promises that the caller of this will call `end`, so no execution ends it."""
        self.deadline, self.priority, self._ended_by = deadline, priority, _HOLDER

    def ends_with_call(self, execution_id: int) -> bool:
        """Whether it stands for the plain call with that execution, and has no outcome yet."""
        return self.id == execution_id and self._state is _OPEN

    def ends_with(self, step: Step) -> bool:
        """Whether the end of `step` is its own end, for the time being."""
        is_undecided = self._ended_by is _LAST_EXECUTION and self._state is _OPEN
        return is_undecided and step.whole is self and self._latest_step == step.id

    # How it ends

    def end(self, error: BaseException | None) -> None:
        """Its caller has the answer, or `error`. This does nothing unless it is open."""
        if error is None:
            self.end_as("ok", None)
        else:
            self.end_as(outcomes.outcome_of(error), outcomes.error_text(error))

    def end_as(self, outcome: outcomes.Outcome, error: str | None) -> None:
        """The same, for middleware that knows the outcome from a status code."""
        if self._state is _OPEN and self._whole is None:
            self._state = _ENDED
            self._report(outcome, error, True)

    def end_as_told(self, end: RequestEnd) -> None:
        """Reports the end that a request of another process has had there."""
        self.custom_options, self.parent_id, self.wire = end.custom_options, end.parent_id, end.wire
        self.executable, self._is_reported = self.executable or end.executable, end.is_revision
        self._state, self._ended_by = _ENDED, _BLOCK if end.is_scope else _HOLDER
        if ENDINGS.is_read:
            ending = Ending(self, self.received_ns + end.latency_ns, end.outcome, end.error, True)
            ENDINGS.add(ending, not self.executions)

    def abandon(self, error: BaseException, execution_id: int = 0) -> None:
        """Its caller has stopped waiting, for its ticket or for that execution.

        `error` is the outcome, unless `resume` follows.
        """
        if self._whole is None and (self._state is not _ENDED or self._ended_by is _HOLDER):
            self._state, self._abandoned_on = _ABANDONED, execution_id
            self._report(outcomes.outcome_of(error), outcomes.error_text(error), False)

    def resume(self, error: BaseException | None, execution_id: int = 0) -> None:
        """Its caller has waited again for what it had abandoned, and has the answer or `error`."""
        if self._state is _ABANDONED and self._abandoned_on == execution_id:
            is_final = self._ended_by is _HOLDER  # otherwise it may have further executions
            self._state = _ENDED if is_final else _OPEN
            text = None if error is None else outcomes.error_text(error)
            self._report(outcomes.outcome_of(error), text, is_final)

    def note_wait_failed(self, error: BaseException, execution_id: int) -> None:
        """A wait for one of its executions has timed out or been cancelled."""
        # A holder or a block may catch the error and go on, so they decide for themselves.
        if self._ended_by is _LAST_EXECUTION or self.id == execution_id:
            self.abandon(error, execution_id)

    def note_reported(self) -> bool:
        """Observers are given an end of it. Says whether that replaces an earlier one."""
        was_reported, self._is_reported = self._is_reported, True
        return was_reported

    def _report(self, outcome: outcomes.Outcome, error: str | None, is_final: bool) -> None:
        if ENDINGS.is_read:
            self.ended_ns = now = time.monotonic_ns()
            # `tuple.__new__` costs half of what the constructor does.
            ending = tuple.__new__(Ending, (self, now, outcome, error, is_final))
            ENDINGS.add(ending, not self.executions)  # with a record, a request is not lost whole

    # Its work

    def add_options(self, options: Mapping[str, object]) -> None:
        """From inside its block, for what is known only now, such as a route.

        Its end has them, and so do the later executions of this thread or task.
        """
        self.custom_options = self.custom_options | options
        AMBIENT.set(AMBIENT.get() | options)

    def note_client_used(self, client: object, executable: str) -> None:
        """The fast path calls this only when `client` is not the latest."""
        whole = self._whole or self
        whole._latest_client, whole.executable = client, whole.executable or executable
        if client not in whole.clients:
            whole.clients += (client,)
            whole.first_use_ns = whole.first_use_ns or time.monotonic_ns()

    def count_execution(self, client: object, executable: str) -> None:
        """It has launched an observed execution."""
        whole = self._whole or self
        if whole._latest_client is not client:
            whole.note_client_used(client, executable)
        whole.executions += 1

    def note_wire(self, start_ns: int, end_ns: int) -> None:
        """Its data was on its way to a server or back, between these monotonic times."""
        whole = self._whole or self
        stretch = max(start_ns - whole.received_ns, 0), max(end_ns - whole.received_ns, 0)
        if len(whole.wire) < 2 * MAX_WIRE_STRETCHES and end_ns > start_ns:
            whole.wire += stretch

    def next_step(self) -> Step:
        """Its membership in one more execution. Only the first has its `id` and its wait."""
        if self._has_step:
            number, since = next_id(), self._waiting_again_ns
        else:  # a block's own code has been working, not waiting
            number, since = self.id, 0 if REQUEST.get() is self else self.received_ns
        whole = self._whole or self
        if whole._ended_by is _LAST_EXECUTION:
            whole._latest_step = number
            if whole._state is _ABANDONED:  # its caller tries again
                whole._state = _OPEN
        step = self, whole, number, since or time.monotonic_ns(), self._counters
        self._has_step = True
        if self._counters or self._waiting_again_ns:
            self._counters, self._waiting_again_ns = None, 0
        return tuple.__new__(Step, step)

    def note_launched(self) -> None:
        """It has joined an execution, so its wait is over, even if nobody observed that."""
        self._has_step = True

    def wait_again(self) -> None:
        """Starts the wait for a second attempt."""
        self._waiting_again_ns = time.monotonic_ns()

    def count_in_next_step(self, counters: Mapping[str, int]) -> None:
        """Has `counters` added to its next record."""
        self._counters = counters

    def run(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """Calls `work` on its behalf and in its context, from any thread."""
        context = self.context.copy()
        context.run(REQUEST.set, self.whole)
        return context.run(work, *args)

    def __repr__(self) -> str:
        return f"Request(id={self.id}, custom_options={self.custom_options})"


def watch_blocks(watcher: Callable[[Request], object]) -> Callable[[], None]:
    """Calls `watcher` with each request that is entered as a `with` block, on its own thread.

    The result ends the watching. With `watch_clients`, this lets a plug-in put off subscribing
    until there is something to see.
    """
    _block_watchers.append(watcher)
    return lambda: _block_watchers.remove(watcher)


def request(key: Any, **options: Any) -> Request:
    """For a `with` block whose executions, tickets and compiles are all one request.

    `key` is its profiling key, and `options` are further custom options. They apply to this thread
    or task, and to the tasks that it starts. An exception that leaves the block is the outcome.
    """
    if key is not None:
        options[PROFILING_KEY] = key
    return Request(ExecuteOptions(custom_options=options))
