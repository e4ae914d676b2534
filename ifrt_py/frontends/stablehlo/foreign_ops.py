"""Turns the ops of other dialects that exporters leave in into StableHLO, for all backends."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import chlo, stablehlo

from ifrt_py.core.errors import CompileError
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.stablehlo import inlining, modules
from ifrt_py.system.once import once

_SIZE_TYPES = ("i32", "i64")
_SAME_OPERANDS = {
    f"{dialect}.{name}": replacement
    for dialect, replacement, names in (
        ("arith", "stablehlo.add", "addf addi"),
        ("arith", "stablehlo.subtract", "subf subi"),
        ("arith", "stablehlo.multiply", "mulf muli"),
        ("arith", "stablehlo.divide", "divf divsi"),
        ("arith", "stablehlo.remainder", "remf remsi"),
        ("arith", "stablehlo.maximum", "maximumf maxsi"),
        ("arith", "stablehlo.minimum", "minimumf minsi"),
        ("arith", "stablehlo.negate", "negf"),
        ("arith", "stablehlo.and", "andi"),
        ("arith", "stablehlo.or", "ori"),
        ("arith", "stablehlo.xor", "xori"),
        ("arith", "stablehlo.convert", "extf truncf extsi trunci sitofp fptosi"),
        *(("mhlo", f"chlo.{name}", name) for name in ("erf", "sinh", "cosh", "asin", "acos")),
        *(("mhlo", f"chlo.{name}", name) for name in ("asinh", "acosh", "atanh")),
    )
    for name in names.split()
}


def are_in(text: bytes) -> bool:
    """Whether the text of a module has such ops."""
    return re.search(rb'= "?(mhlo|arith|shape|tensor)\.', text) is not None


def to_stablehlo(module: Any) -> Any:
    """`module`, or a new one, with such ops replaced. Any other is left for the backend to name."""
    if any(op.name.startswith(("shape.", "tensor.")) for op in modules.walk(module.operation)):
        _convert_sizes(module)
    for op in reversed(list(modules.walk(module.operation))):  # inner ops, and users, come first
        if op.name.startswith(("mhlo.", "arith.")):
            with module.context, op.location, ir.InsertionPoint(op):
                _replace(op)
    if not any(op.name.startswith("mhlo.") for op in modules.walk(module.operation)):
        return module
    try:
        return modules.parse(jax_internals.mhlo_to_stablehlo(modules.to_bytecode(module)))
    except RuntimeError:
        return module


def _convert_sizes(module: Any) -> None:
    """Arithmetic on sizes, as torch-mlir writes it for a dimension that is left open."""
    _register_passes()
    for op in list(modules.walk(module.operation)):
        if op.name == "tensor.from_elements" and str(op.result.type.element_type) in _SIZE_TYPES:
            with module.context, op.location, ir.InsertionPoint(op), contextlib.suppress(KeyError):
                sizes = stablehlo.concatenate(list(map(_size, op.operands)), 0)
                shaped = ir.RankedTensorType.get(op.result.type.shape, sizes.type.element_type)
                sizes = stablehlo.convert(op.result.type, stablehlo.reshape(shaped, sizes))
                op.result.replace_all_uses_with(sizes)
    pipeline = "builtin.module(canonicalize,func.func(shape-legalize-to-stablehlo),canonicalize)"
    try:
        passmanager.PassManager.parse(pipeline, module.context).run(module.operation)
    except ir.MLIRError as error:
        raise CompileError(
            f"it computes sizes in a way that StableHLO lacks ({str(error)[:500]}); "
            "export it with fixed sizes"
        ) from error


def _size(scalar: Any) -> Any:
    """A scalar that is made of sizes, as an int64[1]. `KeyError` if it is made of anything else."""
    op, i64 = scalar.owner, ir.IntegerType.get_signless(64)
    name, vector = getattr(op, "name", ""), ir.RankedTensorType.get([1], i64)
    if name == "arith.constant":
        return stablehlo.constant(ir.DenseElementsAttr.get(np.full(1, _number(scalar), np.int64)))
    if name in ("arith.index_cast", "arith.extsi", "arith.trunci"):
        return _size(op.operands[0])
    if name == "tensor.dim":
        size = stablehlo.get_dimension_size(op.operands[0], _number(op.operands[1]))
        return stablehlo.reshape(vector, stablehlo.convert(ir.RankedTensorType.get([], i64), size))
    return ir.Operation.create(_SAME_OPERANDS[name], [vector], list(map(_size, op.operands))).result


def _number(scalar: Any) -> int:
    return int(getattr(scalar.owner, "attributes", {})["value"].value)


@once
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def _replace(op: Any) -> None:
    if op.name.startswith("arith.") and not any(any(result.uses) for result in op.results):
        op.erase()
        return
    values = _RULES.get(op.name, _renamed)(op)
    if values is not None:
        for old, new in zip(op.results, values, strict=True):
            old.replace_all_uses_with(new)
        op.erase()


def _renamed(op: Any) -> Any:
    types = [value.type for value in (*op.operands, *op.results)]
    if op.name not in _SAME_OPERANDS or not all(isinstance(t, ir.RankedTensorType) for t in types):
        return None
    # To arith, i1 is a signed integer of one bit. To StableHLO it is a bool.
    if any(str(t.element_type) == "i1" for t in types) and not op.name.endswith(("andi", "ori")):
        return None
    return ir.Operation.create(_SAME_OPERANDS[op.name], [op.result.type], list(op.operands)).results


def _constant(op: Any) -> Any:
    is_array = isinstance(op.result.type, ir.RankedTensorType)
    is_data = is_array and modules.dtype_of(op.result.type.element_type) is not None
    return [stablehlo.constant(op.attributes["value"])] if is_data else None


def _select(op: Any) -> Any:
    is_array = isinstance(op.operands[0].type, ir.RankedTensorType)
    return [stablehlo.select(*op.operands)] if is_array else None


def _compare(op: Any) -> Any:
    # The signed predicates of cmpi; of cmpf, those that treat NaN as IEEE 754's operators do.
    directions = {0: "EQ", 1: "NE", 2: "LT", 3: "LE", 4: "GT", 5: "GE"}
    if op.name == "arith.cmpf":
        directions = {1: "EQ", 2: "GT", 3: "GE", 4: "LT", 5: "LE", 13: "NE"}
    direction, type_ = directions.get(op.attributes["predicate"].value), op.operands[0].type
    if direction and isinstance(type_, ir.RankedTensorType) and str(type_.element_type) != "i1":
        return [stablehlo.compare(*op.operands, stablehlo.ComparisonDirectionAttr.get(direction))]
    return None


def _top_k(op: Any) -> Any:
    if "largest" in op.attributes and not op.attributes["largest"].value:
        return None
    return chlo.top_k(op.operands[0], op.attributes["k"])


def _fusion(op: Any) -> Any:
    return inlining.move_body(op.regions[0].blocks[0], op)


def _bitcast(op: Any) -> Any:
    """The same bytes under another shape, each with its own order of axes in memory."""
    (value,), wanted = op.operands, op.result.type

    def slowest_first(layout: str, rank: int) -> list[int]:
        if layout not in op.attributes:
            return list(range(rank))
        fastest_first = re.findall(r"\d+", str(op.attributes[layout]).split(":")[0])
        return [int(axis) for axis in reversed(fastest_first)]

    if value.type.element_type != wanted.element_type:
        dtypes = [modules.dtype_of(type_.element_type) for type_ in (value.type, wanted)]
        if len({dtype and dtype.itemsize for dtype in dtypes}) > 1:
            return None
        retyped = ir.RankedTensorType.get(value.type.shape, wanted.element_type)
        value = stablehlo.bitcast_convert(retyped, value)
    order = slowest_first("result_layout", wanted.rank)
    stored = ir.RankedTensorType.get([wanted.shape[axis] for axis in order], wanted.element_type)
    value = stablehlo.transpose(value, slowest_first("source_layout", value.type.rank))
    return [stablehlo.transpose(stablehlo.reshape(stored, value), np.argsort(order).tolist())]


_RULES: dict[str, Callable[[Any], Any]] = {
    "arith.constant": _constant,
    "arith.select": _select,
    "arith.cmpi": _compare,
    "arith.cmpf": _compare,
    "mhlo.topk": _top_k,
    "mhlo.fusion": _fusion,
    "mhlo.bitcast": _bitcast,
    "mhlo.copy": lambda op: list(op.operands) if op.operands[0].type == op.result.type else None,
    "mhlo.add_dependency": lambda op: [op.operands[0]],
}
