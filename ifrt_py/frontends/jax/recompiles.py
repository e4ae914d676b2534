"""Says what was new about a call that made a jitted function compile."""

import collections
import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ifrt_py.frontends import jax_internals

MAX_CALLS, MAX_ORIGINS = 32, 4096
_JAX_FOLDER = f"{Path(jax.__file__).parent}/"
_LISTED, _SHOWN, _KEPT = 3, 80, 20_000


class Calls:
    """The types and static values of a function's latest distinct calls.

    `origin` is where the function is written, as JAX says it: "embed at /srv/app.py:12".
    """

    def __init__(
        self,
        signature: inspect.Signature | None,
        static_argnums: Collection[int],
        static_argnames: Collection[str],
        origin: str = "",
    ) -> None:
        self._origin = origin
        parameters = signature.parameters.values() if signature else ()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._static = {*static_argnums, *static_argnames}
        self._earlier = collections.deque[dict[str, str]](maxlen=MAX_CALLS)

    def add(self, args: Sequence[Any], kwargs: Mapping[str, Any], client: object = None) -> str:
        """Remembers a call, and says how it differs from the earlier one that is most like it.

        `client` is the state of the one that compiles it, if any does.
        """
        facts: dict[str, str] = {}
        with contextlib.suppress(Exception):  # a user's `repr` must not fail the call
            facts.update(self._facts(args, kwargs))
        earlier = list(self._earlier)
        if facts not in earlier:
            self._earlier.append(facts)
        if not earlier:
            return self._why_first(facts, client)
        changes = min((_changes(each, facts) for each in reversed(earlier)), key=len)
        more = [f"{len(changes) - _LISTED} more changed"] * (len(changes) > _LISTED)
        return "; ".join(changes[:_LISTED] + more) or "JAX's cache had no equal call"

    def _why_first(self, facts: Mapping[str, str], client: object) -> str:
        """JAX knows a function by its object, so one that is made anew is compiled anew."""
        place = self._origin.partition(" at ")[2]
        if client and place and not place.startswith(_JAX_FOLDER):
            # JAX makes many functions of its own from one line. So does a library that jits those
            # of its users, so there the call must be equal too.
            call = hash(frozenset(facts.items())) if "-packages/" in place else 0
            if next(_count_of(weakref.ref(client), self._origin, call)):
                return (
                    f"it was jitted anew, from a new function object ({Path(place).name}); "
                    "call jit once, outside the request"
                )
        return "it was the first call seen"

    def _facts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for place, value in [*enumerate(args), *kwargs.items()]:
            name, is_static = str(place), place in self._static
            if isinstance(place, int):
                name = self._names[place] if place < len(self._names) else f"args[{place}]"
                is_static = is_static or place - len(args) in self._static
            if is_static:
                yield f"static {name}", repr(value)[:_KEPT]
                continue
            leaves, structure = jax.tree.flatten_with_path(value)
            for path, leaf in leaves:
                yield name + jax.tree_util.keystr(path), _type_text(leaf)
            if not jax.tree_util.treedef_is_leaf(structure):
                yield f"the structure of {name}", str(structure)[:_KEPT]
        for name, value in jax_internals.trace_settings().items():
            yield f"JAX's setting {name}", str(value)[:_KEPT]


@functools.lru_cache(MAX_ORIGINS)
def _count_of(client: object, origin: str, call: int) -> Iterator[int]:
    """Counts the functions from one place in the source."""
    return itertools.count()


def _type_text(leaf: Any) -> str:
    kind = jax.typeof(leaf)
    text = f"{'weak ' * kind.weak_type}{kind.dtype}[{','.join(map(str, kind.shape))}]"
    if not isinstance(leaf, jax.Array) or not leaf.committed:
        return text
    devices = ", ".join(sorted(f"{d.platform}:{d.id}" for d in leaf.sharding.device_set))
    return f"{text} on {devices} {getattr(leaf.sharding, 'spec', '')}".rstrip()


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    changes = []
    for name in {**new, **old}:
        if (was := old.get(name, "absent")) != (now := new.get(name, "absent")):
            same = next((n for n, (a, b) in enumerate(zip(was, now, strict=False)) if a != b), 0)
            changes.append(f"{name[:_SHOWN]} was {_from(now, same)}, not {_from(was, same)}")
    return changes


def _from(text: str, position: int) -> str:
    """The part of a long text where it begins to differ."""
    start = 0 if position < _SHOWN // 2 else position - _SHOWN // 4
    return "..." * bool(start) + text[start:][:_SHOWN] + "..." * (len(text) > start + _SHOWN)
