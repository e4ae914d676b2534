"""Launches a backend's executable."""

from collections.abc import Sequence
from typing import Any

from ifrt_py.backend.buffer_array import BufferArray, OpenArray
from ifrt_py.backend.memory import Memory
from ifrt_py.backend.outputs import check_outputs
from ifrt_py.backend.streams import buffers_of
from ifrt_py.core import dimensions
from ifrt_py.core.array import Array
from ifrt_py.core.record import Shapes, recorded_shapes
from ifrt_py.runtime.execution.arguments import Arguments
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.launcher import Launcher
from ifrt_py.runtime.execution.state import Execution


class Dispatcher(Launcher):
    """Launches one executable with one set of bound arguments."""

    def __init__(self, client: ClientState, info: ExecutableInfo, arguments: Arguments) -> None:
        specs = arguments.specs
        shapes = recorded_shapes(s.shape for s in specs) if dimensions.are_fixed(specs) else None
        super().__init__(client, info, arguments.executable.devices, shapes)
        self.arguments, self.backend = arguments, client.backend
        self.executable = arguments.executable
        self._outputs_checked = False
        self._has_own_arrays = type(self.backend).owns is not Memory.owns

    def _admit(self, args: Any, execution: Execution) -> tuple[Any, Sequence[Array]]:
        arguments, kept = self.arguments, execution.options.non_donatable_input_indices
        checked = arguments.check_with_optional(args)
        donated = arguments.donated(checked, kept) if arguments.donatable or kept else ()
        if execution.observed and self.input_shapes is None:
            execution.input_shapes = self.shapes_of(checked)
        return arguments.complete(checked, kept), donated

    @staticmethod
    def shapes_of(args: Sequence[Any]) -> Shapes:
        """For the record of a call with open shapes. It waits for no argument."""
        return recorded_shapes(_type_of(arg)[0] for arg in args)

    def fail(self, execution: Execution, cause: Exception) -> list[Array]:
        """Finishes an execution whose launch raised, and gives outputs that carry the error."""
        execution.finish(cause)
        # Bound arrays are not checked on each call, so this is where a deleted one shows.
        self.arguments.check_bound_alive()
        return list(self.executable.pending_outputs(execution))

    def _run(self, admitted: Sequence[Array], execution: Execution) -> list[Array]:
        if self._has_own_arrays and not {BufferArray, OpenArray}.isdisjoint(map(type, admitted)):
            # These are what `fail` gave, which only the runtime can read.
            buffers_of([arg.live_slot() for arg in admitted if isinstance(arg, BufferArray)])
        if self.backend.frees_buffers:  # the caller may drop or donate them while the device reads
            slots = [arg.live_slot() for arg in admitted if isinstance(arg, BufferArray)]
            execution.keep_until_done(slots)
        outputs = self.executable.launch(admitted, execution)
        if not self._outputs_checked:
            check_outputs(self.backend.name, self.executable.program, outputs, _type_of)
            self._outputs_checked = True
        return list(outputs)


def _type_of(array: Any) -> tuple[Sequence[Any], Any]:
    """It does not wait for a pending array whose shape is open."""
    return array.known_shape() if isinstance(array, BufferArray) else array.shape, array.dtype
