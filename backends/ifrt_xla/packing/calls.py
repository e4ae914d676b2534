"""Writes a call of one of the handlers in cpp/packed/handlers.cc."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla import mlir, native
from ifrt_xla.packing.formula import Formula
from ifrt_xla.packing.values import Read, has_type, opcode


def instruction_set() -> str | None:
    """The fastest that this processor and the extension both have."""
    extension = native.extension()
    return None if extension is None else next(iter(extension.packed_handlers()), None)


@attrs.frozen
class Loops:
    """What a kernel's loops run over.

    Attributes:
        sizes: The size of each axis.
        rows: The axes that number the rows, the outermost first.
        columns: Those that number the columns.
    """

    sizes: Mapping[int, int]
    rows: Sequence[int]
    columns: Sequence[int]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def stride(self, read: Read, axes: Sequence[int]) -> int | None:
        """The stride along `axes` taken as one, if there is one."""
        long = [axis for axis in axes if self.sizes[axis] > 1]
        for outer, inner in itertools.pairwise(long):
            if read.stride(outer) != read.stride(inner) * self.sizes[inner]:
                return None
        return read.stride(long[-1]) if long else 0

    def can_read(self, reads: Sequence[Read]) -> bool:
        """Whether each has its columns side by side, or the same value in all of them."""
        return all(self.stride(read, self.columns) in (0, 1) for read in reads)

    def joined_rows(self, reads: Sequence[Read]) -> list[list[int]]:
        """The axes of the rows, with neighbours as one where all of `reads` allow it."""
        groups: list[list[int]] = [[]]
        for axis in self.rows:
            if any(self.stride(read, [*groups[-1], axis]) is None for read in reads):
                groups.append([])
            groups[-1].append(axis)
        return groups


def call(
    kernel: str,
    formula: Formula,
    product: Read | None,
    loops: Loops,
    *,
    rows: Sequence[Sequence[int]],
    operands: Sequence[tuple[Any, Sequence[int | None]]] = (),
    depth: int = 1,
    last_size: int = 1,
    result: tuple[Any, Sequence[int | None]],
    overwritten: int | None = None,
) -> Any:
    """Gives the call's result.

    Args:
        product: The input of the formula that the kernel makes itself.
        rows: The kernel's axes of rows, each of which is any number of those of `loops`.
        operands: The kernel's own, each with its strides.
        last_size: For attention the values' columns, and for a product its format, from 1.
        result: Its type and its strides.
        overwritten: An operand whose memory the result takes over.
    """
    inputs = [
        (as_floats(read.value), [loops.stride(read, axes) for axes in (*rows, loops.columns)])
        for read in formula.inputs
        if read != product
    ]
    every, each = [*operands, *inputs, result], len(rows) + 2
    attributes: dict[str, list[Any]] = {
        "sizes": [*map(loops.size, rows), loops.size(loops.columns), depth, last_size],
        "steps": formula.encoded(product),
        "strides": [n for _, strides in every for n in (*strides, *[0] * each)[:each]],
    }
    return custom_call(
        kernel, [value for value, _ in every[:-1]], result[0], attributes, overwritten
    )


def custom_call(
    kernel: str,
    operands: Sequence[Any],
    result: Any,
    attributes: Mapping[str, list[Any]],
    overwritten: int | None = None,
) -> Any:
    """The op itself. `result` is a type."""
    aliases = [] if overwritten is None else [stablehlo.OutputOperandAlias.get([], overwritten, [])]
    return stablehlo.CustomCallOp(
        [result],
        list(operands),
        call_target_name=f"{native.PACKED_PREFIX}{kernel}_{instruction_set()}",
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
        operand_layouts=_row_major([value.type for value in operands]),
        result_layouts=_row_major([result]),
        output_operand_aliases=ir.ArrayAttr.get(aliases),
        backend_config=ir.DictAttr.get(
            {name: ir.DenseI64ArrayAttr.get(numbers) for name, numbers in attributes.items()}
        ),
    ).result


def described(function: Any) -> list[str]:
    """The kernel and the attributes of each call in `function`."""
    found = (op.attributes for op in mlir.operations(function) if opcode(op) == "custom_call")
    return [
        f"{each['call_target_name']} {each['backend_config']}"
        for each in found
        if each["call_target_name"].value.startswith(native.PACKED_PREFIX)
    ]


def floats(sizes: Sequence[int]) -> Any:
    """The type of a float32 array."""
    return ir.RankedTensorType.get(list(sizes), ir.F32Type.get())


def _row_major(types: Sequence[Any]) -> Any:
    """Without these, XLA would give an array whatever layout its other users prefer."""
    orders = (np.arange(each.rank, dtype=np.int64)[::-1].copy() for each in types)
    return ir.ArrayAttr.get(
        [ir.DenseIntElementsAttr.get(o, type=ir.IndexType.get()) for o in orders]
    )


def as_floats(value: Any) -> Any:
    return value if has_type(value, "f32") else stablehlo.convert(floats(value.type.shape), value)
