"""Gathers, scatters and slices at indices that are known only when the program runs."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ifrt_py.testing.opinfos.core import (
    EACH_WIDTH,
    EXACT,
    MATRICES,
    PAST_16_BITS,
    SOME_EDGES,
    SUMS,
    Large,
    Maker,
    OpInfo,
    Sample,
)

SCATTERED = ("float32", "float64", "int32", "uint8")


def from_the_end(make: Maker, count: int, length: int) -> Any:
    """Indices that are all different. Half are the very last, where a narrow index has wrapped."""
    last = length - 1 - np.arange(count // 2)
    others = np.linspace(0, last[-1] - 1, count - len(last)).astype(int)
    return np.concatenate([last, others])[np.argsort(make.indices(count, below=2**30))].astype(
        np.int32
    )


def lookups(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("rows", make(5, 3), make.indices(2, 4, below=5), axis=0)
    yield Sample("columns", make(2, 5), make.indices(3, below=5), axis=1)
    yield Sample("one", make(5), make.indices(below=5), axis=0)
    yield Sample("none", make(5, 2), make.indices(0, below=5), axis=0)
    yield Large(
        "table", SOME_EDGES, lambda make, n: (make(n, 3), from_the_end(make, 33, n), {"axis": 0})
    )
    yield Large(
        "indices", SOME_EDGES, lambda make, n: (make(300), make.indices(n, below=300), {"axis": 0})
    )
    yield Large(
        "rows", SOME_EDGES, lambda make, n: (make(3, n), np.array([2, 0, 2], np.int32), {"axis": 0})
    )
    yield Large(
        "columns", MATRICES, lambda make, m, n: (make(m, n), from_the_end(make, 17, n), {"axis": 1})
    )


def windows(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("inside", make(7, 2), make(3, 2), np.array(2, np.int32))
    yield Sample("clamped", make(7, 2), make(3, 2), np.array(6, np.int32))
    yield Large(
        "start", SOME_EDGES, lambda make, n: (make(n + 9, 3), make(5, 3), np.array(n, np.int32))
    )
    yield Large(
        "window", SOME_EDGES, lambda make, n: (make(n + 9, 3), make(n, 3), np.array(7, np.int32))
    )


def clamped(x: Any, window: Any, start: Any) -> slice:
    first = min(start, len(x) - len(window))
    return slice(first, first + len(window))


def update_window(x: Any, window: Any, start: Any) -> Any:
    result = x.copy()
    result[clamped(x, window, start)] = window
    return result


def distinct_updates(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("rows", make(5, 3), np.array([3, 0], np.int32), make(2, 3))
    yield Sample("out_of_bounds", make(4), np.array([9, 1, 4], np.int32), make(3))
    yield Sample("none", make(4), make.indices(0, below=4), make(0))
    yield Large(
        "table", SOME_EDGES, lambda make, n: (make(n, 3), from_the_end(make, 33, n), make(33, 3))
    )
    yield Large(
        "rows",
        SOME_EDGES[-2:],
        lambda make, n: (make(3, n), np.array([2, 0], np.int32), make(2, n)),
    )
    yield Large(
        "updates",
        [PAST_16_BITS],
        lambda make, n: (make(n + 9), from_the_end(make, n, n + 9), make(n)),
    )


def repeated_updates(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("repeats", make(4, 2), np.array([1, 3, 1, 1], np.int32), make(4, 2))
    yield from distinct_updates(make)
    yield Large(
        "repeats",
        (127, 256, 4097),
        lambda make, n: (make(n // 4), make.indices(n, below=n // 4), make(n)),
        SUMS,
    )


def scatter(method: str, combine: Callable[[Any, Any], Any]) -> OpInfo:
    def reference(x: Any, at: Any, updates: Any) -> Any:
        result = x.copy()
        for index, update in zip(at, updates, strict=True):
            if index < len(x):
                result[index] = combine(result[index], update)
        return result

    return OpInfo(
        f"scatter_{method}",
        lambda x, at, updates: getattr(x.at[at], method)(updates, mode="drop"),
        reference,
        SCATTERED,
        distinct_updates if method == "set" else repeated_updates,
    )


indexing_opinfos = [
    OpInfo(
        "dynamic_slice",
        lambda x, window, start: lax.dynamic_slice_in_dim(x, start, len(window)),
        lambda x, window, start: x[clamped(x, window, start)],
        EACH_WIDTH,
        windows,
        EXACT,
    ),
    OpInfo(
        "dynamic_update_slice",
        lambda x, window, start: lax.dynamic_update_slice_in_dim(x, window, start, 0),
        update_window,
        EACH_WIDTH,
        windows,
        EXACT,
    ),
    OpInfo(
        "gather_clamped",
        lambda x, at: jnp.take(x, at, axis=0, mode="clip"),
        lambda x, at: np.take(x, at, axis=0, mode="clip"),
        EACH_WIDTH,
        lambda make: [
            Sample("out_of_bounds", make(4, 2), np.array([9, 1, -3], np.int32)),
            Large(
                "out_of_bounds",
                SOME_EDGES,
                lambda make, n: (make(n, 2), make.indices(65, below=3 * n) - n),
            ),
        ],
        EXACT,
    ),
    OpInfo(
        "gather_points",
        lambda x, rows, columns: x[rows, columns],
        lambda x, rows, columns: x[rows, columns],
        EACH_WIDTH,
        lambda make: [
            Sample("pairs", make(4, 5), make.indices(6, below=4), make.indices(6, below=5)),
            Large(
                "pairs",
                MATRICES,
                lambda make, m, n: (
                    make(m, n),
                    make.indices(1025, below=m),
                    make.indices(1025, below=n),
                ),
            ),
        ],
        EXACT,
    ),
    OpInfo(
        "one_hot",
        lambda at: jax.nn.one_hot(at, 5),
        lambda at: np.eye(5)[at],
        ("int32", "uint8"),
        lambda make: [
            Sample("matrix", make(2, 3, low=0, high=4)),
            Large("vector", SOME_EDGES, lambda make, n: (make(n, low=0, high=4),)),
        ],
        EXACT,
    ),
    attrs.evolve(scatter("add", np.add), quick="large_repeats_4097"),
    scatter("max", np.maximum),
    scatter("min", np.minimum),
    scatter("multiply", np.multiply),
    scatter("set", lambda old, new: new),
    OpInfo(
        "searchsorted",
        jnp.searchsorted,
        np.searchsorted,
        ("float32", "int32"),
        lambda make: [
            Sample("vector", np.sort(make(9)), make(5)),
            Large("table", SOME_EDGES, lambda make, n: (np.sort(make(n)), make(257))),
        ],
    ),
    OpInfo("take", jnp.take, np.take, EACH_WIDTH, lookups, EXACT, quick="large_table_66563"),
    OpInfo(
        "take_along_axis",
        jnp.take_along_axis,
        np.take_along_axis,
        EACH_WIDTH,
        lambda make: [
            Sample("rows", make(3, 5), make.indices(3, 2, below=5), axis=1),
            Large(
                "rows",
                MATRICES,
                lambda make, m, n: (make(m, n), make.indices(m, 33, below=n), {"axis": 1}),
            ),
        ],
        EXACT,
    ),
]
