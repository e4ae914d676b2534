"""Gathers the elementwise ops and reductions of rows that cpp/packed/formula.h does in one pass.

They stay the ops that the program has, in its order. So any spelling of an activation, a norm or a
softmax is taken, and none is changed into another.
"""

import heapq
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla.packing import simplified
from ifrt_xla.packing.values import Read, has_type, maker, opcode, shape, splat, users

MAX_STEPS = 64

_ELEMENTWISE = (
    *("negate", "abs", "square", "sqrt", "rsqrt", "exponential", "tanh", "logistic", "erf", "erfc"),
    *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("EQ", "NE", "LT", "LE", "GT", "GE", "select"),
)
_REDUCTIONS = {("add", 0.0): "row_sum", ("maximum", -math.inf): "row_max"}
_OPS = ("product", "input", "constant", *_ELEMENTWISE, *_REDUCTIONS.values())  # as in work.h


class Step(NamedTuple):
    op: str
    operands: tuple[Read, ...]


@attrs.frozen
class Formula:
    """The ops that lead to `result` and to nothing else. The axes are the result's dimensions.

    Attributes:
        steps: What gives each value, operands first.
        covered: The values that nobody needs once a kernel gives the result.
        inputs: What it reads, other than constants.
    """

    result: Read
    steps: dict[Read, Step]
    covered: frozenset[Any]
    inputs: tuple[Read, ...]

    @property
    def reduces(self) -> bool:
        return any(step.op in _REDUCTIONS.values() for step in self.steps.values())

    def can_take_over(self, read: Read) -> bool:
        """Whether the kernel may make this input itself: nobody else needs it, and it is whole."""
        return (
            [other.value for other in self.inputs].count(read.value) == 1
            and set(read.axes) - {None} == set(self.result.axes) - {None}
            and maker(read.value).parent == maker(self.result.value).parent
            and self.covered.issuperset(users(read.value))
        )

    def encoded(self, product: Read | None) -> list[int]:
        """The `Step`s of work.h, where the input `product` is the kernel's own."""
        inputs = [read for read in self.inputs if read != product]
        numbers: dict[Read, int] = {}
        rows: list[tuple[str, list[int]]] = []

        def number(read: Read) -> int:
            if read not in numbers:
                if read in self.steps:
                    row = self.steps[read].op, list(map(number, self.steps[read].operands))
                elif read in self.inputs:
                    row = ("product", []) if read == product else ("input", [inputs.index(read)])
                else:
                    row = "constant", [int(np.float32(splat(read.value)).view(np.int32))]
                numbers[read] = len(rows)
                rows.append(row)
            return numbers[read]

        number(next(reversed(self.steps)) if self.steps else self.inputs[0])
        # A slot is free after the last step that reads it.
        last_use = {n: i for i, (op, used) in enumerate(rows) if op not in _OPS[:3] for n in used}
        slots: list[int] = []
        for index in range(len(rows)):
            taken = {slot for n, slot in enumerate(slots) if last_use[n] >= index}
            slots.append(min(set(range(len(rows))) - taken))
        return [
            field
            for (op, used), slot in zip(rows, slots, strict=True)
            for field in (_OPS.index(op), slot, *used, 0, 0, 0)[:5]
        ]


def ending_in(value: Any, column: int, order: Mapping[Any, int]) -> Formula | None:
    """The largest formula for `value`, whose rows run along the dimension `column`.

    `order` numbers the function's values by their place.
    """
    result = Read.of(value, range(value.type.rank))
    row_axes = set(result.axes) - {None, column}
    steps: dict[Read, Step] = {}
    wanted: dict[Any, dict[Read, None]] = {}  # the ways in which each value is read
    waiting: list[tuple[int, int, Any]] = []
    covered: set[Any] = set()
    leaves: list[Read] = []

    def want(read: Read) -> None:
        if read.value not in wanted:
            place = order.get(read.value, -1)
            heapq.heappush(waiting, (-place, len(wanted), read.value))
        wanted.setdefault(read.value, {})[read] = None

    want(result)
    while waiting:  # the latest first, so that all of a value's users have been decided on
        current = heapq.heappop(waiting)[2]
        reads, operation = list(wanted[current]), maker(current)
        is_private = current == value or covered.issuperset(users(current))
        if reads[0].source() is not None:
            operands = [source for read in reads if (source := read.source()) is not None]
        elif (
            is_private
            and len(reads) == 1
            and row_axes <= set(reads[0].axes)  # or each row would work the same thing out again
            and (step := _step(reads[0], column, shape(value)[column])) is not None
            and operation.parent == maker(value).parent
        ):
            operands = list(step.operands)
            steps[reads[0]] = Step(step.op, tuple(read.origin() for read in operands))
        else:
            leaves += reads
            continue
        if is_private:
            covered.add(current)
        for read in operands:
            want(read)
        if len(steps) + len(leaves) + len(waiting) > MAX_STEPS:
            return None
    if result.origin() not in steps or len(steps) + len(leaves) > MAX_STEPS:
        return None
    inputs = tuple(read for read in leaves if splat(read.value) is None)
    return Formula(result, dict(reversed(steps.items())), frozenset(covered), inputs)


def _step(read: Read, column: int, columns: int) -> Step | None:
    name = opcode(operation := maker(read.value))
    if simplified.is_marked(operation):
        return None
    if name == "reduce":
        return _reduction(operation, read, column, columns)
    if name == "compare":
        if "TOTALORDER" in str(dict(operation.attributes).get("compare_type")):
            return None
        name = stablehlo.ComparisonDirectionAttr(operation.attributes["comparison_direction"]).value
    if name not in _ELEMENTWISE or "result_accuracy" in operation.attributes:
        return None
    operands = list(operation.operands)
    if not all(has_type(operand, "f32") for operand in operands[name == "select" :]):
        return None
    if name == "multiply" and any(map(_is_mask, operands)):
        return None  # XLA makes a select of this, which hides a NaN under the mask
    # The condition of a select may be a scalar.
    return Step(name, tuple(Read(o, read.axes if o.type.rank else ()) for o in operands))


def _is_mask(value: Any) -> bool:
    operation = maker(Read.of(value, range(value.type.rank)).origin().value)
    return opcode(operation) == "convert" and has_type(operation.operands[0], "i1")


def _reduction(operation: Any, read: Read, column: int, columns: int) -> Step | None:
    dimensions, block = list(operation.attributes["dimensions"]), operation.regions[0].blocks[0]
    if len(operation.operands) != 2 or len(dimensions) != 1 or len(block.operations) != 2:
        return None
    (operand, start), (combine, ending) = operation.operands, block.operations
    name = _REDUCTIONS.get((opcode(combine.operation), splat(start)))  # type: ignore[arg-type]
    is_plain = set(combine.operands) == set(block.arguments) and ending.operands[0] in set(
        combine.results
    )
    if name is None or not is_plain or not has_type(operand, "f32"):
        return None
    (at,) = dimensions
    if column in read.axes or shape(operand)[at] != columns:
        return None
    return Step(name, (Read.of(operand, (*read.axes[:at], column, *read.axes[at:])),))
