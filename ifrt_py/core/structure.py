"""The structure of an argument or a result, in a form that can be saved without pickle."""

import collections
import contextlib
import enum
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

LEAF = "*"


class Structure:
    """Takes an argument apart into a program's flat arrays, and puts a result together from them.

    It knows tuples, lists and mappings, and needs no JAX. Its `outline` is in JSON's types, and
    docs/saving.md describes it.
    """

    __slots__ = ("outline", "size")

    def __init__(self, outline: Any) -> None:
        self.outline = outline
        self.size = sum(1 for _ in _paths(outline))

    @staticmethod
    def leaf() -> "Structure":
        """The structure of a single array."""
        return Structure(LEAF)

    @staticmethod
    def flat(size: int) -> "Structure":
        """The structure of a tuple of arrays."""
        return Structure(["tuple", list(range(size)), [LEAF] * size])

    @property
    def is_leaf(self) -> bool:
        return bool(self.outline == LEAF)

    def paths(self) -> list[str]:
        """Where each leaf is, as Python would spell it: `['layers'][0].bias`."""
        return ["".join(text for _, text in path) for path in _paths(self.outline)]

    def flatten(self, tree: Any) -> list[Any] | None:
        """The leaves of `tree`, or None if it has another structure."""
        try:
            return list(_plain_leaves(self.outline, tree, ""))
        except _MismatchError:
            return None

    def difference(self, tree: Any) -> str:
        """How `tree`, which `flatten` refused, differs from this structure."""
        try:
            return f"has {len(list(_plain_leaves(self.outline, tree, '')))} arrays"
        except _MismatchError as mismatch:
            return str(mismatch)

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """A tree of this structure that holds `leaves`."""
        return _build(self.outline, iter(leaves))

    def unflattener(self) -> Callable[[Sequence[Any]], Any]:
        """`unflatten` for the right number of leaves, with no Python code where that can be."""
        return operator.itemgetter(0) if self.is_leaf else self.unflatten


class _MismatchError(Exception):
    pass


def _plain_leaves(outline: Any, tree: Any, place: str) -> Iterator[Any]:
    if outline == LEAF:
        yield tree
        return
    kind, keys, children = outline
    at = f" at {place}" if place else ""
    classes: dict[str, Any] = {"dict": Mapping, "none": type(None)}
    if not isinstance(tree, classes.get(kind, (tuple, list))):
        raise _MismatchError(f"should have {node_name(outline)}{at}, got a {type(tree).__name__}")
    if kind != "dict" and len(tree or ()) != len(keys):
        raise _MismatchError(f"should have {len(keys)} parts{at}, got {len(tree)}")
    if kind == "dict" and set(tree) != set(keys):
        raise _MismatchError(f"should have the keys {keys}{at}, got {list(tree)}")
    for index, (key, child) in enumerate(zip(keys, children, strict=True)):
        part = tree[key if kind == "dict" else index]
        yield from _plain_leaves(child, part, place + step_text(kind, key))


def node_name(outline: Any) -> str:
    """How messages name the top of an outline: "an array", "a dict"."""
    if outline == LEAF:
        return "an array"
    name = outline[3][0] if len(outline) > 3 else outline[0].split()[-1]
    return "None" if name == "none" else f"a {name}"


def key_from_json(key: Any) -> Any:
    """A key whose class this process does not have comes back as its text."""
    if not isinstance(key, list):
        return key
    kind, text, *parts = key
    if kind == "enum":
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            owner = operator.attrgetter(parts[1])(sys.modules[parts[0]])
            return owner[parts[2]] if issubclass(owner, enum.Enum) else text
    if kind == "tuple":
        return tuple(map(key_from_json, parts))
    return bytes.fromhex(parts[0]) if kind == "bytes" else text


def _untyped(key: Any) -> Any:
    """Format version 1 kept only the text of an unusual key."""
    return key[1] if isinstance(key, list) else key


def step_text(kind: str, key: Any) -> str:
    """The step into a child as Python would spell it: `.bias` or `[0]`."""
    dotted = kind.startswith(("namedtuple", "object"))
    return f".{_untyped(key)}" if dotted else f"[{_untyped(key)!r}]"


def _paths(outline: Any) -> Iterator[tuple[tuple[Any, str], ...]]:
    """For each leaf, the steps that lead to it, each as its key and its spelling."""
    if outline == LEAF:
        yield ()
        return
    kind, keys, children = outline[:3]
    for key, child in zip(keys, children, strict=True):
        for rest in _paths(child):
            yield ((_untyped(key), step_text(kind, key)), *rest)


def leaf_keys(outline: Any) -> list[tuple[Any, ...]]:
    """For each leaf, the keys that lead to it."""
    return [tuple(key for key, _ in path) for path in _paths(outline)]


def _build(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline == LEAF:
        return next(leaves)
    kind, keys, children = outline[:3]
    values = [_build(child, leaves) for child in children]
    if kind.startswith("namedtuple "):
        return _namedtuple(kind.split()[1], tuple(keys))(*values)
    if kind in ("dict", "object"):
        mapping = collections.OrderedDict if node_name(outline) == "a OrderedDict" else dict
        return mapping(zip(map(key_from_json, keys), values, strict=True))
    return {"none": None, "tuple": tuple(values), "list": values}[kind]


@functools.lru_cache(maxsize=256)
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)
