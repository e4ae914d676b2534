"""The way to a backend's devices."""

import contextlib
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import attrs

from ifrt_py.backend import Backend, Tracer, registry
from ifrt_py.backend.base import calling_backend
from ifrt_py.backend.registry.options import settings_of
from ifrt_py.core.array import Array
from ifrt_py.core.compile_options import CompileOptions, Setting
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.device import Device
from ifrt_py.core.errors import Error, InvalidArgumentError, NotFoundError, UnavailableError
from ifrt_py.core.events import CompileKind
from ifrt_py.core.program import Program
from ifrt_py.core.record import ExecutionRecord
from ifrt_py.runtime import lifetime
from ifrt_py.runtime.compilation.compiler import Compiler
from ifrt_py.runtime.compiles import note_compile
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.events.recorder import RECORDER, warn_of_fork
from ifrt_py.runtime.events.subscription import Subscription
from ifrt_py.runtime.executable import LoadedExecutable, loaded
from ifrt_py.runtime.execution import transfer
from ifrt_py.runtime.execution.client_state import ClientState, Phase
from ifrt_py.runtime.execution.inbox import LaunchHook
from ifrt_py.system.files import FilePath

_Method = TypeVar("_Method", bound=Callable[..., Any])

_default: "Client | None" = None
_making_default = threading.RLock()


def _while_open(method: _Method) -> _Method:
    """Has a closed client refuse the method, and `close` wait for its calls in progress."""

    @functools.wraps(method)
    def counted(self: "Client", *args: Any, **kwargs: Any) -> Any:
        return self.runtime.call(method.__name__, method, self, *args, **kwargs)

    return cast(_Method, counted)


class Client:
    """Compiles programs for one backend's devices, and holds arrays there. Made by `get_client`.

    As a context manager, it closes at the end of the block.

    Attributes:
        runtime: Its state, which the functions of `ifrt_py.extend` take.
    """

    def __init__(self, backend_class: type[Backend], /, **creation_options: Any) -> None:
        settings = settings_of(backend_class)
        values = settings.values
        self._backend = backend = _construct(backend_class, creation_options, values)
        fixed = settings.only(values, "client")

        def option_values() -> Mapping[str, Setting]:
            return {**settings.values, **fixed}

        backend._option_values = option_values
        self._devices = tuple(backend.devices)
        self._compiler = Compiler(backend, self._devices, option_values)
        self.runtime = ClientState(backend, settings)
        lifetime.start(self.runtime)

    @property
    def name(self) -> str:
        """The backend's name."""
        return self._backend.name

    @property
    def devices(self) -> tuple[Device, ...]:
        """All devices, those of other processes included."""
        return self._devices

    @property
    def local_devices(self) -> tuple[Device, ...]:
        """The devices of this process."""
        return self.runtime.local_devices

    @_while_open
    def put(self, value: Any, where: Any = None, *, copy: bool = True) -> Any:
        """Copies an array, or each array of a pytree, to a device or a sharding.

        The default is the first local device. Dtypes are kept. A Python number becomes 32-bit,
        unless it is outside that range. With `copy=False`, an array that is there already is
        given back as it is, so deleting or donating the one does the same to the other.
        """
        where = self.local_devices[0] if where is None else where
        return transfer.put(self._backend, value, where, copy=copy)

    def memory_stats(self) -> dict[Device, dict[str, int]]:
        """Each local device's `bytes_in_use`, `peak_bytes_in_use` and `bytes_limit`, if known."""
        return self.runtime.memory_stats()

    @_while_open
    def assemble(
        self, shards: Sequence[Array], sharding: Any, shape: Sequence[int] | None = None
    ) -> Array:
        """One array from a copy of a shard on each local device of `sharding`.

        Its `shape` follows from the shards' and the sharding, unless it is given.
        """
        owned = [
            transfer.owned(self._backend, s, f"assemble: shard {i}") for i, s in enumerate(shards)
        ]
        return self._backend.assemble(owned, sharding, shape)

    @_while_open
    def disassemble(self, array: Array) -> list[Array]:
        """A copy of each shard that this process holds, each on its own device."""
        return self._backend.disassemble(transfer.owned(self._backend, array, "disassemble: array"))

    @_while_open
    def compile(self, program: Program, options: CompileOptions | None = None) -> LoadedExecutable:
        """Compiles `program`, or raises `CompileError` with the place and the reason."""
        return self._make("compile", getattr(program, "name", ""), program, options)

    @_while_open
    def load(
        self, path: FilePath, options: CompileOptions | None = None, *, strict: bool = False
    ) -> LoadedExecutable:
        """Loads a saved executable. It holds native code, so load only files that you trust.

        Where that code does not fit this backend, version or processor, the program is compiled
        again with a warning, or refused if `strict`. A saved program is compiled too.
        """
        return self._make("load", str(path), path, options, strict)

    @_while_open
    def observe(
        self,
        observer: Callable[[Sequence[ExecutionRecord]], object],
        *,
        on_request: Callable[[int, CustomOptions], object] | None = None,
    ) -> Subscription:
        """Gives `observer` the records of all later executions, in batches, on its own thread.

        `on_request(record_id, custom_options)` is called just before each request is launched, in
        its caller's context. It delays the call, so it should be quick. For a request that is
        never launched it is called on the observer's thread, just before the record arrives.
        """
        hook: LaunchHook | None = None
        if on_request is not None:
            hook = lambda number, options, request, launch: on_request(number, options)  # noqa: E731
        return Subscription(Delivery(observer, hook, self.runtime, takes_events=False))

    def start_trace(self) -> Tracer:
        """Starts the backend's tracer. `ifrt_profiling.trace` is the convenient way to use it."""
        return self.runtime.start_trace()

    def wait(self) -> None:
        """Waits for all executions launched before this call. Raises none of their errors."""
        RECORDER.flush(self.runtime)

    def close(self) -> None:
        """Finishes what is in flight and delivers its records. Later calls are refused."""
        lifetime.close(self.runtime, "the client is closed; make a new one with get_client")

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self.runtime.refusal is None else " (closed)"
        count = len(self._devices)
        return f"<Client {self.name!r} with {count} device{'' if count == 1 else 's'}{state}>"

    def _make(self, kind: CompileKind, name: str, *args: Any) -> LoadedExecutable:
        began = time.monotonic_ns()
        make: Any = self._compiler.load if kind == "load" else self._compiler.compile
        try:
            built = make(*args)
            kind, name = built.kind, built.compilation.program.name
            return loaded(self.runtime, built)
        finally:
            note_compile(kind, str(name), began, self.runtime)


@attrs.frozen
class BackendStatus:
    """Whether a backend can be used here.

    Attributes:
        name: Its name for `get_client`.
        available: Whether a client could be made.
        reason: Why not, or None.
    """

    name: str
    available: bool
    reason: str | None = None


def get_client(name: str | None = None, **creation_options: Any) -> Client:
    """A new client of the backend `name`, else of `IFRT_BACKEND`, else of the best local device.

    `creation_options` go to the backend, as `device_count=4` does for `"cpu"`. A backend whose
    device is absent raises `UnavailableError`.
    """
    if name is None:
        name = os.environ.get("IFRT_BACKEND", "").strip() or None
    if name is not None:
        return Client(registry.find(name), **creation_options)
    for accelerator in ("gpu", "tpu"):
        with contextlib.suppress(NotFoundError, UnavailableError):
            backend = registry.find(accelerator)
            if not _takes(backend, creation_options):
                Client(backend).close()  # if it is absent, the options may be meant for the next
            return Client(backend, **creation_options)
    return Client(registry.find("cpu"), **creation_options)


def default_client() -> Client:
    """The client that `jit` and `instrument` share when they are given none.

    It is `get_client()`, made on first use, and made again if it has been closed.
    """
    global _default
    if (client := _default) is None or client.runtime.refusal is not None:
        with _making_default:
            if _default is None or (_default is client and not lifetime.is_exiting()):
                _default = get_client()
                was_observed = client is not None and client.runtime.inbox is not None
                is_inherited = client is not None and client.runtime.phase is Phase.FORKED
                if is_inherited and was_observed and _default.runtime.inbox is None:
                    warn_of_fork()
            client = _default
    return client


def list_backends() -> list[BackendStatus]:
    """Tries every installed backend."""

    def status(name: str) -> BackendStatus:
        try:
            get_client(name).close()
        except Error as error:
            return BackendStatus(name, available=False, reason=str(error))
        return BackendStatus(name, available=True)

    return [status(name) for name in registry.names()]


def _takes(backend: type[Backend], options: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(backend).bind_partial(**options)
    except TypeError:
        return False
    return True


def _construct(
    backend: type[Backend], options: Mapping[str, Any], values: Mapping[str, Setting]
) -> Backend:
    signature = inspect.signature(backend)
    try:
        signature.bind(**options)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no creation options"
        raise InvalidArgumentError(f"backend {backend.name!r} takes {takes}: {error}") from None
    with calling_backend(values, UnavailableError, f"backend {backend.name!r} did not start"):
        return backend(**options)
