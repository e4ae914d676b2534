"""A kind of device, with its compiler and its memory."""

import abc
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from ifrt_py.backend.buffer_array import BufferArray, Contents
from ifrt_py.backend.conformance import Conformance
from ifrt_py.backend.executable import Executable
from ifrt_py.backend.option import Option
from ifrt_py.backend.packing import Packing
from ifrt_py.backend.tracer import ReportedOps, Tracer
from ifrt_py.core.array import Array, HostArray
from ifrt_py.core.compile_options import CompileOptions, Setting
from ifrt_py.core.device import Device, SimpleDevice, device_label
from ifrt_py.core.errors import (
    Error,
    ExecutionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
    not_found,
)
from ifrt_py.core.program import Program

# The one set of option values that a constructor or a compile sees, whatever is set meanwhile.
_PINNED_OPTIONS: ContextVar[Mapping[str, Setting] | None] = ContextVar("pinned", default=None)


class Backend(abc.ABC):
    """One client's backend. A subclass needs a `name` and `compile`; the rest has defaults.

    The constructor takes the creation options of `get_client`, and raises `UnavailableError` if
    the device is absent.

    Attributes:
        name: The name for `get_client`.
        formats: The values of `Program.format` that it compiles.
        options: The backend options that users may set.
        conformance: Its gaps in the conformance suite, and the optional parts that it takes.
        max_concurrent_runs: How many calls of `Executable.run` may overlap, if the device has a
            limit. The wait for a turn counts as queue time.
    """

    name: ClassVar[str]
    formats: ClassVar[Sequence[str]] = ("stablehlo",)
    options: ClassVar[Sequence[Option]] = ()
    conformance: ClassVar[Conformance] = Conformance()
    max_concurrent_runs: int | None = None

    @abc.abstractmethod
    def compile(self, program: Program, options: CompileOptions) -> Executable:
        """Compiles `program` for `options.devices`, which the runtime has filled in."""

    def option(self, name: str) -> Any:
        """A backend option's value, for the constructor and `compile`. `run` asks its `Launch`."""
        if (values := _PINNED_OPTIONS.get()) is None:
            attached = vars(self).get("_option_values")
            values = attached() if attached else {o.name: o.default for o in self.options}
        if name not in values:
            raise not_found(f"option of backend {self.name!r}", name, values)
        return values[name]

    def close(self) -> None:  # noqa: B027 - optional
        """Releases the device. The work in flight has ended."""

    # Devices

    @functools.cached_property
    def devices(self) -> Sequence[Device]:
        """All devices. By default, one host device. The client reads this once, at its start."""
        return (SimpleDevice(self.name),)

    @property
    def process_index(self) -> int:
        """This process's number, in a job of several."""
        return 0

    def device_identity(self, device: Device) -> str:
        """Names the hardware behind `device`, alike in all processes of this host that share it.

        By default a device is taken to be the host's processor if its kind is "host" or "cpu".
        """
        is_processor = device.device_kind in ("host", "cpu")
        return "cpu" if is_processor else f"{device.device_kind} {device_label(device)}"

    @functools.cached_property
    def turns(self) -> contextlib.AbstractContextManager[Any]:
        """Held by each synchronous `run`, for `max_concurrent_runs`."""
        limit = self.max_concurrent_runs
        return threading.Semaphore(limit) if limit else contextlib.nullcontext()

    def choose_devices(self, program: Program) -> Sequence[Device]:
        """The devices for a program whose compile options name none."""
        local = [device for device in self.devices if device.process_index == self.process_index]
        return (local if program.device_count <= len(local) else self.devices)[
            : program.device_count
        ]

    # Memory. For a device with its own memory, override the first three.

    def to_device(self, host: HostArray, device: Device) -> Any:
        """A buffer on `device` that holds a copy of `host`."""
        buffer = np.array(host, order="C")
        buffer.setflags(write=False)
        return buffer

    def to_host(self, buffer: Any) -> HostArray:
        """The values in `buffer`. The caller does not write to them."""
        return np.asarray(buffer)

    def buffer_type(self, buffer: Any) -> tuple[Sequence[int], np.dtype[Any]]:
        """The shape and dtype of a buffer that `Executable.run` returned."""
        return buffer.shape, buffer.dtype

    def memory_stats(self, device: Device) -> Mapping[str, int]:
        """Any of `bytes_in_use`, `peak_bytes_in_use` and `bytes_limit` that it knows."""
        return {}

    # Arrays. For asynchronous executables, which have their own array type, override these too.

    def owns(self, value: object) -> bool:
        """Whether `value` is of this backend's array type. Other values are data on the host."""
        return isinstance(value, BufferArray) and value.backend is self

    def put(self, value: HostArray | Array, where: Any) -> Array:
        """A copy of a NumPy array, or of an array that it `owns`, on the device `where`."""
        if not any(where is device for device in self.devices):
            raise InvalidArgumentError(
                f"where should be one of this client's devices {list(self.devices)}, got {where!r}"
            )
        if isinstance(value, BufferArray) and value.device is where:
            contents = value.live_contents()  # buffers never change, so copies can share one
        else:
            contents = Contents(self.to_device(np.asarray(value), where))
        return BufferArray(self, where, value.shape, value.dtype, contents)

    def place(self, array: Any, where: Any) -> Array:
        """An argument that it `owns`, as `run` takes it at `where`.

        If it is elsewhere, raises `InvalidArgumentError` with a predicate: "should be on ...".
        """
        if array.device is not where:
            raise InvalidArgumentError(
                f"should be on {where!r}, got an array on {array.device!r}; "
                "move it with client.put(array, device)"
            )
        return array  # type: ignore[no-any-return]

    def assemble(self, shards: Sequence[Any], sharding: Any, shape: Sequence[int] | None) -> Array:
        """See `Client.assemble`. The shards are live arrays that it `owns`."""
        raise UnimplementedError(f"backend {self.name!r} has no sharded arrays")

    def disassemble(self, array: Any) -> list[Array]:
        """See `Client.disassemble`."""
        return [self.put(array, array.device)]

    @staticmethod
    def error_class(error: BaseException) -> type[Error]:
        """The class under which a failure of `run` reaches the caller."""
        return ResourceExhaustedError if isinstance(error, MemoryError) else ExecutionError

    # Saving. With these and `Executable.serialize`, loading needs no compile.

    def target(self) -> Mapping[str, str]:
        """What native code depends on, such as versions and the processor's features."""
        return {}

    def lower(self, program: Program) -> Program:
        """The program that `compile` really compiles, if that is `Program.for_platform`."""
        return program

    def deserialize(self, native: bytes, program: Program, options: CompileOptions) -> Executable:
        """Loads what `Executable.serialize` gave, under the same `target` and compile options."""
        raise UnimplementedError(f"backend {self.name!r} cannot load native code")

    # Packed weights

    def packing(self, program: Program, bound: int) -> Packing | None:
        """For `bind(..., pack=True)` of the first `bound` inputs. None leaves them as they are."""
        return None

    # Tracing

    def start_trace(self) -> Tracer:
        """Starts to gather ops. By default, those that `run` reports through `Launch.op`."""
        return ReportedOps(running_tracers(self))

    def obstacle_to_sampling(self) -> str | None:
        """Why a trace must not be stopped while other threads launch, if it must not."""
        return None

    def adopt(self, jitted: Any, client: Any) -> Callable[..., Any] | None:
        """For `ifrt.jit`: a function that runs the code that JAX itself compiles for `jitted`.

        With None, each of its traces becomes a `Program` for `compile`.
        """
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


# The runtime keeps its own state in a backend's `vars`, so subclasses need not call `__init__`.


def attach_options(backend: Backend, values: Callable[[], Mapping[str, Setting]]) -> None:
    """Gives `Backend.option` its client's view of the options."""
    vars(backend)["_option_values"] = values


def running_tracers(backend: Backend) -> list[ReportedOps]:
    """The default tracers that `Launch.op` reports to."""
    return vars(backend).setdefault("_tracers", [])  # type: ignore[no-any-return]


@contextlib.contextmanager
def calling_backend(
    values: Mapping[str, Setting], kind: type[Error], failure: str
) -> Iterator[None]:
    """Has a backend's code see one set of option values, and turns its exceptions into `kind`."""
    token = _PINNED_OPTIONS.set(values)
    try:
        yield
    except Error:
        raise
    except Exception as cause:
        raise kind(f"{failure}: {type(cause).__name__}: {cause}") from cause
    finally:
        _PINNED_OPTIONS.reset(token)
