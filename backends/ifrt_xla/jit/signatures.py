"""Teaches cpp/signatures.cc the calls that it may make without JAX's Python code."""

import collections
import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ifrt_py.extend.helpers import once
from ifrt_xla import jaxlib_api, native
from ifrt_xla.jit import jax_internals
from ifrt_xla.jit.code import JittedCode

MAX_SIGNATURES = 2048


class Miss(NamedTuple):
    """A call that the table lacked, as cpp/signatures.cc took it apart.

    Attributes:
        forms: For each argument, the value if it is static, else its treedef, or None for a leaf.
        counts: For each argument, how many of the `leaves` are its own.
    """

    hash: int
    settings: tuple[Any, ...]
    mesh: Any
    keywords: tuple[str, ...]
    forms: tuple[Any, ...]
    counts: tuple[int, ...]
    leaves: tuple[Any, ...]


class Signatures:
    """One function's table. `call` gives any other call to `general(miss, args, kwargs)`."""

    def __init__(
        self,
        general: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any],
        static_argnums: Collection[int],
        static_argnames: Collection[str],
    ) -> None:
        self._table: dict[int, tuple[Any, ...]] = {}
        self._order = collections.deque[int]()
        self.call: Callable[..., Any] = lambda *args, **kwargs: general(None, args, kwargs)
        if (extension := _extension()) is not None:
            own = extension.Signatures()
            own.table, own.general = self._table, general
            own.static_argnums, own.static_argnames = tuple(static_argnums), tuple(static_argnames)
            self.call = own.call
        jax_internals.register_cache(self)

    def cache_clear(self) -> None:
        self._table.clear()
        self._order.clear()

    def cache_info(self) -> None:
        """JAX asks each of its caches for this."""

    def learner(self, parts: tuple[Any, ...]) -> Callable[[Any, Any, JittedCode], None]:
        """Notes a call's types before it donates anything. Give the result what the call gave."""
        miss = Miss(*parts)
        guards = list(map(_guard, miss.leaves))

        def learn(result: Any, plan: Any, code: JittedCode) -> None:
            if all(guards) and len(plan.kept_var_bitvec) == len(plan.const_args) + len(guards):
                self._add(miss.hash, _signature(miss, guards, result, plan, code))

        return learn

    def _add(self, hash_: int, signature: Any) -> None:
        # Tuples, so that a call that is looking through one is not disturbed.
        self._table[hash_] = (signature, *self._table.get(hash_, ()))
        self._order.append(hash_)
        if len(self._order) > MAX_SIGNATURES:
            oldest = self._order.popleft()
            if rest := self._table.pop(oldest, ())[:-1]:
                self._table[oldest] = rest


@once
def _extension() -> Any:
    if (extension := native.extension()) is not None:
        extension.use_jax(host_type=np.ndarray, **jax_internals.for_native_code())
    return extension


def _guard(leaf: Any) -> Any:
    """What a later leaf must have in common with this one, or None if JAX has to look at each."""
    guard = _extension().Leaf()
    guard.type = type(leaf)
    if guard.type is jaxlib_api.ArrayImpl:
        if leaf.is_deleted() or not (leaf.committed or len(leaf.sharding.device_set) == 1):
            return None
        guard.aval, guard.shardings, guard.committed = leaf.aval, [leaf.sharding], leaf.committed
        guard.layout = jax_internals.layout_of(leaf) if leaf.ndim > 1 else None
        guard.first = weakref.ref(leaf)
    elif guard.type is np.ndarray:
        guard.shape, guard.dtype = leaf.shape, leaf.dtype
    elif guard.type not in (bool, int, float, complex):
        try:
            guard.aval = jax.typeof(leaf)
        except TypeError:
            return None
    return guard


def _signature(miss: Miss, guards: Sequence[Any], result: Any, plan: Any, code: JittedCode) -> Any:
    """`plan` is what JAX would give its own fast path."""
    # JAX takes the leaves of keyword arguments in the order of their names.
    ends, first = list(itertools.accumulate(miss.counts)), len(miss.counts) - len(miss.keywords)
    named = sorted(range(first, len(ends)), key=lambda index: miss.keywords[index - first])
    order = [n for i in [*range(first), *named] for n in range(ends[i] - miss.counts[i], ends[i])]

    count = len(plan.const_args)
    constants = list(itertools.compress(plan.const_args, plan.kept_var_bitvec))
    used = list(itertools.compress(order, plan.kept_var_bitvec[count:]))
    places = zip(plan.in_shardings, plan.in_device_local_layouts, strict=True)
    for index, place in zip(used, list(places)[len(constants) :], strict=True):
        guards[index].place = _placer(miss.leaves[index], *place)

    outputs, _ = jax_internals.flatten(result)
    handlers = [jaxlib_api.result_handler(o.aval, o.sharding, o.committed) for o in outputs]
    signature = _extension().Signature()
    signature.settings, signature.mesh = miss.settings, miss.mesh
    signature.keywords, signature.forms = miss.keywords, miss.forms
    signature.leaves, signature.constants = tuple(guards), tuple(constants)
    signature.used, signature.launch = tuple(used), code.fast_launch(handlers)
    is_one_array = type(result) is jaxlib_api.ArrayImpl
    signature.unflatten = None if is_one_array else plan.out_pytree_def.unflatten
    return signature


def _placer(leaf: Any, sharding: Any, layout: Any) -> Callable[[Any], Any] | None:
    """None for an array that is where the code wants it."""
    if layout is None and type(leaf) is jaxlib_api.ArrayImpl:
        if leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
            return None
    elif layout is None and len(sharding.device_set) == 1:
        is_plain = type(leaf) is np.ndarray and leaf.dtype.kind != "V"
        if is_plain or isinstance(leaf, int | float | complex | np.number):
            return jax_internals.host_placer(jax.typeof(leaf), sharding)
    return jax_internals.placer(sharding, layout)
