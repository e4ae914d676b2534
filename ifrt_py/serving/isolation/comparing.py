"""Compares the outcomes of two runs, and finds the op at which they part."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py.core.array import HostArray
from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.cuts import Cut, cut_out
from ifrt_py.serving.isolation.run import Run
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import Symbolic, Value, aligned, spell


def side_by_side(first: Value, second: Value, axes: Sequence[int] = ()) -> tuple[Terms, Terms]:
    """Their terms, at full size on `axes` and wherever the two could differ."""
    full = {*axes, *(axis for part in aligned([first, second]) for axis in part.spelled)}
    full.update(a for a, size in enumerate(first.shape) if size != second.shape[a])
    return spell(first, full).along(full), spell(second, full).along(full)


def begins_with(padded: Value, alone: Value) -> bool:
    """Whether the elements of `alone` are at the start of each axis of `padded`."""
    if not _fits(alone, padded):
        return False
    own, whole = side_by_side(alone, padded)
    return 0 in alone.shape or np.array_equal(own, whole[tuple(map(slice, own.shape))])


def locate(padded: Value, alone: Value) -> Cut | None:
    """Where the elements of `alone` lie in `padded`, if they lie on a grid. For exact runs."""
    if begins_with(padded, alone):
        return tuple(map(slice, alone.shape))
    if not _fits(alone, padded):
        return None
    own, whole = side_by_side(alone, padded)
    found, first, counts = np.unique(whole, return_index=True, return_counts=True)
    ranks = np.searchsorted(found, own).clip(max=len(found) - 1)
    cut: list[slice | HostArray] = []
    for axis, size in enumerate(own.shape):
        # Each slab is known by its rarest element.
        slabs = np.moveaxis(ranks, axis, 0).reshape(size, -1)
        rarest = slabs[np.arange(size), counts[slabs].argmin(1)]
        places = np.unravel_index(first[rarest], whole.shape)[axis]
        is_start = np.array_equal(places, np.arange(size)) or _is_constant_along(whole, axis)
        cut.append(slice(alone.shape[axis]) if is_start else places)
    return tuple(cut) if np.array_equal(own, cut_out(whole, tuple(cut))) else None


def _is_constant_along(whole: Terms, axis: int) -> bool:
    return bool((whole == whole.take([0], axis)).all())


def _fits(alone: Value, padded: Value) -> bool:
    return len(alone.shape) == len(padded.shape) and all(map(int.__le__, alone.shape, padded.shape))


def carries_alike(padded: Run, alone: Run) -> bool:
    """Where a few turns stand for a loop, nothing may differ, or more turns could spread it."""
    there = np.concatenate([np.zeros(0, np.uint64), *padded.carried])
    return all(np.isin(own, there).all() for own in alone.carried)


def first_to_differ(padded: Run, alone: Run) -> str | None:
    """The first op that makes something for a request alone that it does not make with padding.

    Failing that, the first that picks other elements. Both runs must have a log.
    """
    made = collections.defaultdict(list)
    for op, results in padded.log or ():
        for index, value in enumerate(results):
            made[op, index].append(value)
    everything = run.symbols_of([value for results in made.values() for value in results])
    there = functools.cache(lambda key: run.symbols_of(made[key]))
    own = [
        ((op, index), run.symbols_of([value]))
        for op, results in alone.log or ()
        for index, value in enumerate(results)
    ]
    computes = (key[0] for key, mine in own if not _are_among(mine, everything))
    picks = (key[0] for key, mine in own if not _are_among(mine, there(key)))
    return next(computes, None) or next(picks, None)


def _are_among(symbols: Terms, ordered: Terms) -> bool:
    places = np.searchsorted(ordered, symbols)
    return bool((places < len(ordered)).all() and (ordered[places] == symbols).all())


def first_to_mix(plain: Run, shifted: Run, rows: int) -> str | None:
    """The same for two runs of one program, the second with each row one place further on."""
    pairs: list[Any] = [
        (op, *(part.terms[None] for part in aligned([before, after])))
        for (op, olds), (_, news) in zip(plain.log or (), shifted.log or (), strict=False)
        for before, after in zip(olds, news, strict=False)
        if before.shape == after.shape and isinstance(before, Symbolic) and 0 not in before.shape
    ]
    least = (rows - 1) / rows  # as the last row has left

    def is_kept(before: Terms, after: Terms) -> bool:
        own = np.unique(before[terms.is_symbol(before)])
        return bool(np.isin(own, after).sum() >= least * len(own))

    def is_shifted(before: Terms, after: Terms) -> bool:
        steps = [(a, n) for a, size in enumerate(before.shape) for n in {0, 1, size // rows}]
        return any((np.roll(before, n, axis) == after).mean() >= least for axis, n in steps)

    tests = is_kept, is_shifted
    failing = (op for test in tests for op, before, after in pairs if not test(before, after))
    # With two rows, a swap looks like the shift.
    return next(failing, pairs[-1][0] if pairs else None)
