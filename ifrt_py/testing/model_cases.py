"""Runs the whole models on a backend."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py import Client, Error, Program, get_client
from ifrt_py.core.array import HostArray
from ifrt_py.testing import closeness, comparison
from ifrt_py.testing.models import Model, Run, all_models
from ifrt_py.testing.models.onnx_graph import Graph
from ifrt_py.testing.opinfos import Maker
from ifrt_py.testing.report import CaseId, Outcome, judge
from ifrt_py.testing.subject import Subject

# By format. Few runtimes of ONNX compute in bfloat16.
_DTYPES = {"stablehlo": ("float32", "bfloat16"), "onnx": ("float32", "float16")}
_PATIENCE_SECONDS = 120


@attrs.frozen
class ModelCase:
    """One model in one dtype and one format."""

    model: Model
    dtype: str
    format: str

    @property
    def tests(self) -> list[CaseId]:
        return [CaseId(f"models.{self.model.name}", self.dtype, "random_weights")]

    def run(self, subject: Subject) -> list[Outcome]:
        (test,), failure = self.tests, None
        try:
            with subject.client() as client:
                self._check(client, self.model.make(Maker(self.dtype, self.model.name)))
        except Exception as error:
            failure = error
        return [judge(test, failure, subject.gap(test))]

    def _stablehlo_program(self, run: Run) -> Program:
        def step(weights: Any, state: Any, inputs: Any) -> Any:
            return self.model.step(jnp, weights, state, inputs)

        step.__name__ = self.model.name
        with jax.enable_x64(False), jax.default_matmul_precision("highest"):
            return Program.from_jax(step, run.weights, run.state, run.calls[0], donate_argnums=1)

    def _onnx_program(self, run: Run) -> Program:
        graph, arguments = Graph(self.dtype), (run.state, run.calls[0])
        outputs = self.model.onnx_step(graph, run.weights, *jax.tree.map(graph.input, arguments))
        examples = self.model.step(np, *jax.tree.map(closeness.widest, (run.weights, *arguments)))
        program = graph.program(self.model.name, *map(jax.tree.leaves, (outputs, examples)))
        return program.with_signature(donated_inputs=tuple(range(len(jax.tree.leaves(run.state)))))

    def _check(self, client: Client, run: Run) -> None:
        """Calls the model in turn, as a server does: the state never leaves the device."""
        if self.format == "onnx":
            program, bound = self._onnx_program(run), ()
            executable = client.compile(program)
        else:
            program, bound = self._stablehlo_program(run), run.weights
            executable = client.compile(program).bind(bound)
        state = [client.put(leaf) for leaf in jax.tree.leaves(run.state)]
        wide_weights, wide_state = jax.tree.map(closeness.widest, (run.weights, run.state))
        for number, inputs in enumerate(run.calls):
            outputs = executable.execute([*state, *jax.tree.leaves(inputs)]).wait(_PATIENCE_SECONDS)
            state = list(outputs[len(outputs) - len(state) :])
            before, wide_inputs = wide_state, jax.tree.map(closeness.widest, inputs)
            _, wide_state = expected = self.model.step(np, wide_weights, before, wide_inputs)
            if problem := _mismatch(outputs, jax.tree.leaves(expected)):
                leaves = zip(jax.tree.leaves((bound, before, inputs)), program.inputs, strict=True)
                where = _first_wrong_op(client, program, [x.astype(s.dtype) for x, s in leaves])
                raise AssertionError(f"in call {number}, {problem}\n{where}")


def all_model_cases(quick: bool, format: str) -> list[ModelCase]:
    """Each model in each dtype, or for a quick run in float32."""
    dtypes = _DTYPES[format][: 1 if quick else None]
    return [ModelCase(model, dtype, format) for model in all_models for dtype in dtypes]


def _mismatch(outputs: Sequence[Any], expected: Sequence[HostArray]) -> str | None:
    for index, (output, right) in enumerate(zip(outputs, expected, strict=True)):
        actual = np.array(output)  # A view would keep XLA from taking the donated buffer.
        allowed = comparison.SLACK * closeness.tolerance(actual.dtype)
        if problem := closeness.mismatch(actual, right.astype(actual.dtype), allowed):
            return f"output {index} {problem}"
    return None


def _first_wrong_op(client: Client, program: Program, inputs: Sequence[HostArray]) -> str:
    name = program.payload.default_backend or "reference"
    label = f"plain {name!r}" if program.format == "onnx" else repr(name)
    try:
        with get_client(name) as reference:
            plainly = functools.partial(comparison.compile_plainly, reference)
            found = comparison.first_difference(
                program, inputs, client.compile, plainly, every_op=True
            )
    except Error as error:  # The wrong value is the finding, and no gap for errors may excuse it.
        return f"Its ops could not be compared: {error}"
    if found is None:
        return (
            f"On its own this call agrees with {label} op by op, "
            "so look at bound weights, donation, and what an earlier call leaves behind."
        )
    return f"It first differs from {label} at {found}"
