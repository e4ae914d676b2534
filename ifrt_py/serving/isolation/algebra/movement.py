"""Operations that move elements to places that do not depend on the data."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.values import (
    Constant,
    Symbolic,
    Value,
    aligned,
    constant,
    of_terms,
    spell,
)


def placed(value: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    """Puts each axis at its place in `axes`, and repeats `value` along the others of `shape`."""
    own = value.data if isinstance(value, Constant) else value.terms
    compact = [1] * len(shape)
    for axis, size in zip(axes, own.shape, strict=True):
        compact[axis] = size
    order = sorted(range(len(axes)), key=axes.__getitem__)
    own = own.transpose(order).reshape(compact)
    if isinstance(value, Constant):
        return Constant(tuple(shape), own, value.name and f"{value.name} {order}")
    return of_terms(shape, value.dtype, own, [axes[axis] for axis in value.folded])


def with_rank(value: Value, rank: int) -> Value:
    """With axes of size 1 in front."""
    if (missing := rank - len(value.shape)) == 0:
        return value
    return placed(value, (1,) * missing + value.shape, range(missing, rank))


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    return placed(value, shape, range(len(shape) - len(value.shape), len(shape)))


def transpose(value: Value, order: Sequence[int]) -> Value:
    shape = [value.shape[axis] for axis in order]
    return placed(value, shape, [list(order).index(axis) for axis in range(len(order))])


def reshape(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if math.prod(shape) != math.prod(value.shape):
        raise ValueError(f"{value.shape} cannot become {shape}")
    if 0 in shape:
        return constant(np.zeros(shape, value.dtype))
    own = value.data if isinstance(value, Constant) else value.terms
    groups = list(regrouped(value.shape, shape))
    varying = [group for group in groups if any(own.shape[axis] > 1 for axis in group[0])]
    taken, made = ({axis for group in varying for axis in group[side]} for side in (0, 1))
    if isinstance(value, Symbolic) and run.current().exact:
        own = value.along(taken)
    elif isinstance(value, Symbolic) and not value.folded.isdisjoint(taken):
        run.current().merged.update(shape[axis] for axis in made)
    before = tuple(size if axis in taken else 1 for axis, size in enumerate(value.shape))
    own = own if own.shape == before else np.broadcast_to(own, before)
    own = own.reshape([size if axis in made else 1 for axis, size in enumerate(shape)])
    if isinstance(value, Constant):
        return Constant(shape, own, value.name)
    # A folded axis that was merged with a spelled one has repeated its symbol, and so is folded
    # again when they part. The result is then the same as where the spelled one has the size 1.
    for axis in (axis for _, parts in varying if len(parts) > 1 for axis in parts):
        if (own == (first := own.take([0], axis))).all():
            own = first
    is_merged = bool(varying) and any(len(old) != len(new) for old, new in varying)
    folded = [
        axis
        for old, new in groups
        if value.folded.intersection(old) or (is_merged and len(new) > len(old) and new[0] in made)
        for axis in new
    ]
    return of_terms(shape, value.dtype, own, folded)


def regrouped(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other, without those of size 1."""
    before, after = (list(itertools.accumulate(shape, operator.mul)) for shape in (old, new))
    done = 1
    for end in sorted(set(before).intersection(after) - {1}):
        yield (
            [axis for axis, size in enumerate(old) if size > 1 and done < before[axis] <= end],
            [axis for axis, size in enumerate(new) if size > 1 and done < after[axis] <= end],
        )
        done = end


def sliced(value: Value, axis: int, part: slice) -> Value:
    size = value.shape[axis]
    kept = range(size)[part]
    if kept == range(size):
        return value
    shape = (*value.shape[:axis], len(kept), *value.shape[axis + 1 :])
    own = value.data if isinstance(value, Constant) else value.terms
    if own.shape[axis] != 1 or not kept:
        own = own[(*[slice(None)] * axis, part if kept else slice(0))]
    if isinstance(value, Constant):
        return Constant(shape, own)
    if axis in value.spelled:
        run.current().note_picking(value, axis)
        run.current().has_crossed = True
        run.current().has_stride |= abs(kept.step) > 1
    if axis in value.folded and kept:
        own = terms.at(own, np.array(kept.start))
        if len(kept) > 1 and kept.step != 1:
            own = np.where(terms.is_symbol(own), terms.symbol(("every", kept.step), own), own)
    return of_terms(shape, value.dtype, own, value.folded)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    values = [value for value in values if value.shape[axis]] or values[:1]
    if len(values) == 1:
        return values[0]
    sizes, dtype = [value.shape[axis] for value in values], values[0].dtype
    shape = (*values[0].shape[:axis], sum(sizes), *values[0].shape[axis + 1 :])
    if len({(*value.shape[:axis], *value.shape[axis + 1 :]) for value in values}) > 1:
        raise ValueError(f"{[value.shape for value in values]} cannot be joined")
    if len(data := [v.data for v in values if isinstance(v, Constant)]) == len(values):
        return Constant(shape, _joined(data, sizes, axis))
    parts = aligned(values, but=[axis])
    folded = frozenset().union(*(part.folded for part in parts))
    given = [value for value in values if isinstance(value, Symbolic)]
    if any(axis in v.folded for v in given) and not any(axis in v.spelled for v in given):
        joined = terms.symbol(("joined", sizes[:-1]), *(part.terms for part in parts))
        is_one_number = ~terms.is_symbol(parts[0].terms)
        for part in parts[1:]:
            is_one_number = is_one_number & (part.terms == parts[0].terms)
        return of_terms(shape, dtype, np.where(is_one_number, parts[0].terms, joined), folded)
    others = {other for part in parts for other in part.spelled}
    spelled = [spell(value, {axis, *others}).terms for value in values]
    return of_terms(shape, dtype, _joined(spelled, sizes, axis), folded)


def _joined(parts: Sequence[np.ndarray], sizes: Sequence[int], axis: int) -> np.ndarray:
    if parts[0].ndim > 1 or any(len(p) != size for p, size in zip(parts, sizes, strict=True)):
        common = [max(each) for each in zip(*(part.shape for part in parts), strict=True)]
        parts = [
            np.broadcast_to(part, (*common[:axis], size, *common[axis + 1 :]))
            for part, size in zip(parts, sizes, strict=True)
        ]
    return np.concatenate(parts, axis)


def pad(value: Value, fill: Value, axis: int, low: int, high: int, gap: int = 0) -> Value:
    """`fill` is a scalar. It goes `gap` times between elements. A negative margin cuts."""

    def margin(shape: Sequence[int], at: int, size: int) -> Value:
        return broadcast(fill, (*shape[:at], max(size, 0), *shape[at + 1 :]))

    if gap and (size := value.shape[axis]) > 1:
        before, after = value.shape[:axis], value.shape[axis + 1 :]
        column = reshape(value, (*before, size, 1, *after))
        spaced = concatenate([column, margin(column.shape, axis + 1, gap)], axis + 1)
        value = sliced(reshape(spaced, (*before, size * (gap + 1), *after)), axis, slice(-gap))
    ends = margin(value.shape, axis, low), margin(value.shape, axis, high)
    value = concatenate([ends[0], value, ends[1]], axis)
    return sliced(value, axis, slice(max(-low, 0), value.shape[axis] - max(-high, 0)))
