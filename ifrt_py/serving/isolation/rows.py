"""Whether a row's outputs are the same whatever the other rows hold, and wherever it is."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from ifrt_py.serving.isolation import comparing, probes
from ifrt_py.serving.isolation.run import MisfitError, Run, UndecidedError
from ifrt_py.serving.isolation.subject import OPEN_SIZES, Case, Outcome, Sizes, Subject

_FEW = 3
_Method: TypeAlias = Callable[["Rows", probes.Weights], tuple[str | None, Run]]


class _Verdict(NamedTuple):
    """`has_threshold` is whether it could be otherwise at other sizes of the other dimensions."""

    problem: str | None
    has_threshold: bool


@attrs.frozen
class Rows:
    """The rows of a model.

    Attributes:
        dimension: That which counts them.
        counts: Those for which it has a program, in rising order.
        axes: That of the rows in each output.
        sizes: Those at which to try its other dimensions.
        beside: Dimensions that count rows too, but stay at the largest count.
        is_retried: Whether the members of an execution that fails run again.
    """

    subject: Subject
    dimension: str
    counts: Sequence[int]
    axes: Sequence[int]
    sizes: Sizes = attrs.Factory(dict)
    beside: Sequence[str] = ()
    is_retried: bool = True

    def problem(self, weights: probes.Weights) -> str | None:
        """Why they are not shown to be independent, naming an op. None if they are."""
        try:
            if self.counts[-1] == 1:
                return None
            if self.subject.has_one_program:
                return self._of_open_program(weights)
            return self._remembered(Rows._at_each_count, weights).problem
        except UndecidedError as error:
            return str(error)

    def _of_open_program(self, weights: probes.Weights) -> str | None:
        """One trial stands for all sizes, unless the program compares a size with something."""
        misfit, is_first = None, True
        for size in OPEN_SIZES:
            trial = attrs.evolve(self, counts=self.counts[-1:], sizes={**self.sizes, "": size})
            try:
                problem, has_threshold = trial._remembered(Rows._at_any_count, weights)
            except MisfitError as error:
                misfit = misfit or str(error)
                continue
            if problem is not None or not has_threshold or not is_first:
                return problem
            is_first = False
        return misfit if is_first else None

    def _remembered(self, method: _Method, weights: probes.Weights) -> _Verdict:
        decided = functools.cache(lambda: method(self, weights))

        def to_keep() -> list[bool] | None:
            problem, run = decided()
            # An opaque op's code is no part of the program's fingerprint.
            return None if problem or run.opaque else [run.has_threshold or bool(run.steps)]

        cases = list(map(self._case, self.counts))
        if (kept := self.subject.remembered(f"rows {self.axes}", cases, to_keep)) is not None:
            return _Verdict(None, *kept)
        problem, run = decided()
        return _Verdict(problem, run.has_threshold or bool(run.steps))

    def _at_any_count(self, weights: probes.Weights) -> tuple[str | None, Run]:
        """A few rows by themselves, and scattered over a full batch, show it for most programs."""
        most = self.counts[-1]
        picks = [1, *random.Random(0).choices(range(_FEW), k=max(most, 2 * _FEW) - 2), 0]
        scattered = Case(self._case(len(picks)).sizes, {self.dimension: [n + 1 for n in picks]})
        few, full = (self.subject.evaluate(case, Run()) for case in (self._case(_FEW), scattered))
        steps, run = few.run.steps ^ full.run.steps, full.run
        is_plain = not (steps or run.has_threshold or run.opaque)
        if is_plain and self._agree(few, full, picks, range(len(picks))):
            return None, run
        near = (int(n) + d for step in steps for n in step.numbers if 0 < n < most for d in (0, 1))
        counts = sorted({1, min(_FEW, most), most, *near})
        return attrs.evolve(self, counts=counts)._at_each_count(weights)

    def _at_each_count(self, weights: probes.Weights) -> tuple[str | None, Run]:
        cases = [*map(self._case, self.counts), self._case(self.counts[-1], shift=1)]
        outcomes = [self.subject.evaluate(case, Run()) for case in cases]
        run = outcomes[-1].run
        return self._compared(cases, outcomes, weights) or self._probed(run, weights), run

    def _case(self, count: int, shift: int = 0) -> Case:
        """A shift by one, which brings in a new row and drops the last, shows any dependence.

        For a row that took in the row d places on would, at some place, meet one of those two.
        """
        sizes = {**self.sizes, **dict.fromkeys(self.beside, self.counts[-1]), self.dimension: count}
        names = (self.dimension, *self.beside)
        return Case(sizes, {name: range(1 - shift, sizes[name] + 1 - shift) for name in names})

    def _compared(
        self, cases: Sequence[Case], outcomes: Sequence[Outcome], weights: probes.Weights
    ) -> str | None:
        for op, _ in outcomes[-1].run.effects if self.is_retried else ():
            return f"{op} has side effects, which a batch that fails would repeat"
        most = self.counts[-1]
        if not self._agree(outcomes[-2], outcomes[-1], range(most - 1), range(1, most)):
            plain, shifted = (self.subject.evaluate(case, Run(log=[])).run for case in cases[-2:])
            op = comparing.first_to_mix(plain, shifted, most) or "it"
            return f"{op} mixes rows, or treats them differently by their place"
        for index, (fewer, more) in enumerate(itertools.pairwise(outcomes[:-1])):
            count = self.counts[index]
            if not self._agree(fewer, more, range(count), range(count)) and not (
                count == 1 and self._one_agrees(more, weights)
            ):
                runs = (self.subject.evaluate(cases[index + n], Run(log=[])).run for n in (1, 0))
                return f"{comparing.first_to_differ(*runs) or 'it'} depends on the number of rows"
        return None

    def _agree(
        self, first: Outcome, second: Outcome, rows: Sequence[int], places: Sequence[int]
    ) -> bool:
        """Whether those `rows` of `first` are at these `places` in `second`."""
        for axis, own, other in zip(self.axes, first.outputs, second.outputs, strict=True):
            rest = [(*value.shape[:axis], *value.shape[axis + 1 :]) for value in (own, other)]
            if rest[0] != rest[1] or len(own.shape) <= axis:
                return False
            if own.shape[axis] <= max(rows) or other.shape[axis] <= max(places):
                return False
            with first.run.active():
                mine, theirs = comparing.side_by_side(own, other, [axis])
            if (mine.take(rows, axis) != theirs.take(places, axis)).any():
                return False
        return True

    def _one_agrees(self, more: Outcome, weights: probes.Weights) -> bool:
        """For one row, the same thing is often computed in another way. See `Trial`."""
        one, several = (self._case(count).sizes for count in self.counts[:2])
        if self.subject.has_one_program:  # any other has been compared at its sizes by now
            two = self.subject.evaluate(self._case(2), Run())
            if not self._agree(two, more, range(2), range(2)):
                return False
        cuts = [
            tuple(slice(1 if axis == own else None) for axis in range(len(value.shape)))
            for own, value in zip(self.axes, more.outputs, strict=True)
        ]
        return probes.ignores_padding(self.subject, one, several, cuts, weights)

    def _probed(self, run: Run, weights: probes.Weights) -> str | None:
        if run.opaque is None:
            return None
        count = self.counts[-1] if self.beside else next(n for n in self.counts if n > 1)
        names = (self.dimension, *self.beside)
        if probes.keeps_rows_apart(
            self.subject, self._case(count).sizes, names, self.axes, weights
        ):
            return None
        return f"{run.opaque} cannot be seen into, and trials did not show that it keeps rows apart"
