"""Operations on single elements. Numbers are worked out, so that a mask shows what it hides."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.algebra.movement import with_rank
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import (
    Constant,
    DType,
    Symbolic,
    Value,
    aligned,
    is_real,
    of_terms,
)

MAX_WORKED_OUT = 2**22
"""The elements of a constant that is computed from others. Past it, weights stay symbols."""


def _divide(left: Any, right: Any) -> Any:
    if left.dtype.kind in "iu":
        return (left - np.fmod(left, right)) // right  # towards zero
    return left / right


_AS_IN_NUMPY = """
    abs add ceil cos equal exp exp2 expm1 floor fmod greater greater_equal isfinite isinf isnan less
    less_equal log log1p log2 maximum minimum mod multiply negative not_equal power reciprocal rint
    sign sin sqrt square subtract tanh
"""
_FROM_ZERO_TO_ZERO = """
    asin asinh atan atanh cbrt elu erf gelu hard_swish leaky_relu mish selu sinh tan
"""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "and": np.bitwise_and,
    "convert": lambda x: x,
    "divide": _divide,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "not": np.invert,
    "or": np.bitwise_or,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select": np.where,
    "xor": np.bitwise_xor,
}
_KEEP_ZERO = frozenset(_FROM_ZERO_TO_ZERO.split())
_NEUTRAL = {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf, "or": 0, "xor": 0}
_NEUTRAL_ON_THE_RIGHT = {"subtract": 0, "divide": 1}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum")


def apply(name: str, *operands: Value, dtype: DType | None = None) -> Value:
    """Broadcasts as NumPy does. A `name` that is not in `FUNCTIONS` may be any function.

    The result has the last operand's dtype, unless one is given.
    """
    dtype = operands[-1].dtype if dtype is None else dtype
    shape = operands[0].shape
    if any(operand.shape != shape for operand in operands):
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        operands = tuple(with_rank(operand, len(shape)) for operand in operands)
    are_real = is_real(dtype) and all(is_real(operand.dtype) for operand in operands)
    function = FUNCTIONS.get(name) if are_real else None
    data = [operand.data for operand in operands if isinstance(operand, Constant)]
    if function and len(data) == len(operands) and _is_worth_working_out(operands, data):
        return Constant(shape, np.asarray(function(*data)).astype(dtype, copy=False))
    parts = aligned(operands)
    if name == "subtract" and run.current().masks:
        parts[1] = _as_shift(parts[1])
    result = terms.symbol(f"{name} {dtype.char}", *(part.terms for part in parts))
    if are_real:
        result = _simplified(name, parts, result)
        if function and all(part.has_numbers for part in parts):
            result = _worked_out(function, parts, dtype, result)
    return of_terms(shape, dtype, result, frozenset().union(*(part.folded for part in parts)))


def _as_shift(value: Symbolic) -> Symbolic:
    if not (is_floored := terms.has_mark(value.terms, terms.FLOORED)).any():
        return value
    own = np.where(is_floored, value.terms ^ terms.FLOORED, value.terms)
    return of_terms(value.shape, value.dtype, own, value.folded)


def _is_worth_working_out(operands: Sequence[Any], data: Sequence[Any]) -> bool:
    """A weight that is only converted or scaled on its way to a product is not."""
    if any(operand.name is not None and operand.data.size > 2**16 for operand in operands):
        return False
    return len(data) == 1 or np.broadcast(*data).size <= MAX_WORKED_OUT


def _worked_out(
    function: Callable[..., Any], parts: Sequence[Symbolic], dtype: DType, result: Terms
) -> Terms:
    has_symbol = functools.reduce(np.logical_or, (terms.is_symbol(part.terms) for part in parts))
    if has_symbol.all():
        return result
    given = [np.where(terms.is_symbol(p.terms), 1, terms.numbers(p.terms)) for p in parts]
    made = function(*(own.astype(part.dtype) for own, part in zip(given, parts, strict=True)))
    return np.where(has_symbol, result, terms.of_numbers(np.asarray(made).astype(dtype)))


def _simplified(name: str, parts: Sequence[Symbolic], result: Terms) -> Terms:
    """`result`, with what the numbers and the marks among the operands say of it."""
    first = parts[0].terms
    if name == "select":
        chosen = np.where(first != terms.ZERO, parts[1].terms, parts[2].terms)
        return np.where(terms.is_symbol(first) & (parts[1].terms != parts[2].terms), result, chosen)
    if len(parts) == 1:
        return _of_one(name, parts[0], result)
    if len(parts) == 2 and any(part.has_numbers for part in parts):
        if name.endswith(("equal", "greater", "less")):
            is_known = [not terms.is_symbol(part.terms).any() for part in parts]
            if is_known.count(True) == 1 and parts[is_known.index(True)].spelled:
                run.current().compares_places = True
        result = _with_number(name, parts[0], parts[1], result, is_right=True)
        result = _with_number(name, parts[1], parts[0], result, is_right=False)
    if name in ("add", "subtract") and run.current().has_masked:
        left, right = (terms.has_mark(part.terms, terms.MASKED) for part in parts)
        stays = left | right if name == "add" else left & ~terms.is_masked(parts[1].terms)
        result = np.where(stays & terms.is_symbol(result), result | terms.MASKED, result)
    if name == "multiply" and parts[0] is parts[1] and parts[0].dtype.kind not in "iu":
        return result | terms.NOT_NEGATIVE
    return result


def _of_one(name: str, operand: Symbolic, result: Terms) -> Terms:
    own = operand.terms
    if name in ("abs", "square", "exp") and operand.dtype.kind != "i":  # which could overflow
        result = result | terms.NOT_NEGATIVE
    if name.partition(" ")[0] in _KEEP_ZERO and operand.has_numbers:
        return np.where(own == terms.ZERO, terms.ZERO, result)
    if name in ("exp", "convert") and run.current().has_masked:
        hidden = terms.ZERO if name == "exp" else result | terms.MASKED
        return np.where(terms.has_mark(own, terms.MASKED), hidden, result)
    return result


def _with_number(
    name: str, other: Symbolic, given: Symbolic, result: Terms, *, is_right: bool
) -> Terms:
    """Where `given` has a number that leaves `other` as it is, or that decides the result."""
    if not given.has_numbers:
        return result
    number, current = terms.numbers(given.terms), run.current()
    neutral = {**_NEUTRAL, **(_NEUTRAL_ON_THE_RIGHT if is_right else {})}.get(name)
    is_float = given.dtype.kind not in "biu"
    decides: Any = None
    if name in ("and", "or") and given.dtype == bool:
        neutral, decides = name == "and", number == (name == "or")
    elif name == "and" or (name == "multiply" and not is_float):
        decides = number == 0
    elif name == "maximum":
        result = np.where(number >= 0, result | terms.NOT_NEGATIVE, result)
    elif current.masks and is_float and name in _ARITHMETIC[:4]:
        if name == "multiply" or (name == "divide" and not is_right):
            decides = number == 0
            current.has_masked |= bool((decides & terms.is_symbol(other.terms)).any())
        elif name == "divide":
            result = np.where(number == 0, terms.NAN, result)  # or infinite: no mask hides it
        elif given.spelled and (name == "add" or not is_right):
            is_low = number <= terms.MASK_VALUE
            current.has_masked |= bool(is_low.any())
            result = np.where(is_low, result | terms.MASKED, result)
            decides = np.isinf(number)
    if decides is not None:
        result = np.where(decides, given.terms, result)
    if neutral is not None:
        result = np.where(number == neutral, other.terms, result)
    if current.masks and is_float and name in _ARITHMETIC:
        result = np.where(given.terms == terms.NAN, terms.NAN, result)
    return result
