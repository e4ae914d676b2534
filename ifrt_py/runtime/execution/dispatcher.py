"""The way of a call: admit, commit, launch. cpp/dispatch.cc takes the same steps."""

from collections.abc import Sequence
from typing import Any

from ifrt_py.backend.buffer_array import BufferArray, Contents, OpenArray
from ifrt_py.core.array import Array
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.execution import streams
from ifrt_py.runtime.execution.arguments import Arguments
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.launcher import Launcher
from ifrt_py.runtime.execution.member import Member
from ifrt_py.runtime.execution.state import Execution


class Dispatcher(Launcher):
    """Launches one executable with one set of bound arguments."""

    def __init__(self, client: ClientState, info: ExecutableInfo, arguments: Arguments) -> None:
        super().__init__(client, info, arguments.executable.devices)
        self.arguments, self.backend = arguments, client.backend
        self.executable = arguments.executable
        self._outputs_checked = False

    def execute(
        self,
        args: Sequence[Any],
        options: ExecuteOptions,
        custom_options: CustomOptions,
        requests: tuple[Member, ...] | None,
    ) -> tuple[list[Array], Execution]:
        """Launches, and gives the future outputs. The caller is inside `ClientState.call`."""
        arguments, recorder = self.arguments, self.client.recorder
        hooks = recorder.hooks if recorder else ()  # before the id: see `Delivery.first_id`
        settings, kept = self.client.settings.values, options.non_donatable_input_indices
        execution = Execution(self.info, settings, options, custom_options, requests, recorder)

        checked = arguments.check_with_optional(args)
        donated = arguments.donated(checked, kept) if arguments.donatable or kept else ()

        inputs = arguments.complete(checked, kept)
        try:
            execution.commit()
            self.announce(execution, hooks)
            try:
                outputs = self._launch(inputs, execution)
            except Exception as cause:
                outputs = self.fail(execution, cause)
            self.track(execution, outputs)
        except BaseException as cause:
            self.abandon(execution, cause)
            raise
        for array in donated:
            array.delete()
        return outputs, execution

    def fail(self, execution: Execution, cause: Exception) -> list[Array]:
        """Finishes an execution whose launch raised, and gives outputs that carry the error."""
        execution.finish(cause)
        # Bound arrays are not checked on each call, so this is where a deleted one shows.
        self.arguments.check_bound_alive()
        failed = [Contents(producer=execution) for _ in self.executable.program.outputs]
        return streams.future_outputs(self.backend, self.executable, failed)

    def _launch(self, inputs: Sequence[Array], execution: Execution) -> list[Array]:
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
