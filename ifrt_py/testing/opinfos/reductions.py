"""Reductions, scans and pooling."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from ifrt_py.testing.opinfos.core import (
    EVERY_EDGE,
    EXACT,
    FLOATS,
    INTEGERS,
    MATRICES,
    NUMBERS,
    PAST_16_BITS,
    SOME_EDGES,
    SUMS,
    WIDE_FLOATS,
    Large,
    Maker,
    OpInfo,
    Sample,
    Samples,
    Size,
    also,
    calls,
)

USUAL = ("float32", "float64", "bfloat16", "int32", "uint8")


def along_one_axis(make: Maker) -> Iterator[Sample]:
    yield Sample("rows", make(3, 5, low=-2, high=2), axis=1)
    yield Sample("no_rows", make(0, 4), axis=1)
    if make.is_float:
        rows = [[1, np.nan, 2], [1, np.inf, 2], [-np.inf, 0.5, 2]]
        yield Sample("extremes", make.of(rows), axis=1)


def along_axes(make: Maker) -> Iterator[Sample]:
    yield from along_one_axis(make)
    yield Sample("outer_axes", make(2, 3, 2, low=-2, high=2), axis=(0, 2))
    yield Sample("scalar", make(), axis=None)


def also_of_nothing(make: Maker) -> Iterator[Sample]:
    yield from along_axes(make)
    yield Sample("of_nothing", make(3, 0), axis=1)


def with_ties(make: Maker) -> Iterator[Sample]:
    yield from along_one_axis(make)
    yield Sample("ties", make.of([[1, 3], [3, 1], [3, 1], [1, 3]]), axis=0)


def terms(make: Maker, length: int) -> Any:
    return make.terms(5, length, depth=length)


def one_sided(make: Maker, length: int) -> Any:
    """Rows whose sums keep growing, so that a narrow accumulator stalls or overflows."""
    return make(3, length, low=0, high=100 if make.is_integer else 0.5)


def peaks(make: Maker, length: int) -> Any:
    """Rows in which one element decides the result: the last, the middle or the first one."""
    if make.dtype.kind == "b":
        return lone_flags(make, length)
    rows = make(7, length, low=1, high=3)
    rows[0, -1] = rows[1, length // 2] = rows[2, 0] = 12
    rows[3, -1] = 0
    rows[4, [length // 3, -1]] = 12  # A tie between tiles.
    if make.dtype.kind != "u":
        rows[5] = -rows[5]  # Padding with zeros would win here, and in the last row's minimum.
    return rows


def peaks_and_nan(make: Maker, length: int) -> Any:
    rows = peaks(make, length)
    if make.is_float:
        rows[2, length // 3] = np.nan
    return rows


def lone_flags(make: Maker, length: int) -> Any:
    """Rows of zeros with at most a single one, and the same rows inverted."""
    rows = np.zeros((4, length), bool)
    rows[0, -1] = rows[1, length // 2] = rows[2, 0] = True
    return make.of(np.concatenate([rows, ~rows]))


def factors(make: Maker, length: int) -> Any:
    """Rows whose products are exact in any order."""
    rows = np.where(make.mask(3, length) | (make.dtype.kind == "u"), 1, -1)
    rows[:, [0, length // 2, -1]] *= [2, 3, 5]
    return make.of(rows)


def long_axes(
    small: Samples,
    rows: Callable[[Maker, int], Any],
    lengths: Sequence[Size] = SOME_EDGES,
    slack: float | None = None,
) -> Samples:
    """Adds long `rows`, the same as columns, and more short rows than a 16-bit index counts."""
    return also(
        small,
        Large("rows", lengths, lambda make, n: (rows(make, n), {"axis": 1}), slack),
        Large(
            "columns", lengths[-2:], lambda make, n: (rows(make, n).T.copy(), {"axis": 0}), slack
        ),
        Large("many_rows", [PAST_16_BITS], lambda make, n: (make(n, 3, low=0), {"axis": 1})),
    )


# A running fold is one window as long as its row, which costs some backends the length squared.
RUNNING = (127, 256, 1025, 4097)
flags = long_axes(also_of_nothing, lone_flags)
ranked = long_axes(with_ties, peaks_and_nan)
extrema = also(
    long_axes(along_axes, peaks),
    Large("nan", (127, 256, 4097), lambda make, n: (peaks_and_nan(make, n), {"axis": 1})),
    dtypes=FLOATS,
)
running_extrema = long_axes(along_one_axis, peaks_and_nan, RUNNING)
moments = long_axes(along_axes, peaks, slack=SUMS)
norms = long_axes(along_one_axis, peaks, slack=SUMS)
sums = also(
    long_axes(also_of_nothing, terms, EVERY_EDGE, SUMS),
    Large("one_sided", SOME_EDGES, lambda make, n: (one_sided(make, n), {"axis": 1}), SUMS),
    Large("whole", MATRICES, lambda make, m, n: (make.terms(m, n, depth=m * n),), SUMS),
    Large(
        "outer_axes",
        MATRICES,
        lambda make, m, n: (make.terms(m, 3, n, depth=m * n), {"axis": (0, 2)}),
        SUMS,
    ),
)
finite_rows = long_axes(
    calls(rows=((3, 5), {"axis": 1}), columns=((4, 2), {"axis": 0})), peaks, slack=SUMS
)


def running_sums(make: Maker) -> Iterable[Sample | Large]:
    # The specification lets a bfloat16 window add in bfloat16, so a long one has no right answer.
    is_narrow = make.dtype.name == "bfloat16"
    return (along_one_axis if is_narrow else long_axes(along_one_axis, terms, RUNNING, SUMS))(make)


pools = calls(
    Large(
        "image",
        MATRICES,
        lambda make, m, n: (
            make(m, n),
            {"window": (3, 2), "strides": (2, 1), "padding": ((1, 1), (0, 1))},
        ),
    ),
    Large(
        "window",
        [17],
        lambda make, n: (
            make.terms(40, 70, depth=n * n),
            {"window": (n, n), "strides": (5, 3), "padding": ((0, 0), (0, 0))},
        ),
    ),
    strided=((6, 7), {"window": (2, 3), "strides": (2, 2), "padding": ((0, 0), (0, 0))}),
    padded=((4, 5), {"window": (3, 3), "strides": (1, 2), "padding": ((1, 1), (2, 0))}),
)


def pool(combine: Callable[..., Any], identity: float) -> Callable[..., Any]:
    return lambda x, window, strides, padding: lax.reduce_window(
        x, np.array(identity, x.dtype), combine, window, strides, padding
    )


def pool_reference(fold: Callable[..., Any], identity: float) -> Callable[..., Any]:
    def reference(x: Any, window: Any, strides: Any, padding: Any) -> Any:
        windows = sliding_window_view(np.pad(x, padding, constant_values=identity), window)
        return fold(windows[:: strides[0], :: strides[1]], axis=(2, 3))

    return reference


def max_pool_gradient(x: Any, upstream: Any) -> Any:
    _, pull_back = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, (3,), (1,), "VALID"), x)
    return pull_back(upstream)[0]


def max_pool_gradient_reference(x: Any, upstream: Any) -> Any:
    winners = sliding_window_view(x, 3).argmax(1) + np.arange(len(upstream))
    return np.bincount(winners, upstream, len(x))


reduction_opinfos = [
    OpInfo("all", jnp.all, np.all, ("bool", "int32"), flags),
    OpInfo("any", jnp.any, np.any, ("bool", "int32"), flags),
    OpInfo("argmax", jnp.argmax, np.argmax, USUAL, ranked, quick="large_rows_66563"),
    OpInfo("argmin", jnp.argmin, np.argmin, USUAL, ranked),
    OpInfo(
        "count_nonzero",
        jnp.count_nonzero,
        np.count_nonzero,
        ("int32", "bool"),
        long_axes(along_axes, lone_flags),
    ),
    OpInfo("cummax", lax.cummax, np.maximum.accumulate, USUAL, running_extrema, EXACT),
    OpInfo("cummin", lax.cummin, np.minimum.accumulate, USUAL, running_extrema, EXACT),
    OpInfo("cumprod", jnp.cumprod, np.cumprod, USUAL, long_axes(along_one_axis, factors, RUNNING)),
    OpInfo("cumsum", jnp.cumsum, np.cumsum, USUAL, running_sums, slack=2),
    OpInfo("log_softmax", jax.nn.log_softmax, special.log_softmax, FLOATS, finite_rows),
    OpInfo("logsumexp", jax.nn.logsumexp, special.logsumexp, WIDE_FLOATS, norms),
    OpInfo(
        "max_pool", pool(lax.max, -np.inf), pool_reference(np.max, -np.inf), FLOATS, pools, EXACT
    ),
    OpInfo(
        "max_pool_gradient",
        max_pool_gradient,
        max_pool_gradient_reference,
        WIDE_FLOATS,
        lambda make: [
            Sample("overlapping", make.distinct(9), make(7)),
            Large("overlapping", SOME_EDGES, lambda make, n: (make.distinct(n), make(n - 2))),
        ],
    ),
    OpInfo("mean", jnp.mean, np.mean, FLOATS, moments),
    OpInfo("min_pool", pool(lax.min, np.inf), pool_reference(np.min, np.inf), FLOATS, pools, EXACT),
    OpInfo("norm", jnp.linalg.norm, np.linalg.norm, WIDE_FLOATS, norms),
    OpInfo("prod", jnp.prod, np.prod, USUAL, long_axes(also_of_nothing, factors)),
    OpInfo("reduce_max", jnp.max, np.max, (*USUAL, "float16", "bool"), extrema, EXACT),
    OpInfo("reduce_min", jnp.min, np.min, (*USUAL, "float16", "bool"), extrema, EXACT),
    OpInfo(
        "reduce_xor",
        jnp.bitwise_xor.reduce,
        np.bitwise_xor.reduce,
        INTEGERS,
        long_axes(along_one_axis, lambda make, n: make.any_bits(3, n)),
    ),
    OpInfo("softmax", jax.nn.softmax, special.softmax, FLOATS, finite_rows),
    OpInfo("sum", jnp.sum, np.sum, NUMBERS, sums, quick="large_rows_65537"),
    OpInfo("sum_pool", pool(lax.add, 0), pool_reference(np.sum, 0), (*WIDE_FLOATS, "int32"), pools),
    OpInfo("var", jnp.var, np.var, FLOATS, moments),
]
