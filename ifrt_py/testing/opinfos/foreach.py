"""Ops over lists of arrays, as in an optimizer's step: programs with many inputs and outputs.

They test a backend's handling of arguments more than its arithmetic, so they are not in
`all_opinfos`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ifrt_py.testing.opinfos.core import SOME_EDGES, SUMS, Large, Maker, OpInfo, Sample

SHAPES = [(3, 2), (), (5,), (0, 2), (1, 1, 4)]


def foreach(name: str, op: Callable[..., Any], reference: Callable[..., Any], lists: int) -> OpInfo:
    def arrays(make: Maker, *lengths: int) -> tuple[Any, ...]:
        return tuple([make.terms(n, depth=n) for n in lengths] for _ in range(lists))

    def samples(make: Maker) -> Iterator[Sample | Large]:
        for sample, shapes in (("mixed_shapes", SHAPES), ("many", [(2,)] * 24)):
            yield Sample(sample, *([make(*shape) for shape in shapes] for _ in range(lists)))
        yield Large("mixed_lengths", [SOME_EDGES], arrays, SUMS)

    return OpInfo(
        f"foreach_{name}",
        lambda *operands: list(map(op, *operands)),
        lambda *operands: list(map(reference, *operands)),
        ("float32", "int32"),
        samples,
    )


foreach_opinfos = [
    foreach("abs", jnp.abs, np.abs, lists=1),
    foreach("add", jnp.add, np.add, lists=2),
    foreach("addcmul", lambda x, a, b: x + a * b, lambda x, a, b: x + a * b, lists=3),
    foreach("copy", lambda _, source: source, lambda _, source: source, lists=2),
    foreach("maximum", jnp.maximum, np.maximum, lists=2),
    foreach("sum", jnp.sum, np.sum, lists=1),
]
