"""Works round a fault of XLA's on the CPU: a large `max` or `min` that skips a NaN.

From 4,096 elements on, XLA gives a reduction to YNNPACK, whose kernels in older releases lose the
NaN. It does so only if the reducer is a single op, so we add a check for NaN to the reducer.
"""

import math
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla import jaxlib_api, mlir

FIXED_IN = (0, 12, 2)
_FEWEST_ELEMENTS = 4096


def loses_nan(platform: str) -> bool:
    return platform == "cpu" and jaxlib_api.release() < FIXED_IN


def affected(module: Any) -> list[Any]:
    """The `maximum` or `minimum` op of each reduction that could lose a NaN."""
    found = []
    for reduce in filter(_is_large_reduction, mlir.operations(module)):
        *ops, _ = (each.operation for each in reduce.regions[0].blocks[0].operations)
        if len(ops) == 1 and ops[0].name in ("stablehlo.maximum", "stablehlo.minimum"):
            found.append(ops[0])
    return found


def keep_nan(module: Any) -> None:
    """Rewrites those reductions, in place."""
    for op in affected(module):
        *_, end = op.parent.regions[0].blocks[0].operations
        with ir.InsertionPoint(end), op.location:
            first, unequal = op.operands[0], stablehlo.ComparisonDirectionAttr.get("NE")
            is_nan = stablehlo.compare(first, first, unequal)
            end.operation.operands[0] = stablehlo.select(is_nan, first, op.result)


def _is_large_reduction(op: Any) -> bool:
    if op.name != "stablehlo.reduce":
        return False
    operand = ir.RankedTensorType(op.operands[0].type)
    is_float = isinstance(operand.element_type, ir.FloatType)
    return is_float and math.prod(operand.shape) >= _FEWEST_ELEMENTS
