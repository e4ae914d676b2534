"""Finds state that a function updates in its arguments, which a program would drop."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.extend import core

from ifrt_py.core.errors import CompileError
from ifrt_py.system import user_warnings


class Mutations:
    """Compares the objects among a function's arguments before and after its traced call.

    Plain dicts and lists are left out: assigning to one is a common way to name a new value.

    Attributes:
        changed: Each replaced array's place, position among the inputs, and owner.
    """

    def __init__(self) -> None:
        self.changed: list[tuple[str, int, Any]] = []
        self.result_structure: Any = None
        self._objects: list[tuple[str, Any, dict[Any, Any]]] = []
        self._positions: dict[int, int] = {}

    def watch(self, arguments: dict[str, Any]) -> None:
        leaves = jax.tree.leaves(tuple(arguments.values()))
        self._positions = {id(leaf): position for position, leaf in enumerate(leaves)}
        for name, argument in arguments.items():
            for path, node in jax.tree.leaves_with_path(argument, is_leaf=_is_no_container):
                if id(node) not in self._positions:
                    place = name + jax.tree_util.keystr(path)
                    self._objects.append((place, node, dict(jax.tree.leaves_with_path(node))))

    def attach_to(self, result: Any) -> Any:
        """`result`, followed by the new values if there are any, so that the jaxpr shows them."""
        self.result_structure, values = jax.tree.structure(result), []
        for place, node, before in self._objects:
            for path, leaf in jax.tree.leaves_with_path(node):
                if path in before and leaf is not before[path]:
                    position = self._positions[id(before[path])]
                    self.changed.append((place + jax.tree_util.keystr(path), position, node))
                    values.append(leaf)
        return (result, values) if values else result

    def check_returned(self, name: str, jaxpr: Any) -> None:
        """Refuses, or warns of, a new value that the function computes and does not return."""
        count, origins = self.result_structure.num_leaves, _origins(jaxpr)
        returned = set(map(id, origins[:count]))
        for (place, position, owner), value in zip(self.changed, origins[count:], strict=True):
            if value is jaxpr.invars[position] or id(value) in returned:
                continue
            message = (
                f"{name} updates {place}, and a program cannot change its arguments; return the "
                "updated object too and pass it to the next call, as in lambda m, x: (fn(m, x), m)"
            )
            if _promises_updates(owner):
                raise CompileError(message)
            user_warnings.warn(message)
            return


def _is_no_container(node: Any) -> bool:
    return not isinstance(node, dict | list | tuple | None)


def _promises_updates(node: Any) -> bool:
    """Flax NNX's own transforms carry updates out. `jax.jit` drops those of any other object."""
    is_nnx = any(base.__module__.startswith("flax.nnx") for base in type(node).__mro__)
    return is_nnx and not isinstance(node, Mapping)


def _origins(jaxpr: Any) -> list[Any]:
    """The outputs of `jaxpr`, each followed back through the calls and loops that only pass it."""
    passed: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        for output, position in zip(equation.outvars, _passed_inputs(equation), strict=False):
            if position is not None:
                source = equation.invars[position]
                passed[id(output)] = passed.get(id(source), source)
    return [passed.get(id(value), value) for value in jaxpr.outvars]


def _passed_inputs(equation: Any) -> list[int | None]:
    """For each output, the position of the input that it is, if it is one."""
    bodies = list(core.jaxprs_in_params(equation.params))
    skipped = 0
    if equation.primitive.name == "cond":
        skipped = 1  # the branch's number
    elif equation.primitive.name == "while":
        bodies, skipped = [equation.params["body_jaxpr"].jaxpr], equation.params["cond_nconsts"]
    found = []
    for body in bodies:
        if skipped + len(body.invars) != len(equation.invars):
            return []
        positions = {id(value): skipped + i for i, value in enumerate(body.invars)}
        found.append([positions.get(id(value)) for value in _origins(body)])
    return [each[0] if len(set(each)) == 1 else None for each in zip(*found, strict=False)]
