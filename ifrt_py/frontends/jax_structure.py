"""The structure of a JAX pytree, which may hold any class that is registered with JAX."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ifrt_py.core.structure import LEAF, Structure, key_from_json, leaf_keys, node_name, step_text
from ifrt_py.frontends import static_fields


class JaxStructure(Structure):
    """A structure that JAX flattens.

    One that was made in this process holds JAX's own tree definition. A loaded one has only the
    outline. It refuses the same arguments, but needs none of the model's classes: a dict can stand
    for such a class, and does so in a result.

    Args:
        exact: False for an outline of format version 1, which takes any pytree with its keys.
    """

    __slots__ = ("_accepted", "_treedef", "exact")

    def __init__(self, outline: Any, treedef: Any = None, *, exact: bool = True) -> None:
        super().__init__(outline)
        self.exact = exact
        self._treedef = self._accepted = treedef

    @classmethod
    def of(cls, tree: Any) -> "JaxStructure":
        """The structure of `tree`."""
        return cls(_outline(tree), jax.tree.structure(tree))

    def flatten(self, tree: Any) -> list[Any] | None:
        if self.is_leaf:
            return [tree]
        leaves: list[Any]
        leaves, treedef = jax.tree.flatten(tree)
        if self._accepted is not None and treedef == self._accepted:
            return leaves
        if self._treedef is not None:
            return None
        outline = _outline(tree)
        if self.exact and _mismatch(self.outline, outline, ""):
            return None
        wanted, given = leaf_keys(self.outline), leaf_keys(outline)
        if given == wanted:
            self._accepted = treedef
            return leaves
        by_keys = dict(zip(given, leaves, strict=True))
        return [by_keys[keys] for keys in wanted] if by_keys.keys() == set(wanted) else None

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        if self._treedef is not None:
            return self._treedef.unflatten(leaves)
        return super().unflatten(leaves)

    def unflattener(self) -> Callable[[Sequence[Any]], Any]:
        if self.is_leaf or self._treedef is None:
            return super().unflattener()
        return self._treedef.unflatten  # type: ignore[no-any-return]

    def difference(self, tree: Any) -> str:
        other = JaxStructure.of(tree)
        wanted, given = self.paths(), other.paths()
        present, expected = set(given), set(wanted)
        if missing := [path for path in wanted if path not in present]:
            return f"has no array at {missing[0]}"
        if extra := [path for path in given if path not in expected]:
            return f"has an unexpected array at {extra[0] or 'its top'}"
        if self._treedef is None and (problem := _mismatch(self.outline, other.outline, "")):
            return problem
        return f"should be {str(self._treedef)[:300]}, got {str(other._treedef)[:300]}"


def _outline(tree: Any) -> Any:
    if tree is None:
        return ["none", [], []]
    entered = iter([False])  # open the top node alone, even if it is its own child
    children, top = jax.tree.flatten_with_path(tree, is_leaf=lambda _: next(entered, True))
    if (node := top.node_data()) is None:
        return LEAF
    steps = [path[0] for path, _ in children]
    parts = [[_key(step) for step in steps], [_outline(child) for _, child in children]]
    if type(tree) in (tuple, list, dict):
        return [type(tree).__name__, *parts]
    if isinstance(tree, tuple) and hasattr(tree, "_fields") and node[1] is None:
        return [f"namedtuple {type(tree).__name__}", *parts]
    kind = "object" if steps and all(hasattr(step, "name") for step in steps) else "dict"
    return [kind, *parts, [type(tree).__name__, static_fields.digest(node[1])]]


def _mismatch(wanted: Any, given: Any, place: str) -> str | None:
    """How the outline `given` differs from `wanted`, as a predicate, or None if it will do."""
    at = f" at {place}" if place else ""
    if LEAF in (wanted, given):
        return (
            None
            if wanted == given
            else f"should have {node_name(wanted)}{at}, got {node_name(given)}"
        )
    stands_in = len(wanted) > 3 and node_name(given) == "a dict"
    if not stands_in and node_name(wanted) != node_name(given):
        return f"should have {node_name(wanted)}{at}, got {node_name(given)}"
    if not stands_in and wanted[3:] != given[3:]:
        return f"has {node_name(given)}{at} whose static fields differ"
    children = dict(zip(map(_typed, given[1]), given[2], strict=True))
    if children.keys() != set(map(_typed, wanted[1])):
        keys = [list(map(key_from_json, node[1])) for node in (wanted, given)]
        return f"should have the keys {keys[0]}{at}, got {keys[1]}"
    for key, child in zip(wanted[1], wanted[2], strict=True):
        if problem := _mismatch(child, children[_typed(key)], place + step_text(wanted[0], key)):
            return problem
    return None


def _key(step: Any) -> Any:
    return _key_to_json(
        next((getattr(step, a) for a in ("key", "name", "idx") if hasattr(step, a)), step)
    )


def _key_to_json(key: Any) -> Any:
    if isinstance(key, enum.Enum):
        return ["enum", str(key), type(key).__module__, type(key).__qualname__, key.name]
    if isinstance(key, np.number | np.bool_ | np.str_):
        key = key.item()
    if isinstance(key, tuple):
        return ["tuple", str(key), *map(_key_to_json, key)]
    if isinstance(key, bytes):
        return ["bytes", str(key), key.hex()]
    return key if isinstance(key, str | int | float | None) else ["text", str(key)]


def _typed(key: Any) -> Any:
    return tuple(key[:2]) if isinstance(key, list) else key
