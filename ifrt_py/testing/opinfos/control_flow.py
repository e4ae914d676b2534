"""Branches, loops and calls."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ifrt_py.testing.opinfos.core import (
    EXACT,
    PAST_16_BITS,
    SOME_EDGES,
    Large,
    Maker,
    OpInfo,
    Sample,
    Samples,
    also,
    calls,
)

CARRIED = ("float32", "float64", "int32")
BRANCHES = (lambda x: x + 1, lambda x: x * 2, lambda x: -x)


def steered_by(**selectors: Any) -> Samples:
    def samples(make: Maker) -> Iterator[Sample | Large]:
        for name, selector in selectors.items():
            yield Sample(name, np.asarray(selector), make(2, 3))
        first = np.asarray(next(iter(selectors.values())))
        yield Large("state", SOME_EDGES, lambda make, n: (first, make(n)))

    return samples


trip_counts = steered_by(three=np.int32(3), never=np.int32(0))
# Whole numbers, since adding one fraction again and again rounds the same way each time.
long_loops = also(
    trip_counts,
    Large(
        "trips", (255, 256, 1025), lambda make, n: (np.asarray(n, np.int32), make.distinct(2, 3))
    ),
)
vectors = Large("vector", SOME_EDGES, lambda make, n: (make(n),))
sequences = calls(
    Large("steps", (127, 256, 257), lambda make, n: (make.terms(n, 3, depth=n),)),
    Large("rows", [PAST_16_BITS], lambda make, n: (make(3, n),)),
    rows=((5, 3),),
    scalars=((4,),),
    no_steps=((0, 3),),
)


def double_while_counting(count: Any, x: Any) -> Any:
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] * 2), (count, x))[1]


def add_even_steps(count: Any, x: Any) -> Any:
    def step(i: Any, total: Any) -> Any:
        return lax.cond(i % 2 == 0, lambda: total + x, lambda: total)

    return lax.fori_loop(0, count, step, jnp.zeros_like(x))


def running_total(xs: Any, reverse: bool = False) -> Any:
    start = jnp.zeros(xs.shape[1:], xs.dtype)
    return lax.scan(lambda total, x: (total + x, total + x), start, xs, reverse=reverse)


control_flow_opinfos = [
    OpInfo(
        "associative_scan",
        lambda xs: lax.associative_scan(jnp.add, xs),
        lambda xs: np.cumsum(xs, 0),
        CARRIED,
        sequences,
    ),
    OpInfo(
        "call",
        lambda x: jax.jit(BRANCHES[1])(jax.jit(BRANCHES[1])(x)),
        lambda x: x * 4,
        CARRIED,
        calls(vectors, matrix=((2, 3),), scalar=((),)),
    ),
    OpInfo(
        "composite",
        lax.composite(lambda x: x * x + x, "conformance.square_plus"),
        lambda x: x * x + x,
        CARRIED,
        calls(vectors, matrix=((2, 3),)),
    ),
    OpInfo(
        "cond",
        lambda pick, x: lax.cond(pick, BRANCHES[0], BRANCHES[1], x),
        lambda pick, x: BRANCHES[0 if pick else 1](x),
        CARRIED,
        steered_by(true=True, false=False),
    ),
    OpInfo("cond_in_loop", add_even_steps, lambda n, x: x * ((n + 1) // 2), CARRIED, long_loops),
    OpInfo(
        "fori_loop",
        lambda count, x: lax.fori_loop(0, count, lambda _, total: total + x, x),
        lambda count, x: x * (count + 1),
        CARRIED,
        long_loops,
        quick="large_trips_256",
    ),
    OpInfo("map", lambda xs: lax.map(jnp.negative, xs), np.negative, CARRIED, sequences, EXACT),
    OpInfo(
        "optimization_barrier",
        lambda x, y: lax.optimization_barrier((y, x)),
        lambda x, y: (y, x),
        CARRIED,
        calls(Large("pair", [PAST_16_BITS], lambda make, n: (make(n), make(n))), pair=((2, 3), ())),
        EXACT,
    ),
    OpInfo("scan", running_total, lambda xs: (xs.sum(0), xs.cumsum(0)), CARRIED, sequences),
    OpInfo(
        "scan_reverse",
        lambda xs: running_total(xs, reverse=True)[1],
        lambda xs: xs[::-1].cumsum(0)[::-1],
        CARRIED,
        sequences,
    ),
    OpInfo(
        "switch",
        lambda index, x: lax.switch(index, BRANCHES, x),
        lambda index, x: BRANCHES[min(index, 2)](x),
        CARRIED,
        steered_by(middle=np.int32(1), first=np.int32(0), beyond=np.int32(7)),
    ),
    OpInfo("while_loop", double_while_counting, lambda n, x: x * 2 ** int(n), CARRIED, trip_counts),
]
