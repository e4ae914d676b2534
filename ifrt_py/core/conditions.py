"""What a program needs of its open sizes, such as `batch <= 8`.

An expression is a number, `["size", input index, axis]`, or a list of an operator and its operands.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from ifrt_py.core.array import ArraySpec

_INFIX: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *parts: all(parts),
    "or": lambda *parts: any(parts),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "abs": abs,
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
    "pow": math.pow,
}
_OPERATORS = _INFIX | _FUNCTIONS


@attrs.frozen(repr=False)
class Condition:
    """A rule about the shapes of a program's inputs. `str` gives it as Python would spell it."""

    _text: str
    _expression: Any = attrs.field(eq=False)
    _inputs: tuple[int, ...]

    @classmethod
    def of(cls, expression: Any, inputs: Sequence[ArraySpec]) -> "Condition":
        """Raises `ValueError`, `TypeError` or `LookupError` if `expression` is not one."""
        text = _text(expression, inputs, is_outermost=True)
        return cls(text, expression, tuple(sorted(set(_inputs(expression)))))

    def holds(self, shapes: Sequence[Sequence[Any]]) -> bool:
        """For the shapes of the first inputs. It does while a size that it needs is unknown."""
        try:
            return bool(_value(self._expression, shapes))
        except LookupError:
            return True
        except (ArithmeticError, TypeError, ValueError):
            return False

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Condition({self})"


def violation(
    conditions: Sequence[Condition], shapes: Sequence[Sequence[Any]], first: int = 0
) -> tuple[int, str] | None:
    """The index of an input that breaks a condition, and a predicate about it.

    The inputs before `first` have passed already, so they are not blamed.
    """
    for condition in conditions:
        if not condition.holds(shapes):
            index = max([first, *condition._inputs])
            return index, (
                f"has the shape {list(shapes[index])}, and the program was exported only for "
                f"{condition}; change the size, or export the module again with an example of "
                "this one, and bounds that allow it"
            )
    return None


def _value(expression: Any, shapes: Sequence[Sequence[Any]]) -> Any:
    if type(expression) is not list:
        return expression
    name, *operands = expression
    if name != "size":
        return _OPERATORS[name](*(_value(operand, shapes) for operand in operands))
    if not isinstance(size := shapes[operands[0]][operands[1]], int):
        raise LookupError
    return size


def _text(expression: Any, inputs: Sequence[ArraySpec], *, is_outermost: bool = False) -> str:
    if type(expression) in (bool, int, float):
        return str(expression)
    if type(expression) is not list or not expression or expression[0] not in ("size", *_OPERATORS):
        raise ValueError(f"{expression!r:.100} is no condition")
    name, *operands = expression
    if name == "size":
        index, axis = operands
        size = (spec := inputs[index]).shape[axis]
        return size if str(size).isidentifier() and size else f"{spec.path}.shape[{axis}]"
    parts = [_text(each, inputs, is_outermost=name in _FUNCTIONS) for each in operands]
    if name in _FUNCTIONS:
        return f"{name}({', '.join(parts)})"
    return f" {name} ".join(parts) if is_outermost else f"({f' {name} '.join(parts)})"


def _inputs(expression: Any) -> Iterator[int]:
    if type(expression) is list and expression[0] == "size":
        yield expression[1]
    elif type(expression) is list:
        for operand in expression[1:]:
            yield from _inputs(operand)
