"""Launches a backend's executable."""

from collections.abc import Sequence
from typing import Any

from ifrt_py.backend.buffer_array import BufferArray, Contents, OpenArray
from ifrt_py.core import dimensions
from ifrt_py.core.array import Array
from ifrt_py.core.record import Shapes, recorded_shapes
from ifrt_py.runtime.execution import streams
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
        return recorded_shapes(
            arg.known_shape() if isinstance(arg, BufferArray) else arg.shape for arg in args
        )

    def fail(self, execution: Execution, cause: Exception) -> list[Array]:
        """Finishes an execution whose launch raised, and gives outputs that carry the error."""
        execution.finish(cause)
        # Bound arrays are not checked on each call, so this is where a deleted one shows.
        self.arguments.check_bound_alive()
        failed = [Contents(producer=execution) for _ in self.executable.program.outputs]
        return streams.future_outputs(self.backend, self.executable, failed)

    def _run(self, inputs: Sequence[Array], execution: Execution) -> list[Array]:
        executable = self.executable
        if not executable.asynchronous:
            return streams.run_on_stream(self.client, executable, inputs, execution)
        if not {BufferArray, OpenArray}.isdisjoint(map(type, inputs)):
            streams.buffers_of([i.live_contents() for i in inputs if isinstance(i, BufferArray)])
        outputs = executable.run(inputs, execution)
        if not self._outputs_checked:
            streams.check_outputs(self.backend, executable.program, outputs)
            self._outputs_checked = True
        if execution.completion is None and not execution.finishes_itself:
            execution.completion = _AllReady(outputs)
        return list(outputs)


class _AllReady:
    """The completion of a backend that gave none."""

    def __init__(self, outputs: Sequence[Array]) -> None:
        self._outputs = tuple(outputs)

    def block_until_ready(self) -> None:
        for output in self._outputs:
            if not output.is_deleted():
                output.block_until_ready()
        self._outputs = ()
