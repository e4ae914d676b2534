"""One executable that JAX's dispatch calls, launched with a run id as an execution of ours."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ifrt_py.backend import Launch
from ifrt_py.core import custom_calls
from ifrt_py.runtime import adoption
from ifrt_xla import callbacks, jaxlib_api, probes, run_id, shortcut
from ifrt_xla.jit import jax_internals
from ifrt_xla.timing import platforms, timer
from ifrt_xla.tracing import hlo_text, tracer


class Code:
    """What `XlaExecutable` is for a `Program`. JAX's executor places its arguments.

    Attributes:
        add_probes: Compiles a copy with probes, for when the client gains an observer.
    """

    add_probes: Callable[[], Any] | None = None

    def __init__(self, client: adoption.ClientState, executor: Any, *, has_run: bool) -> None:
        self._executor = copy.copy(executor)  # tables keep this for as long as the original lives
        self.loaded = loaded = executor.xla_executable
        self.name = function_name(executor.name)
        self.local_devices = devices = loaded.local_devices()
        self._launcher = adoption.Adopted(client, self.name, devices, has_run=has_run)
        self._ordinals = timer.ordinals(devices)
        self._spans_processes = jax_internals.spans_processes(executor)

        text = _text(loaded)
        self.module_prefix = re.match(r"(?:HloModule )?([^,\s]*)", text)[1]  # type: ignore[index]
        targets = set(re.findall(r'custom_call_target="([^"]*)"', text))
        # A list, so that fast paths that exist already see it filled.
        self._probed = [loaded if f"{probes.PREFIX}start" in targets else None]
        others = [t for t in targets if not t.startswith((probes.PREFIX, "__"))]  # "__" is XLA's
        self._has_effects = bool(custom_calls.others(others))
        self.module = hlo_text.Module(functools.partial(_text, loaded))
        # The client's own timer is for its own devices, and JAX may be using others.
        backend: Any = client.backend
        self._timer = (
            backend.timer if loaded.client is backend.client else platforms.timer_of(loaded.client)
        )
        self._needs_probes = isinstance(self._timer, timer.ProbeTimer)
        if not self._needs_probes:
            client.tell_of_observers(self)

    def __call__(self, *args: Any) -> Any:
        """As JAX's executor."""

        def run(launch: Launch) -> Any:
            start = functools.partial(self._start, launch)
            return jax_internals.execute_through(self._executor, start, args)

        return self._launcher.launch(run)

    def fast_launch(self, handlers: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
        """Takes placed inputs and gives the outputs, or None if it has done nothing."""

        def run(inputs: Sequence[Any], launch: Launch) -> Any:
            jaxlib_api.collect_garbage()
            return self._start(launch, inputs)[0].consume_with_handlers(handlers)

        if self._has_effects or self._spans_processes:
            return adoption.fast_launch(self._launcher, run)
        _, native_run = shortcut.made_of(
            bound=(),
            inputs=(),
            handlers=handlers,
            ordinals=self._ordinals,
            code=self.loaded,
            probed_code=self._probed,
            general_run=run,
            times_in_python=not self._needs_probes,
        )
        return adoption.fast_launch(self._launcher, native_run)

    def expect_observers(self) -> None:
        add, self.add_probes = self.add_probes, None
        if add is not None and (executable := add()) is not None:
            self._probed[0] = executable.xla_executable
            self.module = hlo_text.Module(functools.partial(_text, self._probed[0]))
        if self._timer is not None:
            self._timer.prepare(self.local_devices)

    def memory_stats(self) -> Mapping[str, int]:
        return jaxlib_api.memory_stats(self.loaded)

    def _start(self, launch: Launch, inputs: Sequence[Any]) -> tuple[Any, Any]:
        number = run_id.of_shared_launch() if self._spans_processes else run_id.of_launch(launch.id)
        if self._has_effects:
            callbacks.publish(number, launch, defer_errors=False)
        probed = self._probed[0] if launch.observed else None
        with tracer.announced(self, launch, number):
            results = timer.timed_launch(
                self._timer if probed or not self._needs_probes else None,
                launch,
                self.local_devices,
                number,
                lambda: (probed or self.loaded).execute_sharded(inputs, True, number),
                has_kernels=self._has_effects,
            )
        launch.completion = token = results.consume_token()
        return results, token


def function_name(name: str) -> str:
    """`f`, for JAX's `jit(f)`."""
    return re.sub(r"^p?jit\((.*)\)$", r"\1", name).strip("<>")


def _text(loaded: Any) -> str:
    with contextlib.suppress(RuntimeError):  # not every plugin gives it
        return jaxlib_api.optimized_hlo(loaded)
    return ""
