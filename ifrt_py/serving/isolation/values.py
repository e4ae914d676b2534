"""The arrays of a symbolic run.

They are stored compactly: an axis along which nothing changes has the size 1. Only the axes under
test are spelled out, so a run's cost hardly depends on how wide the model is.
"""

import contextvars
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ifrt_py.core.array import HostArray
from ifrt_py.serving.isolation import terms
from ifrt_py.serving.isolation.terms import Terms

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

WIDE: contextvars.ContextVar[Collection[int]] = contextvars.ContextVar("ifrt wide", default=())
"""The sizes of axes that are long and not under test, which no mask need spell out."""


@attrs.define(eq=False, slots=False)
class Symbolic:
    """An array that depends on something unknown.

    Attributes:
        folded: The axes on which one symbol stands for a run of different elements, such as the
            features of a token. On any other axis that `terms` lacks, the elements are equal.
    """

    shape: Shape
    dtype: DType
    terms: Terms
    folded: frozenset[int] = frozenset()

    @property
    def spelled(self) -> list[int]:
        """The axes with a term for each element."""
        return [axis for axis, size in enumerate(self.terms.shape) if size != 1]

    @functools.cached_property
    def has_numbers(self) -> bool:
        return not terms.is_symbol(self.terms).all()

    def along(self, axes: Collection[int]) -> Terms:
        """The terms, at their full size on `axes`."""
        own = spell(self, axes).terms
        full = tuple(self.shape[a] if a in axes else size for a, size in enumerate(own.shape))
        return own if full == own.shape else np.broadcast_to(own, full)


@attrs.define(eq=False)
class Constant:
    """An array that is known.

    Attributes:
        name: Stands for `data`, so that a large weight need not be hashed.
    """

    shape: Shape
    data: HostArray
    name: str | None = None
    forms: dict[tuple[int, ...], Symbolic] = attrs.Factory(dict)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def whole(self) -> HostArray:
        data = self.data
        return data if data.shape == self.shape else np.broadcast_to(data, self.shape)

    @property
    def spelled(self) -> list[int]:
        """If it may be indices or a mask, the axes along which its single elements matter."""
        data, wide = self.data, WIDE.get()
        axes = [axis for axis, size in enumerate(data.shape) if size > 1 and size not in wide]
        if self.dtype.char in "?ilIL":
            return axes
        is_grid = self.name is None and len(axes) > 1 and self.dtype.kind in "fV"
        return axes if is_grid and _has_two_values(data) else []


Value: TypeAlias = Symbolic | Constant


def constant(data: Any, name: str | None = None) -> Constant:
    array = np.asarray(data)
    return Constant(array.shape, array, name)


def filled(shape: Sequence[int], value: Any, dtype: DType) -> Constant:
    return Constant(tuple(shape), np.full([min(size, 1) for size in shape], value, dtype))


def iota(shape: Sequence[int], axis: int, dtype: Any = np.int64) -> Constant:
    return Constant(tuple(shape), terms.positions(shape[axis], axis, len(shape)).astype(dtype))


def unknown(label: object, shape: Sequence[int], dtype: DType) -> Symbolic:
    """An array of which nothing is known, but that it equals the others with this label."""
    return of_terms(shape, dtype, terms.symbol(label).reshape([1] * len(shape)), range(len(shape)))


def of_terms(shape: Sequence[int], dtype: DType, own: Terms, folded: Iterable[int]) -> Symbolic:
    """Of `folded`, only the axes that `own` leaves out count."""
    if 0 in shape:
        return Symbolic(tuple(shape), dtype, np.zeros([min(size, 1) for size in shape], np.uint64))
    kept = frozenset([axis for axis in folded if own.shape[axis] == 1 < shape[axis]])
    return Symbolic(tuple(shape), dtype, own, kept)


def spell(value: Value, axes: Collection[int] = ()) -> Symbolic:
    """`value` with none of `axes` folded."""
    if isinstance(value, Constant):
        kept = tuple(axis for axis in sorted(axes) if value.data.shape[axis] > 1)
        if kept not in value.forms:
            value.forms[kept] = _as_terms(value, kept)
        return value.forms[kept]
    if value.folded.isdisjoint(axes):
        return value
    own = value.terms
    for axis in sorted(value.folded.intersection(axes)):
        own = terms.at(own, terms.positions(value.shape[axis], axis, own.ndim))
    return Symbolic(value.shape, value.dtype, own, value.folded.difference(axes))


def aligned(values: Sequence[Value], but: Collection[int] = ()) -> list[Symbolic]:
    """Arrays of one rank, each spelled out on the axes on which any is, apart from `but`."""
    axes = {axis for value in values for axis in value.spelled if axis not in but}
    return [spell(value, axes) for value in values]


def known(value: Value) -> HostArray | None:
    """All its elements, if none is a symbol."""
    if isinstance(value, Constant):
        return value.whole
    if terms.is_symbol(value.terms).any():
        return None
    return np.broadcast_to(terms.numbers(value.terms).astype(value.dtype), value.shape)


def is_real(dtype: DType) -> bool:
    """Whether its elements can be numbers of `terms`. The narrow floats' kind is "V"."""
    return dtype.kind in "biufV"


def _has_two_values(data: HostArray) -> bool:
    """As a mask of floats has. The first few tell for most weights."""
    return len(set(data.flat[:8])) <= 2 and len(np.unique(data)) == 2


def _as_terms(value: Constant, kept: tuple[int, ...]) -> Symbolic:
    """A run of equal elements is their number, and any other the hash of its bytes."""
    data, shape = value.data, value.shape
    rest = [axis for axis, size in enumerate(data.shape) if size > 1 and axis not in kept]
    compact = [1 if axis in rest else size for axis, size in enumerate(data.shape)]
    if not data.size or (not rest and is_real(data.dtype)):
        return of_terms(shape, data.dtype, terms.of_numbers(data if data.size else 0), ())
    if value.name is not None and not kept and data.flat[0] != data.flat[-1]:
        return of_terms(shape, data.dtype, terms.symbol(value.name).reshape(compact), rest)
    runs = np.moveaxis(data, kept, range(len(kept))).reshape(np.prod(compact, dtype=int), -1)
    contents = (repr(run.tolist()) if run.dtype.hasobject else run.tobytes() for run in runs)
    own = terms.symbol("data", np.array(list(map(hash, contents))).astype(np.uint64))
    if is_real(data.dtype):
        own = np.where((runs == runs[:, :1]).all(1), terms.of_numbers(runs[:, 0]), own)
    return of_terms(shape, data.dtype, own.reshape(compact), rest)
