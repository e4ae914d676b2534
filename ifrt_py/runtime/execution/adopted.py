"""Executions of code that JAX compiled, and whose arguments and errors stay JAX's own."""

import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from ifrt_py.core.ambient import AMBIENT, REQUEST
from ifrt_py.core.array import Array
from ifrt_py.core.device import Device
from ifrt_py.core.execute_options import DEFAULT_OPTIONS
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.launcher import Launcher
from ifrt_py.runtime.execution.member import next_id
from ifrt_py.runtime.execution.request_state import RequestState
from ifrt_py.runtime.execution.state import Execution

_Result = TypeVar("_Result")


class Adopted(Launcher):
    """Launches one piece of such code under the ambient options."""

    def __init__(
        self, client: ClientState, name: str, devices: Sequence[Device], *, has_run: bool
    ) -> None:
        info = ExecutableInfo.of(name, devices, client, client.settings.values)
        info.first_id = 0 if has_run else None
        super().__init__(client, info, devices)

    def launch(self, run: Callable[[Execution], list[Array]]) -> list[Array]:
        """Gives the outputs of `run`, which sets the launch's `completion`."""
        return self.client.call(self.info.name, self._launch, run)

    def fail(self, execution: Execution, cause: Exception) -> NoReturn:
        execution.finish(cause)
        raise cause

    def _launch(self, run: Callable[[Execution], list[Array]]) -> list[Array]:
        recorder, settings = self.client.recorder, self.client.settings.values
        hooks = recorder.hooks if recorder else ()
        execution = Execution(self.info, settings, DEFAULT_OPTIONS, AMBIENT.get(), None, recorder)
        try:
            execution.commit()
            self.announce(execution, hooks)
            try:
                outputs = run(execution)
            except Exception as cause:
                self.fail(execution, cause)
            self.track(execution, outputs)
        except BaseException as cause:
            self.abandon(execution, cause)
            raise
        return outputs


def as_request(client: ClientState, name: str, call: Callable[[], _Result]) -> _Result:
    """Makes a call that may compile a request, unless it is inside one. It ends with its work."""
    if client.recorder is None or REQUEST.get() is not None:
        return call()
    request = RequestState(
        next_id(), AMBIENT.get(), time.monotonic_ns(), contextvars.copy_context()
    )
    request.is_held = True
    request.meet(client, name)
    token = REQUEST.set(request)
    try:
        result = call()
    except BaseException as error:
        request.end(error)
        raise
    finally:
        REQUEST.reset(token)
    own: list[Any] = client.in_flight.last_of(threading.get_ident(), 0)
    if last := next((execution for execution in own if execution.request is request), None):
        last.watch().when_open(lambda: request.end(last.error))
    else:
        request.end(None)
    return result
