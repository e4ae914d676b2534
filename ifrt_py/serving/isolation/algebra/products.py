"""Matrix products. A sum of products of hashes leaves out just what a zero does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.algebra.elementwise import MAX_WORKED_OUT
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import (
    Constant,
    DType,
    Symbolic,
    Value,
    constant,
    is_real,
    of_terms,
    spell,
)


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

    def multiplied(*arrays: Any) -> Any:
        operands: Any = arrays[0], labels[0], arrays[1], labels[1], kept
        return np.einsum(*operands)

    are_known = isinstance(left, Constant) and isinstance(right, Constant)
    if are_known and math.prod(sizes.values()) <= MAX_WORKED_OUT and is_real(dtype):
        first, second = (side.whole.astype(np.float64) for side in sides)  # type: ignore[union-attr]
        return constant(multiplied(first, second).astype(dtype))

    shared = {labels[side][axis] for side in (0, 1) for axis in sides[side].spelled}
    parts = [
        spell(sides[side], [a for a, label in enumerate(labels[side]) if label in shared])
        for side in (0, 1)
    ]
    run.current().has_crossed |= not shared.isdisjoint(summed[0])
    factors = [as_factors(side, part) for side, part in enumerate(parts)]
    repeats = math.prod(
        left.shape[own]
        for own, other in zip(*summed, strict=True)
        if factors[0].shape[own] == factors[1].shape[other] == 1
    )
    total = multiplied(*factors) * np.uint64(repeats)
    result = np.where(total == 0, terms.ZERO, terms.symbol("product", total))
    if run.current().masks and any(part.has_numbers for part in parts):
        spoilt = [~terms.is_symbol(p.terms) & ~np.isfinite(terms.numbers(p.terms)) for p in parts]
        if any(each.any() for each in spoilt):  # which no zero hides
            every = [np.ones_like(each) for each in spoilt]
            reached = multiplied(spoilt[0], every[1]) | multiplied(every[0], spoilt[1])
            result = np.where(reached, terms.NAN, result)
    folded = {labels[side][axis] for side in (0, 1) for axis in parts[side].folded}
    return of_terms(shape, dtype, result, [a for a, label in enumerate(kept) if label in folded])


def as_factors(label: object, value: Symbolic) -> Terms:
    """Hashes, of which that of a zero is 0 if it takes the other factor with it."""
    hashes, current = terms.hashed(label, value.terms), run.current()
    if value.has_numbers and (current.masks or value.dtype.kind in "biu"):
        current.has_masked |= bool((is_zero := value.terms == terms.ZERO).any())
        return np.where(is_zero, terms.ZERO, hashes)
    return hashes
