"""A compiled program, as its backend implements it."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ifrt_py.backend.launch import Launch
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


class Executable(abc.ABC):
    """What `Backend.compile` returns. Only `run` is required.

    Attributes:
        program: The program that it was compiled from.
        devices: Where it runs. The runtime fills this in from the compile options, if unset.
        asynchronous: Whether the backend has its own arrays and streams. See `run`.
        inline: Whether a run is so short that it should happen on the caller's thread when
            nothing is ahead of it, as handing it to another thread would cost more.
        cancellable: Whether `run` can be stopped, through `Launch.on_cancel`.
    """

    devices: tuple[Device, ...] = ()
    asynchronous: bool = False
    inline: bool = False
    cancellable: bool = False

    def __init__(self, program: Program) -> None:
        self.program = program

    @abc.abstractmethod
    def run(self, args: Sequence[Any], launch: Launch) -> Sequence[Any]:
        """Computes the outputs from checked arguments. Several threads may be in here at once.

        By default this is called on a stream's thread with buffers from `Backend.to_device`
        (read-only NumPy arrays), and returns finished buffers that nothing will write to again.

        If `asynchronous`, it is called on the caller's thread with the backend's own `Array`s,
        returns such arrays at once, keeps the order of `launch.options.execution_stream_id`
        itself, and either sets `launch.completion` or calls `launch.finish_later`.
        """

    def is_short(self, args: Sequence[Any]) -> bool:
        """For an `inline` executable whose time depends on its arguments: whether this run is."""
        return True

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

    def note_bound(self, arrays: Sequence[Any]) -> None:  # noqa: B027 - optional
        """Called by `bind` and `rebind`: the time for work on weights that would slow a launch."""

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

        It is used only with default typed options, and where the runtime's extension is built.
        """
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.program!r}>"
