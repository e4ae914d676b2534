"""Hands two products with a softmax, or another formula of whole rows, between them to a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla.packing import calls
from ifrt_xla.packing.formula import Formula, ending_in
from ifrt_xla.packing.slices import in_place, integer, integers
from ifrt_xla.packing.values import (
    Factor,
    Read,
    factors,
    has_type,
    maker,
    opcode,
    shape,
    stand_in,
    transposed,
    users,
)

# A thread packs one head's keys and values, and holds some rows of its scores.
MAX_HEAD_ELEMENTS, MAX_KEYS = 2**21, 2**14
LEAST_SIZE, MAX_SIZE = 16, 256  # of a head; XLA is as fast with others

_DEPTH, _VALUE_COLUMNS = -1, -2  # the axes that the scores do not have


@attrs.frozen
class Attention:
    """`formula(queries * keys) * values`, over the axes of the scores and two more.

    Attributes:
        scores: The first product, as the formula reads it.
        result: The second product.
    """

    formula: Formula
    scores: Read
    queries: Read
    keys: Read
    values: Read
    result: Read
    loops: calls.Loops

    def call(self) -> Any:
        """What replaces the value of `result`."""
        loops, found = self.loops, list(map(in_place, [self.queries, *self._as_stored()]))
        if found[0][0].stride(_DEPTH) != 1:
            found[0] = _with_last(self.queries, _DEPTH), integer(0)
        queries, keys, values = (read for read, _ in found)
        starts = [stablehlo.reshape(integers([1]), start) for _, start in found]

        # The kernel writes in any order whose last axis is the values' columns.
        value, axes = self.result
        order = sorted(_wanted_order(value), key=lambda d: axes[d] == _VALUE_COLUMNS)
        written = Read(stand_in(value, order), tuple(axes[d] for d in order))

        # Rows with the same keys come last, so that a thread packs those once.
        shared = [axis for axis in loops.rows if not keys.stride(axis) and not values.stride(axis)]
        shared.sort(key=loops.sizes.__getitem__)
        outer = [axis for axis in loops.rows if axis not in shared] + shared[:-1]
        rows = [*([axis] for axis in outer), shared[-1:]]

        def strides(read: Read, *more: Sequence[int]) -> list[int | None]:
            return [loops.stride(read, axes) for axes in (*rows, *more)]

        result = calls.call(
            "attention",
            self.formula,
            self.scores,
            loops,
            rows=rows,
            operands=[
                (queries.value, strides(queries, [_DEPTH])),
                (keys.value, strides(keys, loops.columns, [_DEPTH])),
                (values.value, strides(values, loops.columns, [_VALUE_COLUMNS])),
                (stablehlo.concatenate(starts, 0), ()),
            ],
            depth=loops.sizes[_DEPTH],
            last_size=loops.sizes[_VALUE_COLUMNS],
            result=(written.value.type, strides(written, [_VALUE_COLUMNS])),
        )
        return transposed(result, [order.index(d) for d in range(len(order))])

    def _as_stored(self) -> list[Read]:
        """The keys and the values, from before they were widened, if both had one narrow type."""
        wide = [self.keys.origin(), self.values.origin()]
        if all(opcode(maker(read.value)) == "convert" for read in wide):
            narrow = [Read(maker(read.value).operands[0], read.axes) for read in wide]
            for name in "f16", "bf16":
                if all(has_type(read.value, name) for read in narrow):
                    return narrow
        return wide


def ending_with(
    operation: Any, order: Mapping[Any, int], others: Mapping[Any, Any]
) -> Attention | None:
    """The attention whose second product is `operation`. The first is none of `others`."""
    both = factors(operation)
    for side, weights in enumerate(both or ()):
        values = both[1 - side]  # type: ignore[index]
        if len(weights.contracted) != 1 or users(weights.value) != [operation.result]:
            continue
        formula = ending_in(weights.value, weights.contracted[0], order)
        if (
            formula is None
            or not formula.reduces
            or maker(weights.value).parent != operation.parent
        ):
            continue
        value_axes = _axes(values, weights.batch, weights.contracted, _VALUE_COLUMNS)
        free = [weights.free, [value_axes[d] for d in values.free]]
        result = Read.of(operation.result, weights.batch + free[side] + free[1 - side])
        for scores in formula.inputs:
            is_product = scores.value not in others and factors(maker(scores.value))
            if is_product and formula.can_take_over(scores):
                read = Read.of(values.value, value_axes)
                if found := _matched(formula, scores, read, result, weights.contracted[0]):
                    return found
    return None


def _matched(
    formula: Formula, scores: Read, values: Read, result: Read, column: int
) -> Attention | None:
    left, right = factors(maker(scores.value))  # type: ignore[misc]
    if len(left.contracted) != 1 or values.axes.count(_VALUE_COLUMNS) != 1:
        return None
    axes = iter(scores.axes)
    batch = [next(axes) for _ in left.batch]
    sides = [
        Read.of(side.value, _axes(side, batch, [_DEPTH], *(next(axes) for _ in side.free)))
        for side in (left, right)
    ]
    queries, keys = sides if column in sides[1].axes else reversed(sides)
    sizes = dict(enumerate(shape(formula.result.value)))
    sizes[_DEPTH] = shape(left.value)[left.contracted[0]]
    sizes[_VALUE_COLUMNS] = shape(values.value)[values.axes.index(_VALUE_COLUMNS)]
    rows = [axis for axis in formula.result.axes if axis is not None and axis != column]
    loops = calls.Loops(sizes, rows, [column])
    widths = sizes[_DEPTH], sizes[_VALUE_COLUMNS]
    fits = (
        column in keys.axes
        and column not in queries.axes
        and LEAST_SIZE <= min(widths) <= max(widths) <= MAX_SIZE
        and sizes[column] <= min(MAX_KEYS, MAX_HEAD_ELEMENTS // sum(widths))
        and loops.can_read([read for read in formula.inputs if read != scores])
    )
    return Attention(formula, scores, queries, keys, values, result, loops) if fits else None


def _axes(
    factor: Factor, batch: Sequence[Any], contracted: Sequence[int], *free: int | None
) -> list[Any]:
    """The axis of each dimension of `factor`. One axis may stand for all the free ones."""
    free = free * len(factor.free) if len(free) == 1 else free
    dimensions = factor.batch + factor.contracted + factor.free
    axes = dict(zip(dimensions, (*batch, *contracted, *free), strict=True))
    return [axes[d] for d in sorted(axes)]


def _wanted_order(value: Any) -> list[int]:
    """That of a transposition that follows, which XLA drops if ours is its inverse."""
    later = (use.owner.operation for use in value.uses)
    orders = (op.attributes["permutation"] for op in later if opcode(op) == "transpose")
    return list(next(orders, range(value.type.rank)))


def _with_last(read: Read, axis: int) -> Read:
    order = sorted(range(len(read.axes)), key=lambda d: read.axes[d] == axis)
    return Read(transposed(read.value, order), tuple(read.axes[d] for d in order))
