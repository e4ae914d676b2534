"""What a client shares with its executables."""

import collections
import contextlib
import enum
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from ifrt_py.backend import Backend
from ifrt_py.backend.registry.settings import Settings
from ifrt_py.core import native
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import FailedPreconditionError
from ifrt_py.core.events import Event
from ifrt_py.runtime.execution.in_flight import InFlight
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.member import Member
from ifrt_py.runtime.execution.request_state import RequestState
from ifrt_py.runtime.execution.state import FORKED, Execution
from ifrt_py.system import reentry

MAX_DROPPED = 64
_POLL_SECONDS = 0.001
_Result = TypeVar("_Result")

DROPPED: "collections.deque[ClientState]" = collections.deque(maxlen=MAX_DROPPED)

RequestHook: TypeAlias = Callable[[int, CustomOptions], object]
LaunchHook: TypeAlias = Callable[[int, CustomOptions, RequestState | None, Any], object]
"""As a `RequestHook`, and then the request and the execution."""
Hooks: TypeAlias = tuple[tuple[LaunchHook, Callable[[BaseException], None]], ...]
"""Each hook, with the function that takes its errors."""


class Recorder(Protocol):
    """Takes the executions of a client that has observers."""

    hooks: Hooks
    pending: list[Execution]

    def has_room(self, count: int) -> bool: ...

    def add_unlaunched(
        self, info: ExecutableInfo, request: Member, error: BaseException
    ) -> None: ...

    def collect(self, *, wait: bool = False) -> None: ...

    def decide(self) -> None: ...

    def in_progress(self) -> list[Event]: ...

    def close(self) -> None: ...


class Phase(enum.Enum):
    OPEN = "takes calls"
    CLOSING = "refuses calls, and waits for the earlier ones"
    CLOSED = "has closed its backend"
    FORKED = "belongs to the parent process"


class ClientState:
    """Whether the client is open, what it has in progress, and who observes it.

    Attributes:
        refusal: Why calls are refused, or None while it is open.
        queued: The requests that its queues hold, by id.
        turns: Held by a synchronous `run`, for `Backend.max_concurrent_runs`.
        lock: Held to change `phase` or `recorder`.
    """

    # The fast path reads these two on each call, and slots are quicker.
    __slots__ = ("__dict__", "__weakref__", "recorder", "refusal")

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.phase = Phase.OPEN
        self.refusal: str | None = None
        self._calls: list[int] = []  # the thread of each call in progress, off the fast path
        self.in_flight = InFlight()
        self.queued: dict[int, Member] = {}
        self.executables = weakref.WeakSet[Any]()
        self.recorder: Recorder | None = None
        limit = backend.max_concurrent_runs
        self.turns = threading.Semaphore(limit) if limit else contextlib.nullcontext()
        self.lock = threading.RLock()
        settings.clients.add(self)

    def call(
        self, subject: str, work: Callable[..., _Result], /, *args: Any, **kwargs: Any
    ) -> _Result:
        """Calls `work` if the client is open, and keeps the backend open until it returns."""
        self.check_open(subject)  # first too, so that refused calls cannot keep `close` waiting
        thread = threading.get_ident()
        try:  # Not a context manager: Ctrl-C could skip its exit, and `close` would wait for ever.
            self._calls.append(thread)
            self.check_open(subject)
            return work(*args, **kwargs)
        finally:
            self._calls.remove(thread)

    def check_open(self, subject: str) -> None:
        if self.refusal is not None:
            raise FailedPreconditionError(f"{subject}: {self.refusal}")

    def tell_of_observers(self, executable: Any) -> None:
        """Calls its `expect_observers` whenever the client gains one, and now if it has any."""
        with self.lock:
            self.executables.add(executable)
        if self.recorder is not None:
            executable.expect_observers()

    def flush(self) -> None:
        """Waits for the work in flight, and queues its records for the observers."""
        self._check_can_wait()
        self.in_flight.wait()
        if (recorder := self.recorder) is not None:
            recorder.collect(wait=True)

    def close(self, reason: str, patience: float = math.inf) -> None:
        """Refuses new calls, finishes the old, delivers their records, and closes the backend.

        If a call outlasts `patience` seconds, or is this thread's own, as under a signal handler,
        the last step is left to a later `close` or to the exit.
        """
        if self.phase in (Phase.CLOSED, Phase.FORKED):
            return
        self._check_can_wait()
        with self.lock:
            if self.phase is Phase.OPEN:
                self.phase, self.refusal = Phase.CLOSING, reason
                self.settings.clients.discard(self)
        # Polling, so that the calls themselves pay for no lock or signal.
        own, deadline = threading.get_ident(), time.monotonic() + patience
        while (
            (threads := self._calling_threads())
            and own not in threads
            and time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)
        is_idle = not threads
        self.flush()
        if is_idle and (recorder := self.recorder) is not None:
            recorder.close()
        with self.lock:
            if not is_idle or self.phase is Phase.CLOSED:
                return
            self.phase = Phase.CLOSED
        self.backend.close()

    def after_fork(self) -> None:
        self.phase, self.refusal = Phase.FORKED, FORKED

    def __del__(self) -> None:
        # Its arrays may still be in use, so its backend cannot be closed before the exit.
        if self.phase is Phase.OPEN:
            self.settings.clients.discard(self)
            DROPPED.append(self)

    def _calling_threads(self) -> list[int]:
        extension = native.extension()
        return self._calls + (extension.calling_threads(self) if extension else [])

    def _check_can_wait(self) -> None:
        if self.phase is Phase.FORKED:
            raise FailedPreconditionError(FORKED)
        if reentry.is_inside(self.backend):
            raise FailedPreconditionError(
                "a host callback or a kernel cannot wait for its own client, as it would wait for "
                "itself; call wait, flush or close after the execution, or from another thread"
            )
