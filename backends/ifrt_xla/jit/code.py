"""One executable that JAX's dispatch calls, whose calls become executions of ours."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifrt_py import extend
from ifrt_py.backend import Launch
from ifrt_py.extend.helpers import custom_calls
from ifrt_xla import callbacks, probes
from ifrt_xla.code import XlaCode, text_of
from ifrt_xla.jit import jax_internals
from ifrt_xla.timing import platforms
from ifrt_xla.timing.timer import ProbeTimer


class JittedCode:
    """What `XlaExecutable` is for a `Program`. JAX's executor places its arguments.

    Attributes:
        add_probes: Compiles a copy with probes, for when the client gains an observer.
    """

    add_probes: Callable[[], Any] | None = None

    def __init__(self, client: extend.ClientState, executor: Any, *, has_run: bool) -> None:
        self._executor = copy.copy(executor)  # tables keep this for as long as the original lives
        loaded = executor.xla_executable
        backend: Any = client.backend
        text = text_of(loaded)
        targets = set(re.findall(r'custom_call_target="([^"]*)"', text))
        others = [t for t in targets if not t.startswith((probes.PREFIX, "__"))]  # "__" is XLA's
        # The client's own timer is for its own devices, and JAX may be using others.
        is_own = loaded.client is backend.client
        timer = backend.timer if is_own else platforms.timer_of(loaded.client)
        self.code = XlaCode(
            loaded,
            timer,
            needs_probes=isinstance(timer, ProbeTimer),
            has_probes=f"{probes.PREFIX}start" in targets,
            has_effects=bool(custom_calls.others(others)),
            spans_processes=jax_internals.spans_processes(executor),
            module_prefix=re.match(r"(?:HloModule )?([^,\s]*)", text)[1],  # type: ignore[index]
        )
        name, devices = function_name(executor.name), self.code.local_devices
        self._launcher = extend.ForeignLauncher(client, name, devices, has_run=has_run)
        if not isinstance(timer, ProbeTimer):
            client.tell_of_observers(self)

    def __call__(self, *args: Any) -> Any:
        """As JAX's executor."""
        if not self._launcher.input_shapes:  # an executor does not know them, and they never change
            self._launcher.input_shapes = extend.recorded_shapes(map(np.shape, args))

        def run(launch: Launch) -> Any:
            start = functools.partial(self._start, launch)
            return jax_internals.execute_through(self._executor, start, args)

        return self._launcher.call(run, args)

    def fast_launch(self, handlers: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
        """Takes placed inputs and gives the outputs, or None if it has done nothing."""

        def run(inputs: Sequence[Any], launch: Launch) -> Any:
            return self._start(launch, inputs)[0].consume_with_handlers(handlers)

        shortcut = self.code.shortcut(handlers, run)
        return self._launcher.fast_call(run if shortcut is None else shortcut.run)

    def expect_observers(self) -> None:
        add, self.add_probes = self.add_probes, None
        if add is not None and (executable := add()) is not None:
            self.code.use_when_observed(executable.xla_executable)
        self.code.prepare_timer()

    def _start(self, launch: Launch, inputs: Sequence[Any]) -> tuple[Any, Any]:
        number = self.code.run_id_of(launch)
        if self.code.has_effects:
            callbacks.publish(number, launch, defer_errors=False)
        return self.code.start(launch, inputs, number), launch.completion


def function_name(name: str) -> str:
    """`f`, for JAX's `jit(f)`."""
    return re.sub(r"^p?jit\((.*)\)$", r"\1", name).strip("<>")
