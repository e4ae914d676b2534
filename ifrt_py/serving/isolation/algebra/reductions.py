"""Operations that take in many elements for each that they give.

Each adds up hashes of its elements, and leaves out those that change nothing, such as the zeros of
a sum. So its result is the same with padding as without exactly when the padding is such elements.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.algebra.elementwise import MAX_WORKED_OUT
from ifrt_py.serving.isolation.algebra.movement import placed
from ifrt_py.serving.isolation.terms import Flags, Terms
from ifrt_py.serving.isolation.values import (
    Constant,
    DType,
    Symbolic,
    Value,
    aligned,
    constant,
    is_real,
    of_terms,
    spell,
)

_REDUCERS: dict[str, Any] = {
    "add": np.add,
    "and": np.bitwise_and,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "or": np.bitwise_or,
}


class Window(NamedTuple):
    """How a window moves along one axis. `spread` puts the input's elements that far apart."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    dilation: int = 1
    spread: int = 1

    def count(self, length: int) -> int:
        padded = max((length - 1) * self.spread + 1, 0) + self.low + self.high
        return max((padded - (self.size - 1) * self.dilation - 1) // self.stride + 1, 0)


def neutral_of(kind: str, dtype: DType) -> float:
    """The element that changes nothing in a reduction of this kind."""
    if kind not in ("maximum", "minimum"):
        return float(kind in ("multiply", "and"))
    if dtype.kind in "iu":
        return float(np.iinfo(dtype).min if kind == "maximum" else np.iinfo(dtype).max)
    if dtype.kind == "b":
        return float(kind == "minimum")
    return -math.inf if kind == "maximum" else math.inf


def reduce(kind: str, value: Value, axes: Collection[int], *beside: Value) -> Value:
    """Keeps the axes, at the size 1. `kind` is in `_REDUCERS`, or names any other reduction.

    `beside` are arrays that go along with `value`, as the indices of an argmax do.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
    reducer = _REDUCERS.get(kind) if is_real(value.dtype) and not beside else None
    if 0 in value.shape:
        return placed(constant(np.array(neutral_of(kind, value.dtype), value.dtype)), shape, ())
    if reducer and isinstance(value, Constant) and value.data.size <= MAX_WORKED_OUT:
        return Constant(shape, _reduced(reducer, value.data, value.shape, axes, value.dtype))
    parts = aligned([value, *beside])
    own, axes = parts[0].terms, tuple(axes)
    hashes = terms.hashed(kind, *(part.terms for part in parts))
    if parts[0].has_numbers or run.current().has_masked:
        hashes = np.where(_changes_nothing(kind, parts[0], axes), terms.ZERO, hashes)
    repeats = math.prod(value.shape[axis] for axis in axes if hashes.shape[axis] == 1)
    result = terms.symbol(kind, hashes.sum(axes, keepdims=True) * np.uint64(repeats))
    if reducer and parts[0].has_numbers:
        is_symbol = terms.is_symbol(own)
        numbers = np.where(is_symbol, 0, terms.numbers(own)).astype(value.dtype)
        made = terms.of_numbers(_reduced(reducer, numbers, value.shape, axes, value.dtype))
        result = np.where(is_symbol.any(axes, keepdims=True) & (made != terms.NAN), result, made)
    return of_terms(shape, value.dtype, result, frozenset().union(*(p.folded for p in parts)))


def _reduced(reducer: Any, data: Any, shape: Sequence[int], axes: Any, dtype: DType) -> Any:
    full = [size if axis in axes else data.shape[axis] for axis, size in enumerate(shape)]
    # In float64 the order of a sum, which padding changes, is lost in the rounding to `dtype`.
    wide = dtype if dtype.kind in "biu" else np.float64
    return reducer.reduce(np.broadcast_to(data, full), tuple(axes), wide, None, True).astype(dtype)


def _changes_nothing(kind: str, value: Symbolic, axes: tuple[int, ...] | None) -> Flags:
    """Which elements can be left out of a reduction over `axes`, or over a window."""
    own, numbers = value.terms, terms.numbers(value.terms)
    if kind not in _REDUCERS or (kind == "and" and value.dtype != bool):
        return np.zeros(own.shape, bool)
    idle = numbers == neutral_of(kind, value.dtype)
    if kind == "maximum" and axes is not None:
        positive = terms.has_mark(own, terms.NOT_NEGATIVE).any(axes, keepdims=True)
        idle = idle | (positive & (numbers <= 0))
    if kind in ("maximum", "minimum") and run.current().masks:
        masked = terms.is_masked(own) if kind == "maximum" else numbers >= -terms.MASK_VALUE
        idle = idle | (masked & ~masked.all(axes, keepdims=True))
    return np.asarray(idle)


def mingle(label: object, value: Value, axes: Collection[int]) -> Symbolic:
    """Keeps the axes, at the size 1, for an operation in which order and count matter."""
    (value,) = aligned([value], but=axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
    own = value.terms
    for axis in set(axes).intersection(value.spelled):
        places = terms.positions(own.shape[axis], axis, own.ndim)
        own = terms.hashed("mingled", own, places).sum(axis, keepdims=True)
    sizes = [value.shape[axis] for axis in sorted(axes) if value.shape[axis] != 1]
    return of_terms(shape, value.dtype, terms.symbol((label, sizes), own), value.folded)


def spread(value: Value, shape: Sequence[int], dtype: DType | None = None) -> Symbolic:
    """Grows each axis of size 1 to its size in `shape`, with different elements along it."""
    value = spell(value)
    grown = [axis for axis, size in enumerate(value.shape) if size != shape[axis]]
    return of_terms(shape, dtype or value.dtype, value.terms, [*value.folded, *grown])


def contract(
    left: Value,
    right: Value,
    batch: tuple[Sequence[int], Sequence[int]],
    summed: tuple[Sequence[int], Sequence[int]],
    dtype: DType,
) -> Value:
    """A product whose axes are `batch`, then the rest of `left`, then the rest of `right`."""
    sides, ranks = (left, right), (len(left.shape), len(right.shape))
    labels = [list(range(ranks[0])), list(range(ranks[0], sum(ranks)))]
    pairs = list(zip((*batch[0], *summed[0]), (*batch[1], *summed[1]), strict=True))
    for own, other in pairs:
        labels[1][other] = own
        if left.shape[own] != right.shape[other]:
            raise ValueError(f"{left.shape} and {right.shape} cannot be multiplied")
    kept = [*batch[0]]
    for side in (0, 1):
        kept += [n for a, n in enumerate(labels[side]) if a not in (*batch[side], *summed[side])]
    sizes = dict(zip((*labels[0], *labels[1]), (*left.shape, *right.shape), strict=True))
    shape = [sizes[label] for label in kept]
    are_known = isinstance(left, Constant) and isinstance(right, Constant)
    if are_known and math.prod(sizes.values()) <= MAX_WORKED_OUT and is_real(dtype):
        first, second = (side.whole.astype(np.float64) for side in sides)  # type: ignore[union-attr]
        return constant(np.einsum(first, labels[0], second, labels[1], kept).astype(dtype))

    def spelled(side: Value) -> list[int]:
        if isinstance(side, Symbolic):
            return side.spelled
        return list(range(len(side.shape))) if side.holds_positions else []

    shared = {labels[side][axis] for side in (0, 1) for axis in spelled(sides[side])}
    parts = [
        spell(sides[side], [a for a, label in enumerate(labels[side]) if label in shared])
        for side in (0, 1)
    ]
    factors = [_as_factors(side, part) for side, part in enumerate(parts)]
    repeats = math.prod(
        left.shape[own]
        for own, other in zip(*summed, strict=True)
        if factors[0].shape[own] == factors[1].shape[other] == 1
    )
    total = np.einsum(factors[0], labels[0], factors[1], labels[1], kept) * np.uint64(repeats)
    result = np.where(total == 0, terms.ZERO, terms.symbol("product", total))
    if any(part.has_numbers for part in parts) and run.current().masks:
        spoilt = [~terms.is_symbol(p.terms) & ~np.isfinite(terms.numbers(p.terms)) for p in parts]
        for side in (side for side in (0, 1) if spoilt[side].any()):
            other = np.ones(factors[1 - side].shape, bool)
            reached = np.einsum(spoilt[side], labels[side], other, labels[1 - side], kept)
            result = np.where(reached, terms.NAN, result)
    folded = {labels[side][axis] for side in (0, 1) for axis in parts[side].folded}
    return of_terms(shape, dtype, result, [a for a, label in enumerate(kept) if label in folded])


def _as_factors(label: object, value: Symbolic) -> Terms:
    """Hashes, of which that of a zero is 0 if it takes the other factor with it."""
    hashes, current = terms.hashed(label, value.terms), run.current()
    if value.has_numbers and (current.masks or value.dtype.kind in "biu"):
        current.has_masked |= bool((is_zero := value.terms == terms.ZERO).any())
        return np.where(is_zero, terms.ZERO, hashes)
    return hashes


def slide(kind: str, value: Value, windows: dict[int, Window]) -> Symbolic:
    """Reduces each window. The kind "weighted" is a convolution, in which places matter."""
    value = spell(value, windows if isinstance(value, Constant) else ())
    shape = [windows[a].count(size) if a in windows else size for a, size in enumerate(value.shape)]
    if 0 in shape or 0 in value.shape:
        return of_terms(shape, value.dtype, terms.symbol(kind), ())
    own = value.along([axis for axis in windows if axis not in value.folded])
    if kind == "weighted":
        hashes = _as_factors(kind, of_terms(value.shape, value.dtype, own, ()))
    else:
        idle = _changes_nothing(kind, of_terms(value.shape, value.dtype, own, ()), None)
        hashes = np.where(idle, terms.ZERO, terms.hashed(kind, own))
    for axis, window in windows.items():
        if axis in value.folded:
            hashes = hashes * terms.hashed((window, value.shape[axis]))
        else:
            run.current().has_stride |= window.stride > 1
            hashes = _window_sums(hashes, axis, window, ordered=kind == "weighted")
    neutral = terms.of_numbers(neutral_of(kind, value.dtype))
    result = np.where(hashes == 0, neutral, terms.symbol(kind, hashes))
    return of_terms(shape, value.dtype, result, value.folded)


def _window_sums(hashes: Terms, axis: int, window: Window, *, ordered: bool) -> Terms:
    lines = np.moveaxis(hashes, axis, 0)
    starts = np.arange(window.count(len(lines))) * window.stride - window.low
    if not ordered and window.dilation == window.spread == 1:  # as in a cumulative sum
        sums = np.concatenate([np.zeros_like(lines[:1]), lines.cumsum(0)])
        ends = (np.clip(starts + offset, 0, len(lines)) for offset in (window.size, 0))
        return np.moveaxis(sums[next(ends)] - sums[next(ends)], 0, axis)
    total = np.zeros((len(starts), *lines.shape[1:]), np.uint64)
    for tap in range(window.size):
        places, between = np.divmod(starts + tap * window.dilation, window.spread)
        inside = (between == 0) & (places >= 0) & (places < len(lines))
        total[inside] += lines[places[inside]] * terms.hashed(("tap", axis, tap * ordered))
    return np.moveaxis(total, 0, axis)


def convolve(value: Value, kernel: Value, windows: Sequence[Window], dtype: DType) -> Value:
    """Both have the axes of ONNX: rows or output features, input features, and then space."""
    rank = len(value.shape)
    value = spell(value, range(rank) if isinstance(value, Constant) else ())
    features = mingle("features", value, [1])
    if value.has_numbers:
        is_zero = (value.terms == terms.ZERO).all(1, keepdims=True)
        features.terms = np.where(is_zero, terms.ZERO, features.terms)
    patches = slide("weighted", features, dict(enumerate(windows, 2)))
    weights = mingle("kernel", kernel, range(1, rank)).terms.swapaxes(0, 1)
    own = terms.symbol("convolution", patches.terms, weights)
    own = np.where(patches.terms == terms.ZERO, terms.ZERO, own)
    shape = (value.shape[0], kernel.shape[0], *patches.shape[2:])
    return of_terms(shape, dtype, own, [1, *patches.folded])


def accumulate(label: object, value: Value, axis: int, *, backwards: bool = False) -> Symbolic:
    """A recurrence: each element takes in those before it on the axis, in their order."""
    value = spell(value, [axis] if isinstance(value, Constant) else ())
    if axis in value.folded:
        own = terms.symbol((label, backwards and value.shape[axis]), value.terms)
        return of_terms(value.shape, value.dtype, own, value.folded)
    own = np.flip(value.along([axis]), axis) if backwards else value.along([axis])
    own = terms.hashed(label, own, terms.positions(own.shape[axis], axis, own.ndim)).cumsum(axis)
    own = terms.symbol(label, np.flip(own, axis) if backwards else own)
    return of_terms(value.shape, value.dtype, own, value.folded)


def keeping(
    label: object,
    operands: Sequence[Value],
    axes: Collection[int],
    shape: Sequence[int],
    dtype: DType,
) -> Symbolic:
    """Any operation that treats `axes` apart, which are in the same place in all its arrays."""
    own = terms.symbol(label).reshape([1] * len(shape))
    for operand in operands:
        kept = [a for a in axes if a < len(operand.shape) and operand.shape[a] == shape[a]]
        rest = [axis for axis in range(len(operand.shape)) if axis not in kept]
        part = mingle(label, operand, rest).terms
        own = terms.symbol(
            label, own, part.reshape([part.shape[a] if a in kept else 1 for a in range(len(shape))])
        )
    return of_terms(shape, dtype, own, range(len(shape)))
