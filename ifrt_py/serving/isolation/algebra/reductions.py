"""Operations that take in many elements for each that they give.

Each adds up hashes of its elements, and leaves out those that change nothing, such as the zeros of
a sum. So its result is the same with padding as without exactly when the padding is such elements.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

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


def neutral_of(kind: str, dtype: DType) -> Any:
    """The element that changes nothing in a reduction of this kind."""
    if kind not in ("maximum", "minimum"):
        return float(kind in ("multiply", "and"))
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if kind == "maximum" else np.iinfo(dtype).max)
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
    run.current().has_crossed |= any(own.shape[axis] > 1 for axis in axes)
    hashes = terms.hashed(kind, *(part.terms for part in parts))
    if parts[0].has_numbers or run.current().has_masked:
        hashes = np.where(changes_nothing(kind, parts[0], axes), terms.ZERO, hashes)
    repeats = math.prod(value.shape[axis] for axis in axes if hashes.shape[axis] == 1)
    result = terms.symbol(kind, hashes.sum(axes, keepdims=True) * np.uint64(repeats))
    if reducer and repeats == 1:
        result = _where_single(own, hashes, axes, result)
    if kind == "maximum" and run.current().has_masked:
        # Subtracting such a maximum takes the mask away again, so that it hides nothing.
        result = np.where(
            terms.is_masked(own).all(axes, keepdims=True), result | terms.MASKED, result
        )
    if kind == "maximum" and run.current().masks and parts[0].has_numbers:
        is_mild = terms.is_masked(own) & (terms.numbers(own) > -terms.FAR)
        result = np.where(is_mild.any(axes, keepdims=True), result | terms.FLOORED, result)
    if reducer and parts[0].has_numbers:
        is_symbol = terms.is_symbol(own)
        numbers = np.where(is_symbol, 0, terms.numbers(own)).astype(value.dtype)
        made = terms.of_numbers(_reduced(reducer, numbers, value.shape, axes, value.dtype))
        result = np.where(is_symbol.any(axes, keepdims=True) & (made != terms.NAN), result, made)
    return of_terms(shape, value.dtype, result, frozenset().union(*(p.folded for p in parts)))


def _where_single(own: Terms, hashes: Terms, axes: tuple[int, ...], result: Terms) -> Terms:
    """Where only one element counts, the result is that element.

    From jax 0.12.2, a reduction over the size 1 is a reshape, and must equal its padded form.
    """
    counts = hashes != terms.ZERO
    if not (is_single := counts.sum(axes, keepdims=True) == 1).any():
        return result
    single = np.where(counts, own, terms.ZERO).sum(axes, keepdims=True)
    return np.where(is_single & terms.is_symbol(single), single, result)


def _reduced(reducer: Any, data: Any, shape: Sequence[int], axes: Any, dtype: DType) -> Any:
    full = [size if axis in axes else data.shape[axis] for axis, size in enumerate(shape)]
    # In float64 the order of a sum, which padding changes, is lost in the rounding to `dtype`.
    wide = dtype if dtype.kind in "biu" else np.float64
    return reducer.reduce(np.broadcast_to(data, full), tuple(axes), wide, None, True).astype(dtype)


def changes_nothing(kind: str, value: Symbolic, axes: tuple[int, ...] | None) -> Flags:
    """Which elements can be left out of a reduction over `axes`, or over a window."""
    own, numbers = value.terms, terms.numbers(value.terms)
    if kind not in _REDUCERS or (kind == "and" and value.dtype != bool):
        return np.zeros(own.shape, bool)
    idle = own == terms.of_numbers(neutral_of(kind, value.dtype))
    if kind == "maximum" and axes is not None:
        positive = terms.has_mark(own, terms.NOT_NEGATIVE).any(axes, keepdims=True)
        idle = idle | (positive & (numbers <= 0))
    if kind in ("maximum", "minimum") and run.current().masks:
        masked = numbers >= terms.FAR if kind == "minimum" else numbers <= -terms.FAR
        if kind == "maximum" and axes is not None:
            masked = terms.is_masked(own)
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


def keeping(
    label: object,
    operands: Sequence[Value],
    axes: Collection[int],
    shape: Sequence[int],
    dtype: DType,
) -> Symbolic:
    """Any operation that treats `axes` apart, which are in the same place in all its arrays."""
    sizes = [size for axis, size in enumerate(shape) if axis not in axes]
    own = terms.symbol((label, sizes)).reshape([1] * len(shape))
    for operand in operands:
        kept = [a for a in axes if a < len(operand.shape) and operand.shape[a] == shape[a]]
        rest = [axis for axis in range(len(operand.shape)) if axis not in kept]
        part = mingle(label, operand, rest).terms
        own = terms.symbol(
            label, own, part.reshape([part.shape[a] if a in kept else 1 for a in range(len(shape))])
        )
    return of_terms(shape, dtype, own, range(len(shape)))
