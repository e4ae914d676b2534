"""Holds each time against what the same work took before, and finds where the excess lies."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ifrt_profiling.analysis.changes import noise
from ifrt_profiling.analysis.changes.period import SIZE_CLASSES, Rows
from ifrt_profiling.store.columns import Column, commonest

_COMMON_VALUES, _SUSPECT_VALUES = 8, 3  # of each scope, that are tested
_KNOWN_SIZE = 3  # rows
_MOST_SHARE = 0.9
_SCOPE_SCORE = 1.25  # above 1, as many scopes are tried
_LEAST_SHARE = 0.1  # of the own time of the requests that it concerns


class Excess(NamedTuple):
    """By how much some rows took longer than expected.

    Attributes:
        scope: The column and the value to which that is confined, if it is.
        is_new: Whether that value did not occur before.
        before: The rows of that scope, or all of them if it is new.
        total_ns: Over all rows after.
    """

    shift: noise.Shift
    scope: dict[str, int]
    is_new: bool
    before: Rows
    after: Rows
    total_ns: float

    def is_clear(self, ratio: float) -> bool:
        """It must be certain, large, and felt by its requests."""
        _, once = np.unique(self.after["number"], return_index=True)
        own_ns = self.after["own"][once].sum() - max(self.total_ns, 0)
        return bool(self.shift.direction(ratio)) and abs(self.total_ns) >= _LEAST_SHARE * own_ns


def expected_by_size(before: Rows, after: Rows, value: str, power: int = 2) -> Column:
    """For the rows before and after, the mean of those before that had their `size`.

    A size that is new may take anything between the times of its known neighbours. Beyond those,
    the time may grow with up to that `power` of the size. Attention's grows with the square.
    """
    classes, inverse = np.unique(np.append(before["size"], after["size"]), return_inverse=True)
    counts = np.append(before["count"], after["count"])
    times, earlier = np.append(before[value], after[value]), inverse[: len(before)]
    means = np.bincount(inverse, times) / np.bincount(inverse, counts)
    runs = np.bincount(earlier, minlength=len(classes))
    known = np.flatnonzero(runs >= min(_KNOWN_SIZE, runs.max()))
    usual = (
        np.bincount(earlier, before[value])[known] / np.bincount(earlier, before["count"])[known]
    )
    bounds, known_classes = [], classes[known]
    for place in (
        known_classes.searchsorted(classes, "right") - 1,
        known_classes.searchsorted(classes),
    ):
        nearest = np.clip(place, 0, len(known) - 1)
        doublings = (classes - known_classes[nearest]) * (place != nearest) / SIZE_CLASSES
        bounds.append(usual[nearest] * 2.0 ** (power * np.clip(doublings, -20, 20)))
    expected = np.clip(means, np.minimum(*bounds), np.maximum(*bounds))
    found: Column = np.maximum(expected, 1)[inverse] * counts
    return found


def with_expected(
    before: Rows, after: Rows, levels: Sequence[Sequence[str]], base: Column
) -> tuple[Rows, Rows]:
    """Adds the column `expected`: the `ns` that alike rows took before.

    `base` is a first guess for the rows before and after. Each of `levels` names the columns in
    which alike rows agree, and the last one that has enough rows corrects that guess.
    """
    size, expected = len(before), base
    for names in levels:
        keys = np.zeros(len(base), np.int64)
        for name in names:
            keys = keys * 1_000_003 + np.append(before[name], after[name])
        distinct, cells = np.unique(keys, return_inverse=True)
        rows, actual, guessed = (
            np.bincount(cells[:size], each, len(distinct))
            for each in (None, before["ns"], base[:size])
        )
        corrected = base * (actual / np.maximum(guessed, 1e-9))[cells]
        expected = np.where(rows[cells] >= noise.FEWEST, corrected, expected)
    return before.plus(expected=expected[:size]), after.plus(expected=expected[size:])


def excess(before: Rows, after: Rows, scopes: Sequence[str], ratio: float, floor: float) -> Excess:
    """Of all rows, unless those with one value of `scopes` have changed and the rest have not."""

    def shift(earlier: Column, later: Column) -> noise.Shift:
        expected = before["expected"][earlier], after["expected"][later]
        return noise.of_means(before["ns"][earlier], after["ns"][later], expected, floor)

    all_before, all_after = np.ones(len(before), bool), np.ones(len(after), bool)
    best = shift(all_before, all_after), dict[str, int](), False, all_before, all_after
    best_strength = 0.0
    for name, code in _candidates(after, scopes):
        earlier, later = before[name] == code, after[name] == code
        is_new = bool(earlier.sum() < noise.FEWEST)
        own = shift(all_before if is_new else earlier, later)
        if later.mean() > _MOST_SHARE or own.score < _SCOPE_SCORE or not own.direction(ratio):
            continue
        rest = shift(~earlier if (~earlier).sum() >= noise.FEWEST else all_before, ~later)
        strength = abs(own.log_ratio) * math.sqrt(later.sum())
        if rest.log_ratio / own.log_ratio < 1 / 3 and strength > 1.01 * best_strength:
            best = own, {name: code}, is_new, all_before if is_new else earlier, later
            best_strength = strength
    found, scope, is_new, earlier, later = best
    before, after = before.where(earlier), after.where(later)
    usual = (found.before or 1) * (after["expected"] + floor).sum() - floor * len(after)
    return Excess(found, scope, is_new, before, after, float(after["ns"].sum() - usual))


def _candidates(rows: Rows, scopes: Sequence[str]) -> Iterator[tuple[str, int]]:
    for name in scopes:
        suspects = commonest(rows[name], _SUSPECT_VALUES, rows["ns"] - rows["expected"])
        for code in dict.fromkeys(commonest(rows[name], _COMMON_VALUES) + suspects):
            yield name, code
