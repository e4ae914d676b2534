"""Flattens the arguments of the original function."""

from collections.abc import Mapping, Sequence
from typing import Any

from ifrt_py.core.arguments import OptionalInputs, in_order, split_optional
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.program import Program


def check_positional(program: Program, count: int) -> None:
    """Refuses `count` arguments in order, if the original function would take one for another."""
    if "*" in (names := program.signature.parameter_names)[:count]:
        name = names[names.index("*") + 1]
        raise InvalidArgumentError(
            f"{program.name}: {name} has another place in the module's forward; pass it by name"
        )


def with_named(
    program: Program, skipped: int, pytrees: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """The arguments after the first `skipped`, of which the last ones were given by name."""
    if not program.signature.takes_names:
        raise TypeError(
            f"{program.name} got an unexpected keyword argument {next(iter(named))!r}; "
            "pass its arguments in order"
        )
    names = [name for name in program.signature.parameter_names if name != "*"][skipped:]
    for name in named.keys() & names[: len(pytrees)]:
        raise InvalidArgumentError(f"{program.name}: the input {name!r} was given twice")
    named, optional = split_optional(named, {spec.path for spec in program.optional_inputs})
    given = [*pytrees, *in_order(program.name, names[len(pytrees) :], named)]
    return [*given, optional] if optional else given


def pytrees_to_leaves(
    program: Program, skipped: int, pytrees: Sequence[Any], *, whole: bool
) -> list[Any]:
    """The leaves of the parameters after the first `skipped`: of all if `whole`, else of some."""
    if pytrees and type(pytrees[-1]) is OptionalInputs:
        return [*pytrees_to_leaves(program, skipped, pytrees[:-1], whole=whole), pytrees[-1]]
    parameters = program.signature.parameters[skipped:]
    if len(pytrees) > len(parameters) or (whole and len(pytrees) < len(parameters)):
        bound = f" ({skipped} more are bound)" if skipped else ""
        raise InvalidArgumentError(
            f"{program.name}: expected {'' if whole else 'at most '}{len(parameters)} arguments, "
            f"got {len(pytrees)}{bound}"
        )
    leaves: list[Any] = []
    for index, (parameter, tree) in enumerate(zip(parameters, pytrees, strict=False)):
        if (flat := parameter.flatten(tree)) is None:
            raise InvalidArgumentError(
                f"{program.name}: argument {index} {parameter.difference(tree)}; "
                "it should have the structure of its example"
            )
        leaves += flat
    return leaves


def leading_pytrees(program: Program, count: int, leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The first `count` arguments of the original function, from their leaves."""
    rest = iter(leaves)
    parameters = program.signature.parameters[:count]
    return tuple(each.unflatten([next(rest) for _ in range(each.size)]) for each in parameters)
