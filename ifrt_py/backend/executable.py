"""A compiled program, as its backend implements it."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ifrt_py.backend.buffer_array import BufferArray, BufferSlot, OpenArray
from ifrt_py.backend.launch import Launch
from ifrt_py.backend.packing import Pack
from ifrt_py.core import dimensions
from ifrt_py.core.array import Array, ArraySpec
from ifrt_py.core.device import Device
from ifrt_py.core.errors import UnimplementedError
from ifrt_py.core.program import Program


class Shortcut(NamedTuple):
    """A faster way to call an executable without effects, in two steps.

    Attributes:
        admit: Gets a tuple of the unchecked arguments after the bound ones, and the launch. It
            launches nothing. It gives what `run` needs, or None to leave the call to the runtime.
        run: Gets that and the launch, and is then as `launch`. If it returns with no `completion`
            and has not called `finish_later`, the execution has succeeded.
        reads_options: Whether `run` asks `Launch.option`. If not, the shortcut is taken only while
            the backend's options have their defaults.
    """

    admit: Callable[[tuple[Any, ...], Launch], Any]
    run: Callable[[Any, Launch], list[Array]]
    reads_options: bool = False


class BaseExecutable(abc.ABC):
    """A compiled program as the runtime sees it. Only `launch` is required.

    Subclass this for a device with its own queue, and `Executable` for any other.

    Attributes:
        program: The program that it was compiled from.
        devices: Where it runs. The runtime fills this in from the compile options.
        cancellable: Whether a run can be stopped, through `Launch.on_cancel`.
        packed: For one that `bind` gave, the indices of the bound inputs that it has packed.
        unpacked: Likewise, why others are not.
    """

    devices: tuple[Device, ...] = ()
    cancellable: bool = False
    packed: tuple[int, ...] = ()
    unpacked: Mapping[int, str] = MappingProxyType({})

    def __init__(self, program: Program) -> None:
        self.program = program

    @abc.abstractmethod
    def launch(self, args: Sequence[Any], launch: Launch) -> Sequence[Array]:
        """Starts an execution on the caller's thread, and returns its output arrays at once.

        `args` are checked arrays of this backend, the bound ones first. They may still be pending.
        It keeps the order of `launch.options.execution_stream_id` itself. It sees to it that
        `launch.finish` is called, or sets `launch.completion`. What it raises fails the execution.
        """

    def pending_outputs(
        self, launch: Launch, buffers: Sequence[Any] | None = None
    ) -> list[BufferArray]:
        """Arrays for `launch` to return. Reading one waits until the launch has finished.

        `buffers` are the ones that the device will fill, such as handles on a server.
        """
        backend, device, specs = launch.backend, self.devices[0], self.program.outputs
        slots = [BufferSlot(None, launch) for _ in specs]
        if buffers is not None:
            for slot, buffer in zip(slots, buffers, strict=True):
                slot.buffer, slot.owner = buffer, backend.owner_of(buffer)
            # The caller may drop them while the device writes. This also has the runtime wait for
            # a `completion`, without which they would never say that they are ready.
            launch.keep_until_done([slot.owner for slot in slots])
        pairs = zip(specs, slots, strict=True)
        if self.program.signature.has_open_shapes:
            return [OpenArray(backend, device, spec, slot) for spec, slot in pairs]
        return [BufferArray(backend, device, spec.shape, spec.dtype, slot) for spec, slot in pairs]

    def cost_analysis(self) -> Mapping[str, float]:
        """The compiler's estimates, such as `flops`."""
        raise UnimplementedError(f"{type(self).__name__} has no cost analysis")

    def memory_stats(self) -> Mapping[str, int]:
        """The bytes that an execution needs. By default, only those of the signature."""
        if not dimensions.are_fixed((*self.program.inputs, *self.program.outputs)):
            raise UnimplementedError(f"{self.program.name}: its memory depends on its arguments")

        def size(specs: Sequence[ArraySpec]) -> int:
            return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)

        return {
            "argument_size_in_bytes": size(self.program.inputs),
            "output_size_in_bytes": size(self.program.outputs),
        }

    def serialize(self) -> bytes | None:
        """Native code for `Backend.deserialize`, or None to have the program compiled on load."""
        return None

    def input_placement(self, index: int) -> Any:
        """Where an input belongs: a device, or a sharding that `Backend.put` understands."""
        return self.devices[0]

    def output_placement(self, index: int) -> Any:
        """Where an output will be."""
        return self.devices[0]

    def expect_observers(self) -> None:  # noqa: B027 - optional
        """Called when the client has or gains an observer: the time to get ready to measure."""

    def bind(self, arrays: Sequence[Any], pack: Pack) -> "BaseExecutable | None":
        """Called by `bind` and `rebind`, with all the arrays that later launches will begin with.

        It is the time for work on weights that would slow a launch. A backend that binds them
        elsewhere, as on a server, gives the executable that is to get those launches.
        """
        return None

    def warm_up(self) -> bool:
        """Does now what would slow a first run, with no effect that a user could see.

        `serving.Buckets` calls it after each compile. It says whether it did anything.
        """
        return False

    def accepts(self, index: int, value: object) -> bool:
        """True if `value` is known to be a live array that is right for this input as it is.

        This only saves time: after False, the runtime makes its own checks.
        """
        return False

    def shortcut(self, bound: Sequence[Array]) -> Shortcut | None:
        """A faster way to call it after these bound arguments, if it has one.

        It is used only with default typed options, where the runtime's extension is built, and if
        the backend has no `free`.
        """
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.program!r}>"
