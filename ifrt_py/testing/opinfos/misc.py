"""Conversions, selection, sorting and constants."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ifrt_py.testing.opinfos.core import (
    ALL,
    EACH_WIDTH,
    EVERY_EDGE,
    EXACT,
    FLOATS,
    MATRICES,
    PAST_16_BITS,
    REALS,
    SOME_EDGES,
    Large,
    Maker,
    OpInfo,
    Sample,
    also,
    calls,
    elementwise,
    operands,
)

SORTED = ("float32", "bfloat16", "int32", "uint8")
# The specification leaves open what a value that does not fit converts to.
fitting = elementwise((0, 100), extremes=False)


def convert(target: str, dtypes: tuple[str, ...] = (*REALS, "bool")) -> OpInfo:
    dtype = jnp.dtype(target)
    samples = elementwise((-4, 4)) if target in ("bool", "float32") else fitting
    if target in ("bfloat16", "float16"):  # Cutting bits off would pass within the tolerance.
        rounding = Large("rounding", [1025], operands((1, 100)), EXACT)
        samples = also(samples, rounding, dtypes=["float32"])
    if target == "int32":
        samples = also(
            samples, Large("far", [1025], operands((-2e9, 2e9))), dtypes=["float32", "int64"]
        )
    return OpInfo(
        f"convert_to_{target}",
        lambda x: lax.convert_element_type(x, dtype),
        lambda x: x.astype(dtype),
        tuple(source for source in dtypes if source != target),
        samples,
    )


def sequences(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("rows", make(3, 9), axis=1)
    yield Sample("ties", make.of([[2, 1], [1, 1], [2, 0], [1, 1], [0, 0]]), axis=0)
    yield Sample("empty", make(2, 0), axis=1)
    yield Sample("extremes", make.extremes(), axis=0)
    yield Large("rows", (127, 256, 1025), lambda make, n: (make(3, n), {"axis": 1}))
    yield Large(
        "ties", (33, 257), lambda make, n: (make.of(make.indices(n, 3, below=5)), {"axis": 0})
    )
    yield Large("many_rows", [PAST_16_BITS], lambda make, n: (make(n, 3), {"axis": 1}))
    if make.dtype == np.float32:  # Once is enough: some backends sort in quadratic time.
        yield Large("vector", [PAST_16_BITS], lambda make, n: (make(n), {"axis": 0}))


def best_last(make: Maker, length: int) -> Any:
    rows = make(2, length, low=1, high=99)
    rows[0, -1] = 100
    return rows


def rankings(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("rows", make.distinct(3, 8), k=3)
    yield Sample("ties", make.of([1, 3, 3, 0, 3, 1]), k=4)
    yield Sample("signs", make(12, low=-100, high=100), k=12)
    yield Large("rows", (127, 256, 1025), lambda make, n: (best_last(make, n), {"k": 5}))
    yield Large("k", (33, 257), lambda make, k: (best_last(make, 300), {"k": k}))
    if make.dtype == np.float32:
        yield Large(
            "vocabulary", [PAST_16_BITS], lambda make, n: (best_last(make, n)[0], {"k": 50})
        )


def top_k(x: Any, k: int) -> Any:
    indices = np.argsort(-x.astype(float), kind="stable")[..., :k]
    return np.take_along_axis(x, indices, -1), indices


def choices(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("matrix", make.mask(3, 4), make(3, 4), make(3, 4))
    yield Sample("scalar_condition", make.mask(), make(5), make(5))
    yield Sample("empty", make.mask(0), make(0), make(0))
    yield Large("vector", EVERY_EDGE, lambda make, n: (make.mask(n), make(n), make(n)))


def constants(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("short", make(1), value=make.extremes())
    yield Sample("long", make(1), value=make(120))
    yield Sample("splat", make(1), value=np.full(4, make()))
    yield Large("vector", SOME_EDGES, lambda make, n: (make(1), {"value": make(n)}))


misc_opinfos = [
    OpInfo(
        "argsort",
        jnp.argsort,
        lambda x, axis: np.argsort(x, axis, kind="stable"),
        SORTED,
        sequences,
    ),
    OpInfo(
        "bitcast",
        lambda x: lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}"),
        lambda x: x.view(f"u{x.itemsize}"),
        (*FLOATS, "int32"),
        elementwise((-4, 4), extremes=False),
        widen=False,
    ),
    OpInfo(
        "bitcast_to_bytes",
        lambda x: lax.bitcast_convert_type(x, np.uint8),
        lambda x: x[..., None].view(np.uint8),
        ("float32", "int64"),
        calls(Large("matrix", MATRICES, operands((-99, 99))), matrix=((2, 3),)),
        widen=False,
    ),
    OpInfo(
        "clamp",
        lax.clamp,
        lambda low, x, high: np.minimum(np.maximum(x, low), high),
        REALS,
        elementwise((-2, 1), (-4, 4), (1, 3)),
        EXACT,
    ),
    OpInfo(
        "constant",
        lambda x, value: jnp.concatenate([x, value]),
        lambda x, value: np.concatenate([x, value.astype(x.dtype)]),
        ALL,
        constants,
        EXACT,
    ),
    convert("bfloat16"),
    convert("bool"),
    convert("complex64", ("float32", "int32")),
    convert("float16", ("float32", "int32")),
    convert("float32"),
    convert("int32"),
    convert("uint8"),
    OpInfo(
        "iota",
        lambda x, axis: lax.broadcasted_iota(x.dtype, x.shape, axis),
        lambda x, axis: np.indices(x.shape)[axis],
        REALS,
        also(
            calls(
                columns=((3, 4), {"axis": 1}), rows=((3, 2), {"axis": 0}), empty=((0,), {"axis": 0})
            ),
            Large("vector", SOME_EDGES, lambda make, n: (make(n), {"axis": 0})),
            Large("rows", MATRICES, lambda make, m, n: (make(m, n), {"axis": 0})),
            dtypes=["float32", "int32", "int64"],
        ),
        EXACT,
    ),
    OpInfo(
        "reduce_precision",
        lambda x: lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10),
        lambda x: x.astype(np.float16),
        ("float32", "float64"),
        elementwise((0.1, 90_000)),
        EXACT,
    ),
    OpInfo("select", jnp.where, np.where, EACH_WIDTH, choices, EXACT),
    OpInfo("sort", jnp.sort, np.sort, SORTED, sequences, EXACT, quick="large_rows_1025"),
    OpInfo(
        "sort_by_key",
        lax.sort_key_val,
        lambda keys, values: (np.sort(keys), values[np.argsort(keys, kind="stable")]),
        SORTED,
        lambda make: [
            Sample("vectors", make.distinct(11), make(11)),
            Large("vectors", (127, 256, 1025), lambda make, n: (make(n, low=1), make(n))),
        ],
        EXACT,
    ),
    OpInfo("top_k", lax.top_k, top_k, SORTED, rankings, EXACT),
]
