"""A program that XLA has compiled."""

import functools
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ifrt_py import Array, ArraySpec
from ifrt_py.backend import Executable, Launch, Shortcut
from ifrt_xla import callbacks, jaxlib_api, native, order, run_id, shardings, shortcut
from ifrt_xla.compiler import Code, Compiler
from ifrt_xla.placement import Placement, note_checksum
from ifrt_xla.timing import timer
from ifrt_xla.tracing import hlo_text, tracer


class XlaExecutable(Executable):
    """Calls jaxlib's own `LoadedExecutable`, with a run id that is ours."""

    asynchronous = True
    module_prefix = tracer.MODULE_PREFIX

    def __init__(self, compiler: Compiler, code: Code) -> None:
        program = compiler.program
        if unstated := jaxlib_api.aliased_inputs(code.loaded) - set(program.donated_inputs):
            donated = tuple(sorted({*program.donated_inputs, *unstated}))
            program = program.with_signature(donated_inputs=donated)
        super().__init__(program)
        self.devices, self.local_devices = tuple(compiler.devices), code.loaded.local_devices()
        self.code = self._observed_code = code
        # A list, so that shortcuts that exist already see it filled.
        self._probed_code = [code.loaded if code.probed else None]
        self._add_probes = (
            compiler if compiler.backend.has_probes and compiler.defers_probes else None
        )
        self._adding_probes = threading.Lock()
        self._has_effects, self._spans_processes = compiler.has_effects, compiler.spans_processes
        several = len(self.devices) > 1
        # Other processes would take the zeros for real values, so across them an error stays one.
        self._defers_errors = code.takes_run_id and several and not self._spans_processes
        self._ordinals = timer.ordinals(self.local_devices)
        self._timer, self._needs_probes = compiler.backend.timer, compiler.backend.has_probes
        self._compiler = compiler
        self.module = self._module_of(code)

        self.inputs, self._outputs = _placements(compiler, code)
        self._run_id_input = self.inputs.pop() if code.takes_run_id else None
        self._handlers = [jaxlib_api.result_handler(o.aval, o.sharding) for o in self._outputs]
        self._keys = {i: spec.key_impl for i, spec in enumerate(program.outputs) if spec.key_impl}

    def run(self, args: Sequence[Any], launch: Launch) -> list[Any]:
        if not self._spans_processes or (check := order.CHECKS[-1]) is None:
            return self._launch(args, launch)
        with check.around(self.program, self.devices, args, launch):
            return self._launch(args, launch)

    def note_bound(self, arrays: Sequence[Any]) -> None:
        if self._spans_processes and order.CHECKS[-1] is not None:
            for array in arrays:
                note_checksum(array)

    def _launch(self, args: Sequence[Any], launch: Launch) -> list[Any]:
        number = run_id.of_shared_launch() if self._spans_processes else run_id.of_launch(launch.id)
        if launch.option("log_launches"):
            logging.getLogger("ifrt_xla").warning("run id %d: %r", number, launch)
        code = self._observed_code if launch.observed else self.code
        if self._has_effects:
            args = self._publish_options(args, launch, number)

        stream = launch.options.execution_stream_id
        with tracer.announced(self, launch, number):
            outputs, token = timer.timed_launch(
                self._timer if code.probed or not self._needs_probes else None,
                launch,
                self.local_devices,
                number,
                lambda: jaxlib_api.execute(code.loaded, args, self._handlers, number, stream),
                has_kernels=self._has_effects,
            )
        launch.completion = token
        if self._defers_errors:  # here, so that nobody gets outputs that were made from zeros
            token.block_until_ready()
            callbacks.raise_deferred(number)

        for index, impl in self._keys.items():
            outputs[index] = jax.random.wrap_key_data(outputs[index], impl=impl)
        return outputs

    def run_untracked(self, args: Sequence[Any]) -> None:
        """Runs a program without effects to its end, unseen by the runtime."""
        number = run_id.of_untracked_launch()
        _, token = jaxlib_api.execute(self.code.loaded, args, self._handlers, number, 0)
        token.block_until_ready()

    def obstacle_to_trial(self) -> str | None:
        """Why it must not be run on made-up inputs, if it must not."""
        if self._has_effects:
            return "timing it would run its callbacks or kernels"
        if self._spans_processes:
            return "its processes might not choose alike"
        loops = re.findall(r" while\(%.*", jaxlib_api.optimized_hlo(self.code.loaded))
        if not all("known_trip_count" in loop for loop in loops):
            return "it has a loop that might never end on made-up inputs"
        return None

    def zeros(self, index: int) -> Any:
        place = self.inputs[index]
        return place.put(np.zeros(place.aval.shape, place.aval.dtype))

    def warm_up(self) -> bool:
        if self.obstacle_to_trial() is not None:
            return False
        # Inputs of one type share an array, so that weights need little room a second time.
        donated, shared = self.program.donated_inputs, dict[Any, Any]()
        keys = [i if i in donated else (p.aval, p.sharding) for i, p in enumerate(self.inputs)]
        try:
            for index, key in enumerate(keys):
                shared[key] = shared[key] if key in shared else self.zeros(index)
            self.run_untracked([shared[key] for key in keys])
        except (MemoryError, jax.errors.JaxRuntimeError):  # a request will tell, if it matters
            return False
        return True

    def expect_observers(self) -> None:
        with self._adding_probes:  # a second caller must not go on before the code is there
            compiler, self._add_probes = self._add_probes, None
            if compiler is not None and (code := compiler.compile(probed=True)).probed:
                self._observed_code = code
                self._probed_code[0] = code.loaded
                self.module = self._module_of(code)
        if self._timer is not None:
            self._timer.prepare(self.local_devices)

    def accepts(self, index: int, value: object) -> bool:
        return self.inputs[index].holds(value)

    def shortcut(self, bound: Sequence[Array]) -> Shortcut | None:
        if native.extension() is None or self._has_effects or self._keys or self._spans_processes:
            return None
        return shortcut.of(
            self.program,
            bound,
            self.inputs,
            handlers=self._handlers,
            ordinals=self._ordinals,
            code=self.code.loaded,
            probed_code=self._probed_code,
            general_run=self.run,
            times_in_python=not self._needs_probes,
        )

    def input_placement(self, index: int) -> Any:
        return self.inputs[index].sharding

    def output_placement(self, index: int) -> Any:
        return self._outputs[index].sharding

    def cost_analysis(self) -> Mapping[str, float]:
        # XLA counts each call that it knows nothing about as -1.
        costs, unknown = self.code.loaded.cost_analysis(), self.code.probe_count
        totals = {
            name: max(costs.get(name, 0) + unknown, 0.0) for name in ("flops", "bytes accessed")
        }
        return {**totals, "transcendentals": max(costs.get("transcendentals", 0.0), 0.0)}

    def memory_stats(self) -> Mapping[str, int]:
        return jaxlib_api.memory_stats(self.code.loaded)

    def serialize(self) -> bytes:
        return self._compiler.serialize(self.code)

    def _module_of(self, code: Code) -> hlo_text.Module:
        text = functools.partial(jaxlib_api.optimized_hlo, code.loaded)
        return hlo_text.Module(text, self._compiler.full_paths)

    def _publish_options(self, args: Sequence[Any], launch: Launch, number: int) -> Sequence[Any]:
        """Lets callbacks find the options, and keeps their code alive meanwhile."""
        launch.keep_until_done(self)
        if self._run_id_input is None:
            return args
        callbacks.publish(number, launch, defer_errors=self._defers_errors)
        return [*args, self._run_id_input.put(np.asarray(number, np.int32))]


def _placements(compiler: Compiler, code: Code) -> tuple[list[Placement], list[Placement]]:
    """Where the code takes its inputs, with the run id last if it has one, and gives outputs."""
    backend, program, devices = compiler.backend, compiler.program, compiler.devices
    inputs = [*program.inputs, *[ArraySpec((), np.dtype("int32"))] * code.takes_run_id]
    if len(devices) == 1:
        only = backend.as_sharding(devices[0])
        takes, gives = [only] * len(inputs), [only] * len(program.outputs)
    else:
        takes, gives = shardings.of_executable(code.loaded, program, devices, len(inputs))

    def placed(specs: Sequence[ArraySpec], where: list[Any], marks: str) -> list[Placement]:
        for index, kind in shardings.memory_kinds(program, marks).items():
            where[index] = where[index].with_memory_kind(kind)
        return [backend.placement(s.shape, s.dtype, w) for s, w in zip(specs, where, strict=True)]

    return placed(inputs, takes, "arg_attrs"), placed(program.outputs, gives, "res_attrs")
