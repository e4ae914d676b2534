"""Records the calls of a library that computes on its caller's thread, as PyTorch does."""

import functools
import logging
import os
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NoReturn, TypeAlias

from ifrt_py.backend import Backend, Launch, SimpleDevice
from ifrt_py.core import native
from ifrt_py.core.device import Device
from ifrt_py.core.errors import Error, UnimplementedError, code_of, error_from_code
from ifrt_py.core.events import CompileKind
from ifrt_py.core.outcomes import error_text
from ifrt_py.core.record import Shapes, recorded_shapes
from ifrt_py.runtime import lifetime
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.compiles import explaining_compiles, note_compile
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.foreign import ForeignLauncher
from ifrt_py.runtime.execution.state import Execution
from ifrt_py.runtime.request import Request

MAX_NAMES = MAX_KNOWN_SHAPES = 4096

Place: TypeAlias = tuple[str, int]
"""A device's platform and number."""
CPU: Place = ("cpu", 0)

_Call: TypeAlias = tuple[Shapes, Callable[..., Any], tuple[Any, ...]]


KNOWN_SHAPES: dict[tuple[Any, ...], Shapes] = {}
"""What `shared_shapes` has given lately. Looking here first saves a call."""


def shared_shapes(shapes: tuple[Any, ...]) -> Shapes:
    """As `recorded_shapes`, with one object for equal shapes.

    A ledger holds very many, and new tuples for each would keep the garbage collector busy.
    """
    if len(KNOWN_SHAPES) >= MAX_KNOWN_SHAPES:
        KNOWN_SHAPES.clear()
    return KNOWN_SHAPES.setdefault(shapes, recorded_shapes(shapes))


class _CurrentCall(threading.local):
    """Only a thread's outermost call is an execution, whichever libraries it goes through.

    Attributes:
        launch: That execution, while the thread is inside the call.
        own_request: The request that was made for it, if it compiled outside any.
        is_compiling: Whether it is in a compiler, outside any such call. Its calls are then none.
    """

    launch: Launch | None = None
    own_request: Request | None = None
    is_compiling = False


CURRENT_CALL = _CurrentCall()


class LibraryBackend(Backend):
    """One device of a library. A subclass gives its `name`, and its version in `target`."""

    formats = ()

    def __init__(self, place: Place) -> None:
        self.is_processor, (platform, number) = place == CPU, place
        self.devices = (SimpleDevice(platform, number, platform),)

    def device_identity(self, device: Device) -> str:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "all")  # which numbers the GPUs anew
        return "cpu" if self.is_processor else f"{device} of {visible}"

    def compile(self, program: object, options: object) -> NoReturn:
        raise UnimplementedError(f"{self!r} only records what its library runs")


class LibraryCode:
    """One model or function of a library, on one device."""

    def __init__(self, client: ClientState, name: str) -> None:
        self.client = client
        self._launcher = launcher = ForeignLauncher(client, name, client.local_devices)
        self._launch: Callable[[_Call], Any] = (
            launcher.fast_call(_run) if native.extension() else self._launch_in_python
        )

    def call(self, shapes: Shapes, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Gives `function(*args)`. The execution ends with it, unless it has set a later end."""
        outputs = self._launch((shapes, function, args))
        return function(*args) if outputs is None else outputs[0]

    def _launch_in_python(self, call: _Call) -> Any:
        if self.client.refusal is not None:
            return None
        return self._launcher.call(functools.partial(_run, call))


def _run(call: _Call, launch: Any) -> list[Any]:
    launch.input_shapes, function, args = call
    current = CURRENT_CALL
    try:
        current.launch = launch
        launch.started_ns = monotonic_ns()
        return [function(*args)]
    except Exception as error:
        # Only its text: its traceback holds the call's tensors, which a retry may need room for.
        launch.finish(error_from_code(code_of(error), error_text(error)))
        raise
    finally:
        current.launch = None
        if current.own_request is not None:
            own, current.own_request = current.own_request, None
            if launch.completion is None:
                launch.finish()
            launch.watch().when_open(lambda: own.end(launch.error))


class Library:
    """Makes a client for each device that a library uses, at its first call in each process.

    The clients have no threads, and stay open until the exit.
    """

    def __init__(self, backend: type[LibraryBackend]) -> None:
        self._backend = backend
        self._clients: dict[Place, Client] = {}
        self._codes: dict[tuple[str, Place], LibraryCode] = {}
        self._has_failed = False

    def code(self, name: str, place: Place = CPU) -> LibraryCode | None:
        """None if nothing can be recorded, as while the interpreter exits."""
        code = self._codes.get((name, place))
        if code is None or code.client.refusal is not None:
            if (client := self._client(place)) is None:
                return None
            if len(self._codes) >= MAX_NAMES:
                self._codes.clear()
            code = self._codes[name, place] = LibraryCode(client, name)
        return code

    def note_compile(
        self, kind: CompileKind, name: str, began_ns: int, cause: str = "", place: Place = CPU
    ) -> None:
        """Reports a step that this thread has just ended.

        Inside a call it is no part of the run. A record has one stretch of run time, so the step
        is booked before the run, although some of the call's work may have come first.
        """
        execution, duration = CURRENT_CALL.launch, monotonic_ns() - began_ns
        report = explaining_compiles(cause)(note_compile)
        if not isinstance(execution, Execution):
            report(kind, name, began_ns, self._client(place))
        elif execution.observed and (start := execution.started_ns):
            execution.started_ns = end = start + duration
            if execution.request is None:
                CURRENT_CALL.own_request = execution.become_request()
            if execution.request is not None:
                execution.request.run(report, kind, name, start, execution.info.client(), end)

    def _client(self, place: Place) -> ClientState | None:
        known = self._clients.get(place)
        if known is None or known.runtime.refusal is not None:  # as in a forked child
            if self._has_failed or lifetime.is_exiting():
                return None
            try:
                known = self._clients[place] = Client(self._backend, place=place)
            except Error as error:  # the program must run all the same
                self._has_failed = True
                logging.getLogger("ifrt_py").warning(
                    "%s is not recorded: %s", self._backend.name, error
                )
                return None
        return known.runtime
