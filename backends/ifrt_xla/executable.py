"""A program that XLA has compiled."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ifrt_py import Array, ArraySpec
from ifrt_py.backend import BaseExecutable, Launch, Pack, Shortcut
from ifrt_xla import callbacks, jaxlib_api, native, order, run_id, shardings, shortcut
from ifrt_xla.code import XlaCode
from ifrt_xla.compiler import Compiled, Compiler
from ifrt_xla.placement import Placement, note_checksum


class XlaExecutable(BaseExecutable):
    """Checks and places a program's arguments as JAX would, and launches its `XlaCode`."""

    def __init__(self, compiler: Compiler, compiled: Compiled) -> None:
        program, backend = compiler.program, compiler.backend
        if unstated := jaxlib_api.aliased_inputs(compiled.loaded) - set(program.donated_inputs):
            donated = tuple(sorted({*program.donated_inputs, *unstated}))
            program = program.with_signature(donated_inputs=donated)
        super().__init__(program)
        self.devices, self._compiler, self._compiled = tuple(compiler.devices), compiler, compiled
        self.code = XlaCode(
            compiled.loaded,
            backend.timer,
            needs_probes=backend.has_probes,
            has_probes=compiled.probed,
            has_effects=compiler.has_effects,
            spans_processes=compiler.spans_processes,
            full_paths=compiler.full_paths,
        )
        self._lacks_probes = backend.has_probes and compiler.defers_probes
        self._adding_probes = threading.Lock()
        # Other processes would take the zeros for real values, so across them an error stays one.
        is_local = len(self.devices) > 1 and not compiler.spans_processes
        self._defers_errors = compiled.takes_run_id and is_local

        self.inputs, self._outputs = _placements(compiler, compiled)
        self._run_id_input = self.inputs.pop() if compiled.takes_run_id else None
        self._handlers = [jaxlib_api.result_handler(o.aval, o.sharding) for o in self._outputs]
        self._keys = {i: spec.key_impl for i, spec in enumerate(program.outputs) if spec.key_impl}

    def launch(self, args: Sequence[Any], launch: Launch) -> list[Any]:
        if not self.code.spans_processes or (check := order.CHECKS[-1]) is None:
            return self._start(args, launch)
        with check.around(self.program, self.devices, args, launch):
            return self._start(args, launch)

    def bind(self, arrays: Sequence[Any], pack: Pack) -> None:
        if self.code.spans_processes and order.CHECKS[-1] is not None:
            for array in arrays:
                note_checksum(array)

    def _start(self, args: Sequence[Any], launch: Launch) -> list[Any]:
        number = self.code.run_id_of(launch)
        if self.code.has_effects:
            args = self._publish_options(args, launch, number)
        outputs: list[Any] = self.code.start(launch, args, number).consume_with_handlers(
            self._handlers
        )
        if self._defers_errors:  # here, so that nobody gets outputs that were made from zeros
            assert launch.completion is not None
            launch.completion.block_until_ready()
            callbacks.raise_deferred(number)

        for index, impl in self._keys.items():
            outputs[index] = jax.random.wrap_key_data(outputs[index], impl=impl)
        return outputs

    def run_untracked(self, args: Sequence[Any]) -> None:
        """Runs a program without effects to its end, unseen by the runtime."""
        self._start_untracked(args).consume_token().block_until_ready()

    def untracked_outputs(self, args: Sequence[Any]) -> list[Any]:
        """Starts it in the same way, and does not wait."""
        return self._start_untracked(args).consume_with_handlers(self._handlers)  # type: ignore[no-any-return]

    def _start_untracked(self, args: Sequence[Any]) -> Any:
        return jaxlib_api.execute(self.code.loaded, args, run_id.of_untracked_launch(), 0, None)

    def obstacle_to_trial(self) -> str | None:
        """Why it must not be run on made-up inputs, if it must not."""
        if self.code.has_effects:
            return "timing it would run its callbacks or kernels"
        if self.code.spans_processes:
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
            lacked_probes, self._lacks_probes = self._lacks_probes, False
            if lacked_probes and (compiled := self._compiler.compile(probed=True)).probed:
                self.code.use_when_observed(compiled.loaded)
        self.code.prepare_timer()

    def accepts(self, index: int, value: object) -> bool:
        return self.inputs[index].holds(value)

    def shortcut(self, bound: Sequence[Array]) -> Shortcut | None:
        if native.extension() is None or self._keys:
            return None
        inputs = shortcut.inputs_of(self.program, self.inputs, skipped=len(bound))
        return self.code.shortcut(self._handlers, self.launch, bound, inputs)

    def input_placement(self, index: int) -> Any:
        return self.inputs[index].sharding

    def output_placement(self, index: int) -> Any:
        return self._outputs[index].sharding

    def cost_analysis(self) -> Mapping[str, float]:
        # XLA counts each call that it knows nothing about as -1.
        costs, unknown = self.code.loaded.cost_analysis(), self._compiled.probe_count
        totals = {
            name: max(costs.get(name, 0) + unknown, 0.0) for name in ("flops", "bytes accessed")
        }
        return {**totals, "transcendentals": max(costs.get("transcendentals", 0.0), 0.0)}

    def memory_stats(self) -> Mapping[str, int]:
        return self.code.memory_stats()

    def serialize(self) -> bytes:
        return self._compiler.serialize(self._compiled)

    def _publish_options(self, args: Sequence[Any], launch: Launch, number: int) -> Sequence[Any]:
        """Lets callbacks find the options, and keeps their code alive meanwhile."""
        launch.keep_until_done(self)
        if self._run_id_input is None:
            return args
        callbacks.publish(number, launch, defer_errors=self._defers_errors)
        return [*args, self._run_id_input.put(np.asarray(number, np.int32))]


def _placements(compiler: Compiler, compiled: Compiled) -> tuple[list[Placement], list[Placement]]:
    """Where the code takes its inputs, with the run id last if it has one, and gives outputs."""
    backend, program, devices = compiler.backend, compiler.program, compiler.devices
    inputs = [*program.inputs, *[ArraySpec((), np.dtype("int32"))] * compiled.takes_run_id]
    if len(devices) == 1:
        only = backend.as_sharding(devices[0])
        takes, gives = [only] * len(inputs), [only] * len(program.outputs)
    else:
        takes, gives = shardings.of_executable(compiled.loaded, program, devices, len(inputs))

    def placed(specs: Sequence[ArraySpec], where: list[Any], marks: str) -> list[Placement]:
        for index, kind in shardings.memory_kinds(program, marks).items():
            where[index] = where[index].with_memory_kind(kind)
        return [backend.placement(s.shape, s.dtype, w) for s, w in zip(specs, where, strict=True)]

    return placed(inputs, takes, "arg_attrs"), placed(program.outputs, gives, "res_attrs")
