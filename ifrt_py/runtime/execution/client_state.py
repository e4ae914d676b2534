"""What a client shares with its executables."""

import collections
import enum
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ifrt_py.backend import Backend, Tracer
from ifrt_py.backend.registry.settings import Settings
from ifrt_py.backend.tracer import with_defaults
from ifrt_py.core import memory, native
from ifrt_py.core.device import Device
from ifrt_py.core.errors import FailedPreconditionError
from ifrt_py.runtime.execution.in_flight import InFlight
from ifrt_py.runtime.execution.inbox import Inbox
from ifrt_py.runtime.execution.state import FORKED
from ifrt_py.runtime.request import Request
from ifrt_py.system import reentry

MAX_DROPPED = 64
_POLL_SECONDS = 0.001
_Result = TypeVar("_Result")

_alive: "weakref.WeakKeyDictionary[ClientState, None]" = weakref.WeakKeyDictionary()
_dropped: "collections.deque[ClientState]" = collections.deque(maxlen=MAX_DROPPED)


class Measurable(Protocol):
    """Code that has to get ready before it can time itself."""

    def expect_observers(self) -> None: ...


class Phase(enum.Enum):
    OPEN = "takes calls"
    CLOSING = "refuses calls, and waits for the earlier ones"
    CLOSED = "has closed its backend"
    FORKED = "belongs to the parent process"


class ClientState:
    """Whether a client is open, and what it has in progress. It is `Client.runtime`.

    Executables hold this and not the `Client`, so it lives for as long as any of them does.

    Attributes:
        backend: The client's backend.
        local_devices: Its devices in this process.
        refusal: Why calls are refused, or None while it is open.
        queued: The requests that its queues hold, by id.
        inbox: Set by the recorder while the client has observers.
    """

    # The fast path reads these two on each call, and slots are quicker.
    __slots__ = ("__dict__", "__weakref__", "inbox", "refusal")

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.phase = Phase.OPEN
        self.refusal: str | None = None
        self.inbox: Inbox | None = None
        own = backend.process_index
        self.local_devices = tuple(d for d in backend.devices if d.process_index == own)
        self.in_flight = InFlight()
        self._on_first_call: Callable[[ClientState], object] | None = None
        self.queued: dict[int, Request] = {}
        self._calls: list[int] = []  # the thread of each call in progress, off the fast path
        self._code = weakref.WeakSet[Measurable]()
        self._lock = threading.RLock()
        _ = backend.turns, backend.default_tracers  # now, before threads can race to make them
        settings.clients.add(self)
        _alive[self] = None

    def call(
        self, subject: str, work: Callable[..., _Result], /, *args: Any, **kwargs: Any
    ) -> _Result:
        """Calls `work` if the client is open, and keeps the backend open until it returns."""
        self.check_open(subject)  # first too, so that refused calls cannot keep `close` waiting
        if self._on_first_call is not None:
            self._note_first_call()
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

    def memory_stats(self) -> dict[Device, dict[str, int]]:
        """See `Client.memory_stats`."""
        devices, read = self.local_devices, self.backend.memory_stats
        return self.call("memory_stats", lambda: {d: memory.figures(d, read) for d in devices})

    def start_trace(self) -> Tracer:
        """Starts the backend's tracer."""
        return with_defaults(self.call("start_trace", self.backend.start_trace))

    # Observers

    def tell_of_observers(self, code: Measurable) -> None:
        """Calls its `expect_observers` whenever the client gains one, and now if it has any."""
        with self._lock:
            self._code.add(code)
        if self.inbox is not None:
            code.expect_observers()

    def expect_observers(self, prepared: set[Measurable]) -> None:
        """Tells all its code that is not yet `prepared`, and adds that code to the set."""
        with self._lock:
            unprepared = set(self._code) - prepared
        for code in unprepared:
            code.expect_observers()
            prepared.add(code)

    # The end of its life. `lifetime.close` takes these steps in order.

    def wait(self) -> None:
        """Waits for the work in flight."""
        self._check_can_wait()
        self.in_flight.wait()

    def stop_calls(self, reason: str, patience: float) -> bool:
        """Refuses new calls, and says whether the old ones return within `patience` seconds.

        A call that is this thread's own, as under a signal handler, cannot.
        """
        self._check_can_wait()
        with self._lock:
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
        return not threads

    def close_backend(self) -> None:
        with self._lock:
            if self.phase is Phase.CLOSED:
                return
            self.phase = Phase.CLOSED
        self.backend.close()

    def after_fork(self, on_first_call: Callable[["ClientState"], object]) -> None:
        """In the child. One that stays open forgets its parent's calls, queues and observers."""
        if self.phase is Phase.OPEN and self.backend.survives_fork:
            self.in_flight.clear()
            self.queued, self.inbox, self._lock = {}, None, threading.RLock()
            self._calls = [each for each in self._calls if each == threading.get_ident()]
            self._on_first_call = on_first_call
        else:
            self.phase, self.refusal = Phase.FORKED, FORKED

    def _note_first_call(self) -> None:
        with self._lock:
            if (callback := self._on_first_call) is not None:
                self._on_first_call = None
                callback(self)

    def __del__(self) -> None:
        # Its arrays may still be in use, so its backend cannot be closed before the exit.
        if self.refusal is None:  # not `Phase`, which may be gone late in the exit
            self.settings.clients.discard(self)
            _dropped.append(self)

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


def all_clients() -> list[ClientState]:
    """Also the closed and the dropped. The newest is first, as one may be built on another."""
    alive = (reference() for reference in reversed(_alive.keyrefs()))
    return list(dict.fromkeys([*filter(None, alive), *_dropped]))


def open_clients() -> list[ClientState]:
    """The clients of this process that can still launch work or finish it, the newest first."""
    return [client for client in all_clients() if client.phase in (Phase.OPEN, Phase.CLOSING)]
