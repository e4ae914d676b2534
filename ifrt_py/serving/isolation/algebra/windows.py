"""Pooling, cumulative sums and convolutions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.algebra.products import as_factors
from ifrt_py.serving.isolation.algebra.reductions import changes_nothing, mingle, neutral_of
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import (
    Constant,
    DType,
    Symbolic,
    Value,
    of_terms,
    spell,
)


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


def slide(kind: str, value: Value, windows: dict[int, Window]) -> Symbolic:
    """Reduces each window. The kind "weighted" is a convolution, in which places matter."""
    value = spell(value, windows if isinstance(value, Constant) else ())
    shape = [windows[a].count(size) if a in windows else size for a, size in enumerate(value.shape)]
    if 0 in shape or 0 in value.shape:
        return of_terms(shape, value.dtype, terms.symbol(kind), ())
    own = value.along([axis for axis in windows if axis not in value.folded])
    if kind == "weighted":
        hashes = as_factors(kind, of_terms(value.shape, value.dtype, own, ()))
    else:
        idle = changes_nothing(kind, of_terms(value.shape, value.dtype, own, ()), None)
        hashes = np.where(idle, terms.ZERO, terms.hashed(kind, own))
    for axis, window in windows.items():
        if axis in value.folded:
            hashes = hashes * terms.hashed((window, value.shape[axis]))
        else:
            run.current().note_picking(value, axis)
            run.current().has_crossed = True
            run.current().has_stride |= window.stride > 1
            hashes = _window_sums(hashes, axis, window, ordered=kind == "weighted")
    neutral = terms.of_numbers(neutral_of(kind, value.dtype))
    result = np.where(hashes == 0, neutral, terms.symbol(kind, hashes))
    return of_terms(shape, value.dtype, result, value.folded)


def _window_sums(hashes: Terms, axis: int, window: Window, *, ordered: bool) -> Terms:
    lines = np.moveaxis(hashes, axis, 0)
    starts = np.arange(window.count(len(lines))) * window.stride - window.low
    if window.dilation == window.spread == 1:
        # Each tap weighs `base` times the one before, so one cumulative sum gives all windows.
        base = int(terms.hashed(("tap", axis))) if ordered else 1
        weights = _powers(base, np.arange(len(lines)), lines.ndim)
        back = _powers(pow(base, -1, 2**64), starts + window.low, lines.ndim)
        back *= np.uint64(pow(base, window.low, 2**64))
        sums = np.concatenate([np.zeros_like(lines[:1]), (lines * weights).cumsum(0)])
        ends = (np.clip(starts + offset, 0, len(lines)) for offset in (window.size, 0))
        return np.asarray(np.moveaxis((sums[next(ends)] - sums[next(ends)]) * back, 0, axis))
    total = np.zeros((len(starts), *lines.shape[1:]), np.uint64)
    for tap in range(window.size):
        places, between = np.divmod(starts + tap * window.dilation, window.spread)
        inside = (between == 0) & (places >= 0) & (places < len(lines))
        total[inside] += lines[places[inside]] * terms.hashed(("tap", axis, tap * ordered))
    return np.moveaxis(total, 0, axis)


def _powers(base: int, exponents: Any, rank: int) -> Terms:
    """Along the first of `rank` axes. They wrap round, as all hashes do."""
    return np.power(np.uint64(base), exponents.astype(np.uint64)).reshape(-1, *[1] * (rank - 1))  # type: ignore[no-any-return]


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


def running_sum(value: Value, axis: int, *, backwards: bool, skipped: int = 0) -> Symbolic:
    """Of each element with those before it, but for the `skipped` that are nearest."""
    size = value.shape[axis]
    low, high = (size - 1 + skipped, -skipped)[:: -1 if backwards else 1]
    return slide("add", value, {axis: Window(size, 1, low, high)})
