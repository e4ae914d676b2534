"""Whether a row's outputs are the same whatever the other rows hold, and wherever it is."""

import functools
import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from ifrt_py.serving.isolation import comparing, probes
from ifrt_py.serving.isolation.run import MisfitError, Run, UndecidedError
from ifrt_py.serving.isolation.subject import OPEN_SIZES, Case, Outcome, Sizes, Subject

_OPEN_COUNTS = (1, 3)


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
            return (
                self._of_open_program(weights)
                if self.subject.has_one_program
                else self._problem(weights)[0]
            )
        except UndecidedError as error:
            return str(error)
        finally:
            self.subject.forget()

    def _of_open_program(self, weights: probes.Weights) -> str | None:
        """One small trial stands for all sizes, unless the program compares a size with another."""
        misfit, is_first = None, True
        for size in OPEN_SIZES:
            trial = attrs.evolve(self, counts=_OPEN_COUNTS, sizes={**self.sizes, "": size})
            try:
                problem, has_threshold = trial._problem(weights)
                if problem is None and has_threshold and is_first:
                    counts = sorted({_OPEN_COUNTS[-1], self.counts[-1]})
                    problem, _ = attrs.evolve(trial, counts=counts)._problem(weights)
            except MisfitError as error:
                misfit = misfit or str(error)
                continue
            if problem is not None or not has_threshold or not is_first:
                return problem
            is_first = False
        return misfit if is_first else None

    def _problem(self, weights: probes.Weights) -> tuple[str | None, bool]:
        """With whether it could be otherwise at larger sizes."""
        cases = [*map(self._case, self.counts), self._case(self.counts[-1], shift=1)]

        @functools.cache
        def decided() -> tuple[str | None, Run]:
            outcomes = [self.subject.evaluate(case, Run()) for case in cases]
            run = outcomes[-1].run
            return self._compared(cases, outcomes, weights) or self._probed(run, weights), run

        def to_keep() -> list[bool] | None:
            problem, run = decided()
            # An opaque op's code is no part of the program's fingerprint.
            return None if problem or run.opaque else [run.has_threshold]

        if (kept := self.subject.remembered(f"rows {self.axes}", cases, to_keep)) is not None:
            return None, kept[0]
        return decided()[0], decided()[1].has_threshold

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
        if not self._agree(outcomes[-2], outcomes[-1], most - 1, shift=1):
            plain, shifted = (self.subject.evaluate(case, Run(log=[])).run for case in cases[-2:])
            op = comparing.first_to_mix(plain, shifted, most) or "it"
            return f"{op} mixes rows, or treats them differently by their place"
        for index, (fewer, more) in enumerate(itertools.pairwise(outcomes[:-1])):
            count = self.counts[index]
            if not self._agree(fewer, more, count, shift=0) and not (
                count == 1 and self._one_agrees(more, weights)
            ):
                runs = (self.subject.evaluate(cases[index + n], Run(log=[])).run for n in (1, 0))
                return f"{comparing.first_to_differ(*runs) or 'it'} depends on the number of rows"
        return None

    def _agree(self, first: Outcome, second: Outcome, count: int, shift: int) -> bool:
        """Whether the first `count` rows of `first` are in `second`, `shift` places further on."""
        for axis, own, other in zip(self.axes, first.outputs, second.outputs, strict=True):
            rest = [(*value.shape[:axis], *value.shape[axis + 1 :]) for value in (own, other)]
            if rest[0] != rest[1] or len(own.shape) <= axis or other.shape[axis] < count + shift:
                return False
            with first.run.active():
                mine, theirs = comparing.side_by_side(own, other, [axis])
            rows = np.arange(count)
            if own.shape[axis] < count or not np.array_equal(
                mine.take(rows, axis), theirs.take(rows + shift, axis)
            ):
                return False
        return True

    def _one_agrees(self, more: Outcome, weights: probes.Weights) -> bool:
        """For one row, the same thing is often computed in another way. See `Trial`."""
        one, several = (self._case(count).sizes for count in self.counts[:2])
        if self.subject.has_one_program:  # any other has been compared at its sizes by now
            two = self.subject.evaluate(self._case(2), Run())
            if not self._agree(two, more, 2, shift=0):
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
