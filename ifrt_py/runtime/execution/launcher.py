"""The way of every call: admit, commit, launch. cpp/dispatch.cc takes the same steps."""

import abc
import time
from collections.abc import Iterable, Sequence
from threading import get_ident
from typing import Any

from ifrt_py.core import outcomes
from ifrt_py.core.array import Array
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.device import Device, has_one_stream
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.core.record import Shapes
from ifrt_py.runtime.execution import timing
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.inbox import Hooks
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.state import Execution, Stage
from ifrt_py.runtime.request import Request


class Launcher(abc.ABC):
    """Launches one piece of code. A subclass says how arguments are admitted and how it runs.

    The fast path calls the public steps too, for whatever is not the commonest case.

    Attributes:
        input_shapes: For records; None if they differ from call to call.
    """

    # Noting an execution's outputs shows in a small call, so it waits until an estimate asks.
    _runs_beside_estimates = False

    def __init__(
        self,
        client: ClientState,
        info: ExecutableInfo,
        devices: Sequence[Device],
        input_shapes: Shapes | None,
    ) -> None:
        self.client, self.info, self.lanes = client, info, client.in_flight.lanes(devices)
        self.input_shapes = input_shapes
        self._has_one_stream = has_one_stream(devices)

    def launch(
        self,
        args: Any,
        options: ExecuteOptions,
        custom_options: CustomOptions,
        batch: tuple[Request, ...] | None,
    ) -> tuple[Any, Execution]:
        """Gives the future outputs. The caller is inside `ClientState.call`."""
        inbox, settings = self.client.inbox, self.client.settings.values
        hooks = inbox.hooks if inbox else ()  # before the id: see `Delivery.first_id`
        execution = Execution(self.info, settings, options, custom_options, batch, inbox)
        execution.input_shapes = self.input_shapes
        admitted, donated = self._admit(args, execution)
        try:
            execution.commit()
            self.announce(execution, hooks)
            try:
                outputs = self._run(admitted, execution)
            except Exception as cause:
                outputs = self.fail(execution, cause)
            self.track(execution, outputs, self._inputs(admitted))
        except BaseException as cause:
            self.abandon(execution, cause)
            raise
        for array in donated:
            array.delete()
        return outputs, execution

    def _admit(self, args: Any, execution: Execution) -> tuple[Any, Sequence[Array]]:
        """Checks a call, and gives what `_run` takes and the arrays that the call donates."""
        return args, ()

    def _inputs(self, admitted: Any) -> Iterable[object]:
        """The input arrays among what `_admit` gave."""
        return admitted  # type: ignore[no-any-return]

    @abc.abstractmethod
    def _run(self, admitted: Any, execution: Execution) -> Any:
        """Hands the execution to its backend, and gives the outputs."""

    @abc.abstractmethod
    def fail(self, execution: Execution, cause: Exception) -> Any:
        """Finishes an execution whose `_run` raised. Gives outputs with the error, or raises."""

    def announce(self, execution: Execution, hooks: Hooks) -> None:
        """Tells the hooks of each request that is about to be launched."""
        for hook, on_error in hooks:
            for step in execution.steps or (None,):
                try:
                    if step is None:
                        hook(execution.id, execution.custom_options, execution.request, execution)
                    else:
                        facts = step.id, step.request.custom_options, step.whole, execution
                        step.request.context.copy().run(hook, *facts)
                except Exception as error:
                    on_error(error)

    def track(self, execution: Execution, outputs: Any, inputs: Iterable[object] = ()) -> None:
        """Lets `close` and the recorder know of a launch. It is repeated after Ctrl-C."""
        if not isinstance(outputs, (list, tuple)):
            outputs = ()  # foreign code may return anything, such as a generator
        execution.dispatched_ns = execution.dispatched_ns or time.monotonic_ns()
        is_running, inbox = execution.launch(), execution.inbox
        ahead = self.client.in_flight.add(self.lanes, execution) if is_running else None
        if execution.observed and self._has_one_stream:
            ahead = self.client.in_flight.swap_latest(execution)
        # The probe of an execution with effects may bring only counters.
        untimed = execution.probe is None or execution.kept is not None
        if execution.observed and untimed and timing.is_asynchronous(execution):
            before = inbox.producers.of(inputs, execution.lane) if inbox and is_running else []
            before += filter(None, [ahead])
            timing.estimate(execution, outputs, before, has_one_stream=self._has_one_stream)
        elif is_running and execution.kept is not None:
            execution.watch()  # or what it keeps could be freed with its result
        if is_running and inbox and (inbox.producers.is_asked or self._runs_beside_estimates):
            inbox.producers.add(execution, outputs)
        if inbox is not None and inbox.launched.has_room(len(execution.batch or (execution,))):
            execution.inbox = None  # Ctrl-C cannot come between this and the next line
            inbox.launched.items.append(execution)

    def abandon(self, execution: Execution, cause: BaseException) -> None:
        """For a call that raises after its commit. Nobody must be left waiting for it."""
        outcomes.note_acceptance(cause, was_accepted=True)
        # What has started on this thread has ended with the call.
        is_elsewhere = execution.stage is Stage.LAUNCHED and execution.started_on != get_ident()
        if not is_elsewhere and execution.completion is None:
            execution.finish(cause)
        self.track(execution, ())
