"""Makes all that JAX executes an execution of ours, until it is closed."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from ifrt_py import Client, FailedPreconditionError, InvalidArgumentError, default_client, extend
from ifrt_py.extend.jax import thread_options
from ifrt_xla.jit import dispatch, jax_internals
from ifrt_xla.jit.dispatch import Dispatch, Target

MAX_VARIANTS = 64

_lock = threading.RLock()
_active: "_Patches | None" = None
_has_fallback = False


def instrument(client: Client | None = None) -> "Instrumentation":
    """Gives all that JAX executes from now on a record, under the ambient request and options.

    That includes eager ops and functions that were compiled earlier, on any thread. The client is
    by default the shared one, which is not made before JAX first runs something. It lasts until
    the result's `close`, or for a `with` block. If it is called again, the last to close ends it.
    """
    if client is not None or os.environ.get("IFRT_BACKEND"):
        chosen = client or default_client()
        if not isinstance(chosen, Client) or not dispatch.runs_jaxs_code(chosen.runtime.backend):
            raise InvalidArgumentError(
                f"instrument needs a client of JAX's own devices, got {chosen!r}; "
                "for another backend, use ifrt.jit(fn, client=client)"
            )
    with _lock:
        if _active is None or not _active.users:
            _patch_for(client)
        elif not _is_same(_active.target.client, client):
            raise FailedPreconditionError(
                "JAX is already instrumented for another client; close that first"
            )
        assert _active is not None
        _active.users.add(handle := Instrumentation())
        return handle


def patch(patches: extend.Patches) -> None:
    """For `ifrt_profiling.instrument`: the default client takes what no `instrument` has claimed.

    It makes no client, as that would start JAX before the program has set it up.
    """
    global _has_fallback
    with _lock:
        if _active is None:
            _patch_for(None)
        _has_fallback = True
    patches.callback(_end_fallback)


def _end_fallback() -> None:
    global _has_fallback
    with _lock:
        _has_fallback = False
        if _active is not None and not _active.users:
            _unpatch()


def _patch_for(client: Client | None) -> None:
    global _active
    if _active is None or _active.target.client is not client:
        jax_internals.check()
        thread_options()  # the default client may be made inside a scope of JAX's
        _unpatch()
        _active = _Patches(Target(client, is_instrument=True))


def _unpatch() -> None:
    global _active
    if _active is not None:
        _active.undo()
        _active = None


def _is_same(first: Client | None, second: Client | None) -> bool:
    return first is second or (first or default_client()) is (second or default_client())


class Instrumentation:
    """What `instrument` gives. A context manager."""

    def close(self) -> None:
        """Gives back plain JAX. Executions in flight still get their records."""
        with _lock:
            if _active is not None and self in _active.users:
                _active.users.remove(self)
                if not _active.users and _has_fallback:
                    _patch_for(None)
                elif not _active.users:
                    _unpatch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Instrumentation{'' if _active and self in _active.users else ' (closed)'}>"


class _Jitted(extend.JittedFunction):
    """What `jax.jit` gives meanwhile. It prints as JAX's own object, and passes for one."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(self.jitted)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.jitted)


class _Patches:
    """The changes to JAX, and a `Dispatch` for each function that lives."""

    def __init__(self, target: Target) -> None:
        self.target, self.users = target, set[Instrumentation]()
        self._by_function: dict[int, list[tuple[Any, Dispatch]]] = {}
        self._by_compiled = weakref.WeakKeyDictionary[Any, Dispatch]()
        self._made = weakref.WeakSet[extend.JittedFunction]()
        ours = jax_internals.Diversions(
            jitted=self._call_of,
            new_function=self._new_function,
            forget=self._forget,
            run_traced=functools.partial(dispatch.run_traced, target),
            compiled=self._call_of_compiled,
            execute=functools.partial(dispatch.execute, target),
            compile=functools.partial(dispatch.compile_ahead, target),
        )
        patches = jax_internals.patches(ours)
        self._originals = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
        for patch in patches:
            setattr(*patch)
        jax_internals.forget_fast_paths()

    def undo(self) -> None:
        for original in reversed(self._originals):
            setattr(*original)
        jax_internals.forget_fast_paths()
        for function in list(self._made):
            function.__call__ = function.jitted
        self._by_function.clear()
        self._by_compiled.clear()

    def _call_of(self, fun: Any, info: Any) -> Callable[..., Any]:
        variants = self._by_function.get(id(fun), ())
        for known, found in variants:
            if known is info:
                return found.signatures.call
        # As in `jax.jit(f)(x)` on each call.
        settings = jax_internals.settings_of(info)
        for known, found in variants:
            if jax_internals.settings_of(known) == settings:
                return found.signatures.call
        try:
            reference: Any = weakref.ref(fun, functools.partial(self._drop, id(fun)))
        except TypeError:  # nothing would tell when its id is free again
            return Dispatch.of(self.target, lambda: fun, info).signatures.call
        made = Dispatch.of(self.target, reference, info)
        self._by_function[id(fun)] = [(info, made), *variants][:MAX_VARIANTS]
        return made.signatures.call

    def _drop(self, key: int, _: object) -> None:
        self._by_function.pop(key, None)

    def _new_function(self, jitted: Any) -> Any:
        """Its calls come straight to us, and not by way of JAX's `cache_miss`."""
        function = _Jitted(jitted, self._call_of(*jax_internals.parts_of(jitted)))
        with _lock:
            if _active is not self:
                return jitted
            self._made.add(function)
        return function

    def _forget(self, fun: Any) -> None:
        for _, found in self._by_function.get(id(fun), ()):
            found.signatures.cache_clear()

    def _call_of_compiled(self, compiled: Any) -> Callable[..., Any]:
        if (found := self._by_compiled.get(compiled)) is None:
            cache_miss = jax_internals.cache_miss_of_compiled(compiled)
            found = self._by_compiled[compiled] = Dispatch(self.target, "", lambda: cache_miss)
        return found.signatures.call
