"""Code that XLA has compiled, and the one way to launch it: for a program or a jitted function."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ifrt_py import Array
from ifrt_py.backend import Launch, Shortcut
from ifrt_py.extend.jax import thread_options
from ifrt_xla import jaxlib_api, run_id, shortcut
from ifrt_xla.timing import timer as timers
from ifrt_xla.tracing import hlo_text, tracer

# XLA's runtimes for these only pass options on to kernels. Handing them over costs about 2 µs.
BUILT_IN_PLATFORMS = ("cpu", "cuda", "rocm")


class XlaCode:
    """One of jaxlib's `LoadedExecutable`s, which runs under a run id of ours.

    Args:
        loaded: jaxlib's executable.
        timer: What measures its executions, if anything does.
        needs_probes: Whether that timer can measure only code with probes.
        has_probes: Whether `loaded` has them.
        has_effects: Whether it has callbacks or users' kernels, which may read the options.
        spans_processes: Whether other processes launch it too.
        module_prefix: How its name begins in a profile.
        full_paths: For `hlo_text.Module`.
    """

    def __init__(
        self,
        loaded: Any,
        timer: timers.Timer | None,
        *,
        needs_probes: bool,
        has_probes: bool,
        has_effects: bool,
        spans_processes: bool,
        module_prefix: str = tracer.MODULE_PREFIX,
        full_paths: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self.loaded, self.local_devices = loaded, loaded.local_devices()
        self.has_effects, self.spans_processes = has_effects, spans_processes
        self.module_prefix, self._full_paths = module_prefix, full_paths
        self.module = self._module_of(loaded)
        self._timer, self._needs_probes = timer, needs_probes
        # A list, so that shortcuts that exist already see it filled.
        self._probed = [loaded if has_probes else None]

    def use_when_observed(self, probed: Any) -> None:
        """Has observed launches run `probed`, a copy of the code with probes."""
        self._probed[0], self.module = probed, self._module_of(probed)

    def prepare_timer(self) -> None:
        if self._timer is not None:
            self._timer.prepare(self.local_devices)

    def run_id_of(self, launch: Launch) -> int:
        return run_id.of_shared_launch() if self.spans_processes else run_id.of_launch(launch.id)

    def start(self, launch: Launch, inputs: Sequence[Any], number: int) -> Any:
        """Launches under the run id `number`, sets the completion, and gives jaxlib's results."""
        if launch.option("log_launches"):
            logging.getLogger("ifrt_xla").warning("run id %d: %r", number, launch)
        probed = self._probed[0]
        loaded = probed if launch.observed and probed is not None else self.loaded
        stream = launch.options.execution_stream_id
        with tracer.announced(self, launch, number):
            results = timers.timed_launch(
                self._timer if loaded is probed or not self._needs_probes else None,
                launch,
                self.local_devices,
                number,
                lambda: jaxlib_api.execute(loaded, inputs, number, stream, launch.custom_options),
                has_kernels=self.has_effects,
            )
        launch.completion = results.consume_token()
        return results

    def shortcut(
        self,
        handlers: Sequence[Any],
        general_run: Callable[[Any, Launch], list[Array]],
        bound: Sequence[Array] = (),
        inputs: Sequence[Any] = (),
    ) -> Shortcut | None:
        """`start` in C++, which calls `general_run` for whatever is not the commonest case."""
        if self.has_effects or self.spans_processes:
            return None
        # This code has no kernel of a user's, so only a plugin's own runtime could read options.
        is_plugin = jaxlib_api.raw_platform(self.loaded.client) not in BUILT_IN_PLATFORMS
        variable = thread_options() if is_plugin else None
        return shortcut.with_fields(
            swap_options=variable and variable.swap_local,
            set_options=variable and variable.set_local,
            bound=tuple(bound),
            inputs=tuple(inputs),
            handlers=handlers,
            ordinals=timers.ordinals(self.local_devices),
            code=self.loaded,
            probed_code=self._probed,
            general_run=general_run,
            times_in_python=not self._needs_probes,
        )

    def memory_stats(self) -> Mapping[str, int]:
        return jaxlib_api.memory_stats(self.loaded)

    def _module_of(self, loaded: Any) -> hlo_text.Module:
        return hlo_text.Module(functools.partial(text_of, loaded), self._full_paths)


def text_of(loaded: Any) -> str:
    """The optimized HLO, or "" on a plugin that does not give it."""
    with contextlib.suppress(RuntimeError):
        return jaxlib_api.optimized_hlo(loaded)
    return ""
