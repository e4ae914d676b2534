"""Reads a tied table of embeddings where it is packed, so that it is held only once."""

import math
from collections.abc import Mapping
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla.packing import calls
from ifrt_xla.packing.panels import Panels
from ifrt_xla.packing.slices import integers
from ifrt_xla.packing.values import has_type, opcode, shape
from ifrt_xla.packing.weights import source_of


def replacement(operation: Any, packed: Mapping[Any, tuple[Panels, Any]]) -> Any:
    """For a gather of whole rows of a weight, or else None. `packed` is by the weight's value."""
    if opcode(operation) != "gather":
        return None
    (table, indices), result = operation.operands, operation.result
    weight, steps = source_of(table)
    if weight not in packed or any(opcode(step) != "convert" for step in steps):
        return None
    panels, words = packed[weight]
    if not _has_rows_as_columns(panels) or not _takes_rows(operation) or has_type(indices, "ui64"):
        return None
    rows = math.prod(shape(result)[:-1])
    attributes = {
        "sizes": [rows, panels.columns, panels.depth, panels.format + 1],
        "steps": [0],
        "strides": [0],
    }
    with ir.InsertionPoint(operation), operation.location:
        wide = stablehlo.convert(integers(list(shape(indices))), indices)
        found = calls.custom_call("lookup", [wide, words], calls.floats(shape(result)), attributes)
        return stablehlo.convert(result.type, found)


def _has_rows_as_columns(panels: Panels) -> bool:
    table = panels.columns, panels.depth
    return panels.original == table and panels.moves == (((1, *table), (0, 2, 1)),)


def _takes_rows(gather: Any) -> bool:
    numbers = stablehlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"])
    (table, indices), result = gather.operands, gather.result
    return (
        has_type(result, "f32", "bf16", "f16")
        and list(gather.attributes["slice_sizes"]) == [1, shape(table)[1]]
        and (numbers.collapsed_slice_dims, numbers.start_index_map) == ([0], [0])
        and numbers.offset_dims == [result.type.rank - 1]
        and math.prod(shape(indices)) == math.prod(shape(result)[:-1])
    )
