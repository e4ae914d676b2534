"""Finds the ops that XLA's simplifier may merge, so that the kernels leave them to it.

XLA turns `log(exp(x))` into `x`, and `exp(a) / exp(b)` into `exp(a - b)`. A kernel that did one of
those ops as it is written would overflow where a plain `bind` does not. To mark too many ops only
costs time, so the rules here are wider than XLA's own.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from jax.extend.mlir import ir

from ifrt_xla.packing.values import Read, has_type, maker, opcode, shape, splat

_MARK = "ifrt.left_to_xla"
_POWERS = ("exponential", "power", "sqrt", "rsqrt")
# XLA moves these out of the way, or cancels them.
_TRANSPARENT = ("broadcast_in_dim", "convert", "reshape", "slice", "transpose", "negate", "abs")
# It drops these if they keep every element, as a padding of 0 or a sum of one term does.
_IDLE_IF_WHOLE = ("concatenate", "dynamic_slice", "gather", "pad", "reduce", "reverse")
_IDENTITIES = {"add": 0.0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_IDENTITIES |= {"maximum": -math.inf, "minimum": math.inf}


def mark(values: Iterable[Any]) -> None:
    """Marks the ops that give some of `values`, which come in the program's order."""
    for value in values:
        if not has_type(value, "f32"):
            continue
        if (operands := _merged_with(maker(value))) or _is_carried_exponential(value):
            _mark(value)
            for operand in operands:
                _mark_from(operand)


def is_marked(operation: Any) -> bool:
    return operation is not None and _MARK in operation.attributes


def _is_carried_exponential(value: Any) -> bool:
    """XLA unwraps a loop of one round or a branch that is certain, and then sees what follows."""
    takers = (opcode(use.owner) for use in value.uses)
    return opcode(maker(value)) == "exponential" and bool({"while", "return"} & set(takers))


def _merged_with(operation: Any) -> list[Any]:
    """The operands whose own ops XLA may merge into `operation`."""
    name, operands = opcode(operation), list(operation.operands)

    def made_by(*names: str) -> list[Any]:
        return [operand for operand in operands if _may_become(operand, names)]

    if name in ("log", "power"):
        return made_by(*_POWERS)
    if name in ("sqrt", "rsqrt"):
        return [] if _scales(operands[0]) else made_by("multiply", "square", "power", "divide")
    if name == "divide" and _constant(operands[1]) is None:
        quotients = [each for each in made_by("divide") if not _scales(each)]
        if _may_become(operands[1], ("exponential", "power")):
            return quotients + made_by("exponential", "power")
        return quotients
    if name == "multiply" and len(made_by("exponential")) == 2:
        return operands
    if name == "square":
        return made_by("exponential")
    if name in ("multiply", "divide"):
        inner = made_by("multiply", "divide")
        pairs = itertools.combinations(map(_scales, (operation.result, *inner)), 2)
        may_cancel = any(_may_cancel(a, b) for x, y in pairs for a in x for b in y)
        return inner if may_cancel else []
    if name in ("add", "subtract") and any(map(_is_constant, operands)):
        sums = made_by("add", "subtract")
        return [each for each in sums if any(map(_is_constant, _behind(each).owner.operands))]
    return []


def _may_become(value: Any, names: Iterable[str]) -> bool:
    """Whether one of these ops gives `value`. Ops that are merged may turn into any other."""
    operation = maker(_behind(value))
    return opcode(operation) in names or is_marked(operation)


def _scales(value: Any) -> list[tuple[Read, bool]]:
    """The broadcast factors of the product that gives `value`, and whether each divides it."""
    operation = maker(_behind(value))
    if opcode(operation) not in ("multiply", "divide"):
        return []
    whole = Read.of(operation.result, range(operation.result.type.rank))
    reads = [Read(operand, whole.axes).origin() for operand in operation.operands]
    if opcode(operation) == "divide":
        return [(reads[1], True)] * _is_constant(reads[1].value)
    return [(r, False) for r in reads if _axes(r) != _axes(whole) or _is_constant(r.value)]


def _may_cancel(first: tuple[Read, bool], second: tuple[Read, bool]) -> bool:
    """XLA multiplies two factors of one shape first, which matters if one undoes the other."""
    grows = set()
    for read, divides in (first, second):
        if (number := splat(read.value)) is None:
            are_constant = _is_constant(first[0].value) and _is_constant(second[0].value)
            return are_constant or _axes(first[0]) == _axes(second[0])
        grows.add((abs(number) > 1) != divides)
    return len(grows) == 2


def _axes(read: Read) -> set[int | None]:
    return set(read.axes) - {None}


def _constant(value: Any) -> float | None:
    return splat(Read.of(value, range(value.type.rank)).origin().value)


def _certain(condition: Any) -> bool | None:
    """The one value of a constant condition."""
    operation = maker(Read.of(condition, range(condition.type.rank)).origin().value)
    if opcode(operation) != "constant":
        return None
    held = operation.attributes["value"]
    is_splat = isinstance(held, ir.DenseElementsAttr) and held.is_splat
    return bool(held.get_splat_value().value) if is_splat else None


def _is_constant(value: Any) -> bool:
    """Whether XLA may work it out while it compiles."""
    operation = maker(value)
    while operation is not None and len(operation.operands) == 1:
        operation = maker(operation.operands[0])
    return opcode(operation) == "constant"


def _behind(value: Any) -> Any:
    while (earlier := _passed_on(value)) is not None:
        value = earlier
    return value


def _passed_on(value: Any) -> Any:
    """The operand that the op of `value` only hands on, or None."""
    name = opcode(operation := maker(value))
    if name in _TRANSPARENT:
        return operation.operands[0]
    if name in _IDLE_IF_WHOLE and has_type(first := operation.operands[0], "f32"):
        return first if math.prod(shape(first)) == math.prod(shape(value)) else None
    if name == "select" and (is_true := _certain(operation.operands[0])) is not None:
        return operation.operands[1 if is_true else 2]
    if name in _IDENTITIES:
        left, right = operation.operands
        if _constant(right) == _IDENTITIES[name]:
            return left
        if _constant(left) == _IDENTITIES[name] and name not in ("divide", "power"):
            return right
    return None


def _mark_from(value: Any) -> None:
    """Marks the op behind `value`, those on the way, and a chain such as `sqrt(exp(x))`."""
    while not is_marked(maker(_behind(value))) or _passed_on(value) is not None:
        _mark(value)
        if (earlier := _passed_on(value)) is None:
            earlier = maker(value).operands[0]
            if opcode(maker(value)) not in _POWERS[1:] or not _may_become(earlier, _POWERS):
                return
        value = earlier


def _mark(value: Any) -> None:
    maker(value).attributes[_MARK] = ir.UnitAttr.get()
