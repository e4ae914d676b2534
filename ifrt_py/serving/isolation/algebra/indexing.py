"""Reading and writing at indices, of which some may be known and others not.

An unknown index may be anywhere on its axis. So that axis gets one more place, which stands for
all the others, and unknown indices point there.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.algebra.movement import placed, sliced, transpose
from ifrt_py.serving.isolation.algebra.reductions import mingle, neutral_of
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import (
    Constant,
    Symbolic,
    Value,
    aligned,
    constant,
    filled,
    iota,
    known,
    of_terms,
    spell,
)


def take(value: Value, indices: Mapping[int, Value], shape: Sequence[int]) -> Value:
    """The result has the axes `shape`, which each index has too, and then the rest of `value`.

    An index that is out of range is moved to the nearest end.
    """
    value, count = _indexed_first(value, list(indices)), len(indices)
    sizes, rest = value.shape[:count], value.shape[count:]
    given = [placed(index, shape, range(len(shape))) for index in indices.values()]
    if 0 in (*shape, *value.shape):
        return constant(np.zeros((*shape, *rest), value.dtype))
    if not given:
        return placed(value, (*shape, *rest), range(len(shape), len(shape) + len(rest)))
    if isinstance(value, Constant) and all(isinstance(index, Constant) for index in given):
        pairs: Any = zip(given, value.data.shape, strict=False)
        data = value.data[tuple(np.clip(index.data, 0, size - 1) for index, size in pairs)]
        return Constant((*shape, *rest), np.asarray(data, value.dtype))
    parts = aligned(given)
    blind = [terms.is_symbol(part.terms) for part in parts]
    places = [_places(part, size) for part, size in zip(parts, sizes, strict=True)]
    is_table = isinstance(value, Constant) and count == 1
    if isinstance(value, Constant) and is_table:
        value, places[0] = _rows_in_use(value, places[0])
    elif isinstance(value, Constant):
        value = spell(value, [axis for axis in range(count) if not blind[axis].all()])
    own, pick = value.terms, []
    for axis, is_blind in enumerate(blind):
        run.current().note_picking(value, axis)
        if own.shape[axis] > 1 and is_blind.any() and not is_table:
            own = _with_any_place(own, axis)
        pick.append(places[axis] if own.shape[axis] > 1 else np.zeros_like(places[axis]))
    own = np.asarray(own[tuple(pick)])
    trailing = (..., *[None] * len(rest))
    for axis, (part, is_blind) in enumerate(zip(parts, blind, strict=True)):
        if axis in value.folded:
            own = terms.at(own, np.where(is_blind, 0, places[axis])[trailing])
        looked_up = terms.symbol(("taken", sizes[axis]), own, part.terms[trailing])
        own = np.where(is_blind[trailing] & terms.is_symbol(own), looked_up, own)
    folded = [axis for part in parts for axis in part.folded]
    folded += [axis - count + len(shape) for axis in value.folded if axis >= count]
    return of_terms((*shape, *rest), value.dtype, own, folded)


def _rows_in_use(table: Constant, places: Any) -> tuple[Symbolic, Any]:
    """The rows at the known places, then one that stands for all; and the places among those."""
    whole, rest = spell(table), table.shape[1:]
    used, inverse = np.unique(np.append(places, -1) % (table.shape[0] + 1), return_inverse=True)
    rows = [spell(sliced(table, 0, slice(row, row + 1))).terms for row in used[:-1]]
    own = np.concatenate([*rows, whole.terms])
    shrunk = of_terms((len(own), *rest), table.dtype, own, whole.folded - {0})
    return shrunk, inverse[:-1].reshape(places.shape)


def _with_any_place(own: Terms, axis: int) -> Terms:
    run.current().blind_accesses += 1
    anywhere = mingle("any", Symbolic(own.shape, np.dtype(bool), own), [axis]).terms
    first = own.take([0], axis)
    is_one_number = (own == first).all(axis, keepdims=True) & ~terms.is_symbol(first)
    return np.concatenate([own, np.where(is_one_number, first, anywhere)], axis)


def put(value: Value, indices: Mapping[int, Value], updates: Value, kind: str = "set") -> Value:
    """The reverse of `take`. `kind` is "set", or that of a reduction. Out of range, nothing is."""
    if 0 in updates.shape or 0 in value.shape:
        return value
    order = [*indices, *(axis for axis in range(len(value.shape)) if axis not in indices)]
    count = len(indices)
    rank = len(updates.shape) - len(value.shape) + count
    if not indices:
        value = placed(value, (1, *value.shape), range(1, len(value.shape) + 1))
        written = put(value, {0: placed(constant(0), updates.shape[:rank], ())}, updates, kind)
        return take(written, {0: constant(0)}, ())
    value = transpose(value, order)
    for axis in range(count):
        run.current().note_picking(spell(value), axis)
    given = [placed(index, updates.shape, range(rank)) for index in indices.values()]
    shared = [a - count + rank for a in spell(value).spelled if a >= count]
    *parts, new = aligned([*given, spell(updates, shared) if shared else updates])
    old = spell(value, [axis - rank + count for axis in (*shared, *new.spelled) if axis >= rank])
    written = _written(old, parts, new, kind)
    return transpose(written, [order.index(axis) for axis in range(len(order))])


def _written(old: Symbolic, indices: Sequence[Symbolic], new: Symbolic, kind: str) -> Symbolic:
    count = len(indices)
    rank = len(new.shape) - len(old.shape) + count
    batch = np.broadcast_shapes(*(part.terms.shape[:rank] for part in (*indices, new)))
    repeats = math.prod(size for size, own in zip(new.shape, batch, strict=False) if own == 1)
    rest = np.broadcast_shapes(old.terms.shape[count:], new.terms.shape[rank:])
    written = np.broadcast_to(new.terms, (*batch, *rest)).reshape(-1, *rest)
    columns = [
        np.broadcast_to(part.terms.reshape(part.terms.shape[:rank]), batch).ravel()
        for part in indices
    ]
    is_idle = np.zeros(written.shape, bool)
    if kind in ("add", "multiply", "maximum", "minimum"):
        is_idle = written == terms.of_numbers(neutral_of(kind, new.dtype))
    counts = ~is_idle.reshape(len(written), -1).all(1)
    for column, size in zip(columns, old.shape, strict=False):
        counts &= ~((terms.numbers(column) < 0) | (terms.numbers(column) >= size))
    written, is_idle, columns = written[counts], is_idle[counts], [c[counts] for c in columns]
    blind = list(map(terms.is_symbol, columns))
    exact = [axis for axis in range(count) if not blind[axis].all()]
    own = np.broadcast_to(own := old.along(exact), (*own.shape[:count], *rest))
    places = [
        np.where(b, -1, terms.numbers(c)).astype(int) for b, c in zip(blind, columns, strict=True)
    ]
    folded = [*old.folded, *(axis - rank + count for axis in new.folded if axis >= rank)]
    if kind == "set" and not any(each.any() for each in blind):
        own = own.copy()
        own[tuple(places)] = written
        return of_terms(old.shape, old.dtype, own, folded)
    run.current().has_crossed |= len(written) > 1
    leading = (..., *[None] * len(rest))
    unknown = [np.where(b, c, terms.ZERO)[leading] for b, c in zip(blind, columns, strict=True)]
    hashes = np.where(is_idle, terms.ZERO, terms.hashed(kind, written, *unknown))
    sums = np.zeros((*(own.shape[a] + 1 if a in exact else 1 for a in range(count)), *rest), "u8")
    np.add.at(sums, tuple(places), hashes * np.uint64(repeats))
    for axis in range(count):
        if axis in exact:
            sums = sums.take(range(own.shape[axis]), axis) + sums.take([-1], axis)
        if blind[axis].any() and own.shape[axis] > 1:
            run.current().blind_accesses += 1
            sums = sums * terms.hashed(kind, terms.positions(own.shape[axis], axis, own.ndim))
    own = np.where(sums == 0, own, terms.symbol(kind, own, sums))
    return of_terms(old.shape, old.dtype, own, [*folded, *range(count)])


def clamped(index: Value, most: int) -> Value:
    """Known indices are moved into 0 to `most`. The others stay what they are."""
    if most == 0:
        return filled(index.shape, 0, np.dtype(np.int64))
    if isinstance(index, Constant):
        return Constant(index.shape, index.data.astype(np.int64).clip(0, most))
    inside = terms.of_numbers(terms.numbers(index.terms).clip(0, most))
    own = np.where(terms.is_symbol(index.terms), index.terms, inside)
    return of_terms(index.shape, index.dtype, own, index.folded)


def from_end(index: Value, size: int) -> Value:
    """Known indices that are negative count from the end of an axis of this size."""
    if isinstance(index, Constant):
        return Constant(index.shape, np.where(index.data < 0, index.data + size, index.data))
    numbers = terms.numbers(index.terms)
    own = np.where(numbers < 0, terms.of_numbers(numbers + size), index.terms)
    return of_terms(index.shape, index.dtype, own, index.folded)


def gather(
    value: Value, starts: Mapping[int, Value], grid: Sequence[int], sizes: Sequence[int]
) -> Value:
    """A slice of `sizes` for each place in `grid`. The result has the axes of both.

    `starts` have the shape `grid`. They are moved so that each slice lies inside `value`.
    """
    moving = {}
    for axis, size in enumerate(sizes):
        start = clamped(starts.get(axis, constant(0)), value.shape[axis] - size)
        if size == value.shape[axis]:
            continue
        if isinstance(start, Constant) and start.data.size == 1:
            value = sliced(value, axis, slice(start.data.item(), start.data.item() + size))
        else:
            moving[axis] = start
    indices, shape = _windows(moving, grid, sizes)
    rest = [axis for axis in range(len(sizes)) if axis not in moving]
    axes = [*range(len(grid)), *(len(grid) + axis for axis in (*moving, *rest))]
    return placed(take(value, indices, shape), (*grid, *sizes), axes)


def scatter(value: Value, starts: Mapping[int, Value], slices: Value, kind: str) -> Value:
    """The reverse of `gather`. A slice's elements that lie outside `value` are dropped."""
    count = len(slices.shape) - len(value.shape)
    grid, sizes = slices.shape[:count], slices.shape[count:]
    moving = {
        axis: starts.get(axis, filled(grid, 0, np.dtype(np.int64)))
        for axis, size in enumerate(sizes)
        if size != value.shape[axis] or (axis in starts and not _is_zero(starts[axis]))
    }
    indices, _ = _windows(moving, grid, sizes)
    rest = [axis for axis in range(len(sizes)) if axis not in moving]
    order = [*range(count), *(count + axis for axis in (*moving, *rest))]
    return put(value, indices, transpose(slices, order), kind)


def _is_zero(index: Value) -> bool:
    return (numbers := known(index)) is not None and not numbers.any()


def _windows(
    starts: Mapping[int, Value], grid: Sequence[int], sizes: Sequence[int]
) -> tuple[dict[int, Value], tuple[int, ...]]:
    """The index of each element of each slice, and their shape: `grid`, and an axis per start."""
    shape, indices = (*grid, *(sizes[axis] for axis in starts)), {}
    for place, (axis, start) in enumerate(starts.items(), len(grid)):
        indices[axis] = placed(start, shape, range(len(grid)))
        if sizes[axis] > 1:
            indices[axis] = apply("add", indices[axis], iota(shape, place))
    return indices, shape


def _indexed_first(value: Value, axes: Sequence[int]) -> Value:
    return transpose(value, [*axes, *(a for a in range(len(value.shape)) if a not in axes)])


def _places(index: Symbolic, size: int) -> Any:
    """-1 for an unknown index."""
    inside = terms.numbers(index.terms).clip(0, size - 1)
    return np.where(terms.is_symbol(index.terms), -1, inside).astype(np.int64)
