"""Whether a row's outputs are the same whatever the other rows hold, and wherever it is."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from ifrt_py.serving.isolation import comparing, probes
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.run import MisfitError, Run, UndecidedError
from ifrt_py.serving.isolation.subject import OPEN_SIZES, Case, Outcome, Sizes, Subject

_FEW = 3
_MANY = 960  # which most small numbers divide
_LARGEST_LIMIT = 8192
_Method: TypeAlias = Callable[["Rows", probes.Weights], tuple[str | None, Run]]


class _Verdict(NamedTuple):
    """`limits` are sizes of the other dimensions past which it could be otherwise."""

    problem: str | None
    limits: list[int]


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

    def problem(self, weights: probes.Weights, others: Iterable[Sizes] = ()) -> str | None:
        """Why they are not shown to be independent, naming an op. None if they are.

        `others` are sizes of the other dimensions at which there are programs of their own.
        """
        try:
            if self.counts[-1] == 1:
                return None
            if self.subject.has_one_program:
                return self._of_open_program(weights)
            rest = (attrs.evolve(self, counts=self.counts[-2:], sizes=own) for own in others)
            found = (each._remembered(Rows._at_each_count, weights) for each in (self, *rest))
            return next((problem for problem, _ in found if problem), None)
        except UndecidedError as error:
            return str(error)

    def _of_open_program(self, weights: probes.Weights) -> str | None:
        """One trial stands for all sizes, unless the program compares a size with something."""

        def at(size: int) -> _Verdict:
            trial = attrs.evolve(self, counts=self.counts[-1:], sizes={**self.sizes, "": size})
            return trial._remembered(Rows._at_any_count, weights)

        misfits = []
        for size in OPEN_SIZES:
            try:
                problem, limits = at(size)
            except MisfitError as error:
                misfits.append(str(error))
                continue
            # The largest that the program takes is past all the limits that matter.
            for larger in (n for n in limits[::-1] if n > size and problem is None):
                with contextlib.suppress(MisfitError):
                    return at(larger).problem
            return problem
        return misfits[0]

    def _remembered(self, method: _Method, weights: probes.Weights) -> _Verdict:
        decided = functools.cache(lambda: method(self, weights))

        def to_keep() -> list[int] | None:
            problem, run = decided()
            # An opaque op's code is no part of the program's fingerprint.
            return None if problem or run.opaque else _limits(run)

        cases = list(map(self._case, self.counts))
        if (kept := self.subject.remembered(f"rows {self.axes}", cases, to_keep)) is not None:
            return _Verdict(None, kept)
        problem, run = decided()
        return _Verdict(problem, _limits(run))

    def _at_any_count(self, weights: probes.Weights) -> tuple[str | None, Run]:
        """A few rows by themselves, and scattered over a full batch, show it for most programs."""
        most = self.counts[-1]
        picks = [1, *random.Random(0).choices(range(_FEW), k=max(most, 2 * _FEW) - 2), 0]
        scattered = Case(self._case(len(picks)).sizes, {self.dimension: [n + 1 for n in picks]})
        few, full = self.subject.outcomes([self._case(_FEW), scattered])
        steps, run = few.run.steps ^ full.run.steps, full.run
        if run.regrouped and self._needs_company():
            return f"{run.regrouped} can put parts of two rows into one piece", run
        is_plain = not (steps or run.has_threshold or run.opaque)
        if is_plain and self._agree(few, full, picks, range(len(picks))):
            return None, run
        near = (int(n) + d for step in steps for n in step.numbers if 0 < n < most for d in (0, 1))
        counts = sorted({1, min(_FEW, most), most, *near})
        return attrs.evolve(self, counts=counts)._at_each_count(weights)

    def _needs_company(self) -> bool:
        """Whether at an odd size, which few pieces divide, it takes many rows but not one."""
        odd = attrs.evolve(self, sizes={name: size | 1 for name, size in self.sizes.items()})

        def takes(count: int) -> bool:
            try:
                return bool(self.subject.outcomes([odd._case(count)]))
            except MisfitError:
                return False

        return not takes(1) and any(map(takes, (_MANY, self.counts[-1])))

    def _at_each_count(self, weights: probes.Weights) -> tuple[str | None, Run]:
        cases = [*map(self._case, self.counts), self._case(self.counts[-1], shift=1)]
        outcomes = self.subject.outcomes(cases)
        run = outcomes[-1].run
        return self._compared(cases, outcomes, weights) or self._probed(outcomes[-1], weights), run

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
            plain, shifted = (own.run for own in self.subject.outcomes(cases[-2:], log=True))
            op = comparing.first_to_mix(plain, shifted, most) or "it"
            return f"{op} mixes rows, or treats them differently by their place"
        for index, (fewer, more) in enumerate(itertools.pairwise(outcomes[:-1])):
            count = self.counts[index]
            if not self._agree(fewer, more, range(count), range(count)) and not (
                count == 1 and self._one_agrees(more, weights)
            ):
                fewer, more = self.subject.outcomes(cases[index : index + 2], log=True)
                op = comparing.first_to_differ(more.run, fewer.run) or "it"
                return f"{op} depends on the number of rows"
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
        if not more.run.can_be_probed:
            return False
        one, several = (self._case(count).sizes for count in self.counts[:2])
        if self.subject.has_one_program:  # any other has been compared at its sizes by now
            two, more = self.subject.outcomes([self._case(2), self._case(self.counts[1])])
            if not self._agree(two, more, range(2), range(2)):
                return False
        cuts = self._first(1, more)
        return bool(probes.ignores_padding(self.subject, one, several, cuts, weights))

    def _first(self, count: int, outcome: Outcome) -> list[Cut]:
        """Where that many rows are in its outputs."""
        return [
            tuple(slice(count if axis == own else None) for axis in range(len(value.shape)))
            for own, value in zip(self.axes, outcome.outputs, strict=True)
        ]

    def _probed(self, outcome: Outcome, weights: probes.Weights) -> str | None:
        """At the largest count, where each device of a sharded program has the most rows."""
        if (op := outcome.run.opaque) is None:
            return None
        fewest, most = (self._case(self.counts[end]).sizes for end in (0, -1))
        names, cuts = (self.dimension, *self.beside), self._first(self.counts[0], outcome)
        if (
            outcome.run.can_be_probed
            and probes.keeps_rows_apart(self.subject, most, names, self.axes, weights)
            and probes.ignores_padding(self.subject, fewest, most, cuts, weights)
        ):
            return None
        return f"{op} cannot be seen into, and trials did not show that it keeps rows apart"


def _limits(run: Run) -> list[int]:
    """Powers of two, which most models take, above the numbers that it compares sizes with."""
    if not (run.has_threshold or run.steps):
        return []
    numbers = (int(n) for step in run.steps for n in step.numbers if 0 < n < _LARGEST_LIMIT)
    return sorted({OPEN_SIZES[1], *(1 << n.bit_length() for n in numbers)})
