"""Finds the bound weight behind a factor of a product."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import ml_dtypes
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla.packing.calls import as_floats, floats
from ifrt_xla.packing.formats import AS_STORED, Format
from ifrt_xla.packing.panels import PANEL, Move, Panels
from ifrt_xla.packing.values import Factor, factors, has_type, maker, opcode, shape

# XLA is as fast with a smaller matrix, and faster where many of the packed columns are padding.
LEAST_ELEMENTS, LEAST_DEPTH, MOST_PADDING = 64 * 64, 16, 1.15
_DTYPES: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}


class Product(NamedTuple):
    """A `dot_general` with a weight.

    Attributes:
        other: The factor that is not the weight.
        rows: The dimensions of the result that come from it.
        columns: Those that come from the weight.
        input: The weight's place among the program's inputs.
        index: Which matrix of the stack: a number, or a value that is known at run time.
        shown_flops: How many additions to put beside the call, for XLA to count.
    """

    operation: Any
    other: Factor
    rows: Sequence[int]
    columns: Sequence[int]
    input: int
    panels: Panels
    index: Any
    shown_flops: int = 0


def product_of(operation: Any, weights: Mapping[Any, int], narrow: Format | None) -> Product | None:
    """`weights` are the arguments that may be packed, with their places."""
    if (both := factors(operation)) is None or both[0].batch:
        return None
    left, right = both
    first, second = range(len(left.free)), range(len(left.free), operation.result.type.rank)
    for weight, other, rows, columns in (right, left, first, second), (left, right, second, first):
        if (found := _traced(weight, weights)) is not None and _pays(found[1]):
            place, panels, index = found
            is_exact = panels.format is Format.BFLOAT16 and has_type(
                source_of(other.value)[0], "bf16"
            )
            format = narrow or (Format.BOTH_BFLOAT16 if is_exact else panels.format)
            panels = attrs.evolve(panels, format=format)
            return Product(operation, other, rows, columns, place, panels, index)
    return None


def widen(operation: Any, weights: Mapping[Any, int]) -> None:
    """Makes a product with a weight one of float32, as XLA would on a CPU, between conversions."""
    if opcode(operation) not in ("dot", "dot_general") or "algorithm" in operation.attributes:
        return
    operands, result = list(operation.operands), operation.result
    is_narrowing = not has_type(result, "f32") and any(has_type(each, "f32") for each in operands)
    if is_narrowing or not all(has_type(value, *AS_STORED) for value in (*operands, result)):
        return
    if not any(source_of(operand)[0] in weights for operand in operands):
        return
    with ir.InsertionPoint(operation), operation.location:
        for place, operand in enumerate(operands):
            operation.operands[place] = as_floats(operand)
        if not has_type(result, "f32"):
            wide = operation.clone()
            wide.result.set_type(floats(shape(result)))
            result.replace_all_uses_with(stablehlo.convert(result.type, wide.result))
            operation.erase()


def source_of(value: Any) -> tuple[Any, list[Any]]:
    """What `value` has its numbers from, unchanged, and the ops on the way there."""
    steps = []
    while keeps_numbers(operation := maker(value)):
        steps.append(operation)
        value = operation.operands[0]
    return value, steps


def _pays(panels: Panels) -> bool:
    is_large = panels.depth * panels.columns >= LEAST_ELEMENTS and panels.depth >= LEAST_DEPTH
    return is_large and panels.count * PANEL <= panels.columns * MOST_PADDING


def _traced(factor: Factor, weights: Mapping[Any, int]) -> tuple[int, Panels, Any] | None:
    value, steps = source_of(factor.value)
    if value not in weights:
        return None

    stack, index, moves = 1, 0, list[Move]()

    def transpose(sizes: Sequence[int], order: Sequence[int]) -> None:
        if list(order) != sorted(order):
            moves.append(((stack, *sizes), (0, *(d + 1 for d in order))))

    for operation in reversed(steps):
        before = shape(operation.operands[0])
        if opcode(operation) == "transpose":
            transpose(before, list(operation.attributes["permutation"]))
        elif math.prod(before) != math.prod(shape(operation.result)):
            if stack > 1 or (picked := _picked(operation)) is None:
                return None
            axis, index = picked
            transpose(before, [axis, *(d for d in range(len(before)) if d != axis)])
            stack = before[axis]
    sizes = shape(factor.value)
    transpose(sizes, factor.contracted + factor.free)
    depth, columns = (math.prod(sizes[d] for d in ds) for ds in (factor.contracted, factor.free))
    element = str(value.type.element_type)
    dtype, format = np.dtype(_DTYPES[element]), AS_STORED[element]
    panels = Panels(shape(value), dtype, tuple(moves), stack, depth, columns, format)
    return weights[value], panels, index


def keeps_numbers(operation: Any) -> bool:
    """Whether it only picks, rearranges or widens floats."""
    name = opcode(operation)
    names = ("broadcast_in_dim", "transpose", "reshape", "convert", "slice", "dynamic_slice")
    if name not in names or not has_type(operation.operands[0], *AS_STORED):
        return False
    if name == "broadcast_in_dim":  # as a way to add dimensions of size 1
        order = list(operation.attributes["broadcast_dimensions"])
        before, after = shape(operation.operands[0]), shape(operation.result)
        return order == sorted(order) and math.prod(before) == math.prod(after)
    return has_type(operation.result, "f32", str(operation.operands[0].type.element_type))


def _picked(operation: Any) -> tuple[int, Any] | None:
    """The axis and the index of a slice that takes one entry, as a scan over layers does."""
    before, after = shape(operation.operands[0]), shape(operation.result)
    axis, *others = (d for d, size in enumerate(before) if size != after[d])
    if others or after[axis] != 1:
        return None
    if opcode(operation) == "slice":
        return axis, operation.attributes["start_indices"][axis]
    index = operation.operands[1 + axis]
    return None if has_type(index, "ui64") else (axis, index)
