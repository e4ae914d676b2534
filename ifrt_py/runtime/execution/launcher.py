"""What follows the commit of an execution, whoever checked its arguments."""

import time
from collections.abc import Sequence

from ifrt_py.core import outcomes
from ifrt_py.core.array import Array
from ifrt_py.core.device import Device, has_one_stream
from ifrt_py.runtime.execution import timing
from ifrt_py.runtime.execution.client_state import ClientState, Hooks
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.member import state_of
from ifrt_py.runtime.execution.state import Execution, Stage


class Launcher:
    """Of one executable. The fast path calls these too, for whatever is not the commonest case."""

    def __init__(
        self, client: ClientState, info: ExecutableInfo, devices: Sequence[Device]
    ) -> None:
        self.client, self.info, self.lanes = client, info, client.in_flight.lanes(devices)
        self._has_one_stream = has_one_stream(devices)

    def announce(self, execution: Execution, hooks: Hooks) -> None:
        """Tells the hooks of each request that is about to be launched."""
        for hook, on_error in hooks:
            for request in execution.requests or (None,):
                try:
                    if request is None:
                        hook(execution.id, execution.custom_options, execution.request, execution)
                    else:
                        facts = request.id, request.custom_options, state_of(request), execution
                        request.context.copy().run(hook, *facts)
                except Exception as error:
                    on_error(error)

    def track(self, execution: Execution, outputs: Sequence[Array]) -> None:
        """Lets `close` and the recorder know of a launch. It is repeated after Ctrl-C."""
        execution.dispatched_ns = execution.dispatched_ns or time.monotonic_ns()
        is_running = execution.launch()
        ahead = self.client.in_flight.add(self.lanes, execution) if is_running else None
        if execution.observed and self._has_one_stream:
            ahead = self.client.in_flight.swap_latest(execution)
        # The probe of an execution with effects may bring only counters.
        untimed = execution.probe is None or execution.kept is not None
        if execution.observed and untimed and timing.is_asynchronous(execution):
            timing.estimate(execution, outputs, ahead, has_one_stream=self._has_one_stream)
        elif is_running and execution.kept is not None:
            execution.watch()  # or what it keeps could be freed with its result
        recorder = execution.recorder
        if recorder is not None and recorder.has_room(len(execution.requests or (execution,))):
            execution.recorder = None  # Ctrl-C cannot come between this and the next line
            recorder.pending.append(execution)

    def abandon(self, execution: Execution, cause: BaseException) -> None:
        """For a call that raises after its commit. Nobody must be left waiting for it."""
        outcomes.mark(cause, "failed" if isinstance(cause, Exception) else "cancelled")
        if execution.stage is not Stage.LAUNCHED and execution.completion is None:
            execution.finish(cause)
        self.track(execution, ())
