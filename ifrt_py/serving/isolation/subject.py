"""A model as the checks see it: a program for any sizes, and which axes of its inputs vary."""

import functools
import hashlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from ifrt_py.core import custom_calls, dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.program import Program
from ifrt_py.runtime.executable import remembered
from ifrt_py.serving.isolation import terms, values
from ifrt_py.serving.isolation.run import Interpreter, Run, UndecidedError
from ifrt_py.serving.isolation.values import Constant, Value
from ifrt_py.serving.padded import Padded

# By format. Each is imported when it is first needed, as that for StableHLO imports jax.
_INTERPRETERS = {
    "onnx": "ifrt_py.serving.isolation.onnx.interpreter:OnnxInterpreter",
    "stablehlo": "ifrt_py.serving.isolation.stablehlo.interpreter:StableHloInterpreter",
}

RULES_VERSION = 1
"""Part of the name of each verdict in a cache. Raise it when a rule is found to be too lenient."""

OPEN_SIZES = (32, 224, 1024, 16000, 8)
"""What is tried, in turn, for the dimensions that a program leaves open and no check is about."""

PADDING = -1
_PROGRAMS_KEPT_READ = 4
_LONG = 128

Sizes: TypeAlias = Mapping[str, int]
Execute: TypeAlias = Callable[[Sizes, list[Any]], Sequence[Any]]


class Mask(NamedTuple):
    """Real elements that are `first` at the start of `axis`, and `rest` after it."""

    axis: int
    first: int
    rest: int


class Case(NamedTuple):
    """Inputs to run on.

    Attributes:
        sizes: Those of the program. Under "", that of each open dimension which is not named.
        places: For the dimensions under test, what is at each place: the number of a request's
            element, or `PADDING`.
        given: The inputs, by their index, that are not symbols: a `Constant`, a `Mask`, or the
            number that all its real elements have.
    """

    sizes: Sizes
    places: Mapping[str, Sequence[int]]
    given: Mapping[int, Any] = {}


class Outcome(NamedTuple):
    outputs: list[Value]
    run: Run


@attrs.frozen(eq=False)
class Subject:
    """A model to check.

    Attributes:
        sample: Its program at any one set of sizes.
        program: Gives it at any sizes, or raises `CompileError`.
        execute: Runs it at those sizes on all its inputs, and waits. Only probes do.
        inputs: The declaration of each of the program's inputs, or None if it does not vary.
        options: Those of its compiles, whose cache keeps the verdicts.
    """

    sample: Program
    program: Callable[[Sizes], Program]
    execute: Execute
    inputs: Sequence[Padded | None]
    options: CompileOptions | None = None
    _read: dict[int, tuple[Program, Interpreter]] = attrs.field(factory=dict, kw_only=True)

    @property
    def specs(self) -> Sequence[ArraySpec]:
        return self.sample.inputs

    @property
    def has_one_program(self) -> bool:
        """Whether its sizes are open, so that what it does at one size it does at all."""
        return not dimensions.are_fixed(self.specs)

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        """Those of the inputs."""
        specs = zip(self.specs, self.inputs, strict=True)
        return [_shape(spec, declared, sizes) for spec, declared in specs]

    def outcomes(
        self, cases: Sequence[Case], *, masks: bool = False, exact: bool = False, log: bool = False
    ) -> list[Outcome]:
        """Of runs with the same settings, which can therefore be compared. See `Run`.

        Raises `UndecidedError` if the program cannot be followed.
        """
        long = [{n for shape in self.shapes(c.sizes) for n in shape if n >= _LONG} for c in cases]
        wide = set.intersection(*long) - {len(own) for c in cases for own in c.places.values()}
        found = []
        for case in cases:
            found.append(self._evaluate(case, run := Run(masks, exact, wide, [] if log else None)))
            if run.needs_exact:
                return self.outcomes(cases, masks=masks, exact=True, log=log)
        return found

    def _evaluate(self, case: Case, run: Run) -> Outcome:
        program = self.program(case.sizes)
        with run.active():
            inputs = [
                self._input(index, shape, spec.dtype, case)
                for index, (spec, shape) in enumerate(
                    zip(program.inputs, self.shapes(case.sizes), strict=True)
                )
            ]
            return Outcome(self._interpreter(program)(inputs), run)

    def remembered(self, question: str, cases: Sequence[Case], answer: Callable[[], Any]) -> Any:
        """`answer`'s result, which the compile cache keeps unless it is None."""

        def name() -> str:
            facts = [(self.program(case.sizes).fingerprint, case) for case in cases]
            return verdict_name(question, facts, self.inputs)

        if any(isinstance(own, Constant) for case in cases for own in case.given.values()):
            return answer()  # it rests on weights
        return remembered(self.options, name, answer)

    def _interpreter(self, program: Program) -> Interpreter:
        # By identity, as an ONNX program's hash takes in all its weights.
        if (found := self._read.get(id(program))) is None:
            if len(self._read) >= _PROGRAMS_KEPT_READ:
                self._read.clear()
            found = self._read[id(program)] = program, _interpreter(program)
        return found[1]

    def _input(self, index: int, shape: tuple[int, ...], dtype: Any, case: Case) -> Value:
        declared, given = self.inputs[index], case.given.get(index)
        if isinstance(given, Constant):
            return given
        if declared is None and given is None:
            return values.unknown(index, shape, dtype)
        if declared is None:
            return values.filled(shape, given, dtype)
        places = [
            np.reshape(case.places[name], [-1 if a == axis else 1 for a in range(len(shape))])
            for axis, name in enumerate(declared.shape)
            if isinstance(name, str) and name in case.places
        ]
        is_real = functools.reduce(
            np.logical_and, [p != PADDING for p in places], np.ones([1] * len(shape), bool)
        )
        if isinstance(given, Mask):
            is_first = terms.positions(shape[given.axis], given.axis, len(shape)) == 0
            given = np.where(is_first, given.first, given.rest)
        if given is not None:
            return Constant(shape, np.where(is_real, given, declared.fill).astype(dtype))
        if not places:
            return values.unknown(index, shape, dtype)
        fill = values.spell(values.constant(np.array(declared.fill, dtype))).terms
        own = np.where(is_real, terms.symbol(index, *(p.astype(np.uint64) for p in places)), fill)
        return values.of_terms(shape, dtype, own, range(len(shape)))


def verdict_name(*facts: object) -> str:
    """Its name in a cache. `facts` are all that it rests on."""
    return hashlib.sha256(repr((RULES_VERSION, *facts)).encode()).hexdigest()


def has_side_effects(program: Program) -> bool:
    """Whether running it twice is more than a waste of time."""
    if not custom_calls.others(program.custom_calls):
        return False
    from ifrt_py.frontends.stablehlo import modules

    return b"has_side_effect = true" in modules.without_weights(program.module())


def small_sizes(sizes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Those at which to hold the dimensions that are not under test. At 1, JAX leaves out ops."""
    return {name: next((size for size in own if size > 1), 1) for name, own in sizes.items()}


def _interpreter(program: Program) -> Interpreter:
    if program.format not in _INTERPRETERS:
        raise UndecidedError(f"programs in the format {program.format!r} cannot be looked into")
    interpreter: Interpreter = pkgutil.resolve_name(_INTERPRETERS[program.format])(program)
    return interpreter


def _shape(spec: ArraySpec, declared: Padded | None, sizes: Sizes) -> tuple[int, ...]:
    if spec.shape == dimensions.ANY_RANK:
        raise UndecidedError(f"the input {spec.path} has no declared shape")
    names = declared.shape if declared else spec.shape
    return tuple(
        name if type(name) is int else sizes[name if name in sizes else ""]  # type: ignore[index]
        for name in names
    )
