"""Runs the opinfos' samples on a backend."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np

from ifrt_py import Client, Program
from ifrt_py.testing import closeness
from ifrt_py.testing.opinfos import Large, OpInfo, Sample, all_opinfos, foreach_opinfos
from ifrt_py.testing.opinfos.core import Size
from ifrt_py.testing.report import CaseId, Outcome, judge, smallest_failures
from ifrt_py.testing.subject import Subject

_PATIENCE_SECONDS = 120
_FEW_CASES = 12
_MOST_SHOWN = 64


@attrs.frozen
class Case:
    """One sample of one op in one dtype."""

    info: OpInfo
    dtype: str
    sample: Sample
    slack: float

    @property
    def test(self) -> CaseId:
        return CaseId(self.info.name, self.dtype, self.sample.name)

    @property
    def size(self) -> int:
        """How many elements its operands have."""
        return sum(np.size(x) for x in jax.tree.leaves(self.sample.args))

    def failure(self, outputs: Any) -> AssertionError | None:
        """What is wrong with the backend's `outputs`, with the call that gave them."""
        args = jax.tree.map(closeness.widest if self.info.widen else np.copy, self.sample.args)
        with np.errstate(all="ignore"):
            results = jax.tree.leaves(self.info.reference(*args, **self.sample.kwargs))
            for index, (actual, result) in enumerate(zip(outputs, results, strict=True)):
                expected = np.asarray(result).astype(actual.dtype)
                allowed = self.slack * closeness.tolerance(actual.dtype)
                if problem := closeness.mismatch(actual, expected, allowed):
                    lines = [f"output {index} {problem}", f"call: {self._call()}"]
                    if actual.size <= _MOST_SHOWN:
                        lines += [f"expected: {_shown(expected)}", f"actual: {_shown(actual)}"]
                    return AssertionError("\n".join(lines))
        return None

    def _call(self) -> str:
        keywords = (f"{name}={_shown(value)}" for name, value in self.sample.kwargs.items())
        return f"{self.info.name}({', '.join([*map(_shown, self.sample.args), *keywords])})"


@attrs.frozen
class PlannedCase:
    """A case by name. All the large ones together would take a gigabyte, so each is made late."""

    test: CaseId
    make: Callable[[], Case]


def all_cases(quick: bool) -> list[PlannedCase]:
    """Every case, or for a quick run the first of each op and a few large ones."""
    return [
        case
        for info in (*all_opinfos, *foreach_opinfos)
        for dtype in info.dtypes[: 1 if quick else None]
        for case in _cases_of(info, dtype, quick)
    ]


def _cases_of(info: OpInfo, dtype: str, quick: bool) -> Iterator[PlannedCase]:
    def large_case(large: Large, size: Size) -> Case:
        slack = info.slack if large.slack is None else large.slack
        return Case(info, dtype, large.sample_at(size, dtype), slack)

    for sample in info.samples_for(dtype)[: 1 if quick else None]:
        test = CaseId(info.name, dtype, sample.name)
        yield PlannedCase(test, functools.partial(Case, info, dtype, sample, info.slack))
    for large, size in info.large_for(dtype):
        test = CaseId(info.name, dtype, large.name_at(size))
        if not quick or test.sample == info.quick:
            yield PlannedCase(test, functools.partial(large_case, large, size))


@attrs.frozen(eq=False)
class Batch:
    """The cases of one op, or of a few small ones. They share a program, as compiling is slow."""

    planned: tuple[PlannedCase, ...]

    @staticmethod
    def by_op(cases: Iterable[PlannedCase]) -> list["Batch"]:
        batches: list[list[PlannedCase]] = []
        for _, group in itertools.groupby(cases, lambda case: case.test.name):
            own = list(group)
            if batches and len(batches[-1]) + len(own) <= _FEW_CASES:
                batches[-1] += own
            else:
                batches.append(own)
        return [Batch(tuple(batch)) for batch in batches]

    @property
    def tests(self) -> list[CaseId]:
        return [case.test for case in self.planned]

    def make_cases(self) -> list[Case]:
        return [case.make() for case in self.planned]

    def run(self, subject: Subject) -> list[Outcome]:
        """Each case's outcome. Those in gaps run alone, as they are expected to spoil a program."""
        cases, gaps = self.make_cases(), {test: subject.gap(test) for test in self.tests}
        together = [case for case in cases if not gaps[case.test]]
        groups = [*([case] for case in cases if gaps[case.test]), together]
        with subject.client() as client:
            failures = dict(pair for group in groups if group for pair in _failures(client, group))
            outcomes = {
                c.test: attrs.evolve(judge(c.test, failures[c.test], gaps[c.test]), size=c.size)
                for c in cases
            }
            # The report shows these with a command, which has to fail again.
            for shown in smallest_failures(outcomes[case.test] for case in together):
                alone = [case for case in together if case.test == shown.test]
                if len(together) > 1 and not dict(_failures(client, alone))[shown.test]:
                    outcomes[shown.test] = _needing(together, shown)
        return list(outcomes.values())


def _needing(others: Sequence[Case], outcome: Outcome) -> Outcome:
    advice = "It passes alone, so look at how the ops of one program share memory or fuse."
    ops = tuple(dict.fromkeys(case.info.name for case in others))
    return attrs.evolve(outcome, detail=f"{outcome.detail}\n{advice}", rerun_with=ops)


def _failures(client: Client, cases: Sequence[Case]) -> Iterator[tuple[CaseId, Exception | None]]:
    """Runs the cases together; after an error, by dtype and then alone, to find whose it is."""
    try:
        outputs = _execute(client, cases)
    except Exception as error:
        if len(cases) == 1:
            yield cases[0].test, error
            return
        by_dtype = [list(group) for _, group in itertools.groupby(cases, lambda case: case.dtype)]
        for part in by_dtype if len(by_dtype) > 1 else [[case] for case in cases]:
            yield from _failures(client, part)
    else:
        for case, own in zip(cases, outputs, strict=True):
            yield case.test, case.failure(own)


def program_of(cases: Sequence[Case]) -> Program:
    """It takes the list of all their arguments."""

    def apply(all_args: Sequence[Sequence[Any]]) -> list[Any]:
        calls = zip(cases, all_args, strict=True)
        return [jax.tree.leaves(case.info.op(*args, **case.sample.kwargs)) for case, args in calls]

    apply.__name__ = cases[0].info.name
    all_args = [case.sample.args for case in cases]
    # Always with 64 bits, so that a case's result types do not depend on its neighbours.
    # A GPU would otherwise round the factors of products to TensorFloat-32.
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return Program.from_jax(apply, all_args)


def _execute(client: Client, cases: Sequence[Case]) -> Any:
    program, all_args = program_of(cases), [case.sample.args for case in cases]
    executable = client.compile(program)
    outputs = executable.execute(executable.flatten(all_args)).wait(_PATIENCE_SECONDS)
    return executable.unflatten([np.asarray(output) for output in outputs])


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"[:200]
    if not isinstance(value, np.ndarray):
        return repr(value)[:200]
    if value.size > _MOST_SHOWN:
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    return " ".join(np.array2string(closeness.widest(value), separator=", ").split())
