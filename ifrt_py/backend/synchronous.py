"""The executable that most backends subclass: one `run`, and streams come with it."""

import abc
from collections.abc import Sequence
from typing import Any

from ifrt_py.backend import inline, streams
from ifrt_py.backend.buffer_array import BufferArray
from ifrt_py.backend.executable import BaseExecutable, Shortcut
from ifrt_py.backend.launch import Launch
from ifrt_py.core.array import Array


class Executable(BaseExecutable):
    """What `Backend.compile` usually returns. Only `run` is required.

    Attributes:
        inline: Whether a run is so short that it should happen on the caller's thread when
            nothing is ahead of it, as handing it to another thread would cost more.
        asynchronous: Whether the device has its own queue, so that `run` needs no stream.
    """

    inline: bool = False
    asynchronous: bool = False

    @abc.abstractmethod
    def run(self, args: Sequence[Any], launch: Launch) -> Sequence[Any]:
        """Computes the outputs from checked arguments. Several threads may be in here at once.

        It is called on a stream's thread with buffers from `Backend.to_device` (read-only NumPy
        arrays by default), and returns finished buffers that nothing will write to again.

        If `asynchronous`, it is as `launch`, with two conveniences: its arguments have been
        computed, and unless it says how it ends, it ends when its outputs are ready.
        """

    def is_short(self, args: Sequence[Any]) -> bool:
        """For an `inline` executable whose time depends on its arguments: whether this run is."""
        return True

    def launch(self, args: Sequence[Any], launch: Launch) -> Sequence[Array]:
        if not self.asynchronous:
            return streams.launch_on_stream(self, args, launch)
        streams.buffers_of([arg.live_slot() for arg in args if isinstance(arg, BufferArray)])
        outputs = self.run(args, launch)
        if launch.completion is None and not launch.finishes_itself and not launch.is_finished:
            launch.completion = _AllReady(outputs)
        return outputs

    def shortcut(self, bound: Sequence[Array]) -> Shortcut | None:
        return inline.shortcut(self, bound) if self.inline and not self.asynchronous else None


class _AllReady:
    """The completion of a `run` that gave none."""

    def __init__(self, outputs: Any) -> None:
        self._outputs = tuple(outputs) if isinstance(outputs, list | tuple) else ()

    def block_until_ready(self) -> None:
        for output in self._outputs:
            if not output.is_deleted():
                output.block_until_ready()
        self._outputs = ()
