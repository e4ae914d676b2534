"""Records the calls of another library's code, whose arguments and errors stay its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from ifrt_py.backend import Launch
from ifrt_py.core.ambient import AMBIENT
from ifrt_py.core.device import Device
from ifrt_py.core.execute_options import DEFAULT_OPTIONS
from ifrt_py.core.record import Shapes
from ifrt_py.runtime.execution import fast_path
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.launcher import Launcher
from ifrt_py.runtime.execution.state import Execution

_Result = TypeVar("_Result")


class ForeignLauncher(Launcher):
    """Makes each call of one piece of such code an execution, under the ambient options.

    Args:
        client: The `Client.runtime` whose executions they become.
        name: What records call the code.
        devices: Where it runs.
        has_run: Whether its first run, which records mark, was before this.
        input_shapes: The shapes of its arguments, if they are the same on every call.
    """

    _runs_beside_estimates = True  # such code is often compiled with nothing that could time it

    def __init__(
        self,
        client: ClientState,
        name: str,
        devices: Sequence[Device],
        *,
        has_run: bool = False,
        input_shapes: Shapes = (),
    ) -> None:
        info = ExecutableInfo.of(name, devices, client, client.settings.values)
        info.first_id = 0 if has_run else None
        super().__init__(client, info, devices, input_shapes)

    def call(self, run: Callable[[Launch], _Result], inputs: Iterable[object] = ()) -> _Result:
        """Gives what `run` returns, or raises what it raises.

        The execution ends when `run` returns, unless `run` calls `finish_later` or sets a
        `completion`. With a completion it returns a list of the output arrays.
        Given its `inputs`, an estimate leaves out the wait for them.
        """
        arguments = (run, inputs), DEFAULT_OPTIONS, AMBIENT.get(), None
        return self.client.call(self.info.name, self.launch, *arguments)[0]  # type: ignore[no-any-return]

    def fast_call(self, run: Callable[[Any, Launch], Any]) -> Callable[[tuple[Any, ...]], Any]:
        """The same in C++, for a `run(inputs, launch)` as in a `Shortcut`.

        The result takes the inputs. It gives the outputs, or None if it has done nothing.
        """
        return fast_path.of_foreign(self, run)

    def _run(self, admitted: Any, execution: Execution) -> Any:
        result = admitted[0](execution)
        if execution.completion is None and not execution.finishes_itself:
            execution.finish()
        return result

    def _inputs(self, admitted: Any) -> Iterable[object]:
        return admitted[1]  # type: ignore[no-any-return]

    def fail(self, execution: Execution, cause: Exception) -> NoReturn:
        execution.finish(cause)
        try:
            raise cause
        finally:
            del cause  # or a cycle through this frame would keep the call's arrays alive
