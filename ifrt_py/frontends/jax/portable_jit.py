"""`ifrt.jit` on a backend other than JAX's own: each new trace becomes a `Program`."""

import collections
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ifrt_py.backend.buffer_array import BufferArray
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.jax import recompiles
from ifrt_py.runtime.client import Client, default_client
from ifrt_py.runtime.compiles import explaining_compiles, note_compile
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.own_request import ensure_request

MAX_EXECUTABLES = 2048


class PortableJit:
    """JAX traces and checks each call. Outputs come back through the host as `jax.Array`s."""

    def __init__(self, jitted: Any, client: Client | None) -> None:
        self._jitted, self._client = jitted, client
        self._name = getattr(jitted, "__name__", "function").strip("<>")
        self._calls = recompiles.Calls(*jax_internals.static_arguments(jitted))
        self._executables = collections.OrderedDict[Any, LoadedExecutable]()
        self._compiling = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax_internals.is_tracing() or jax.config.jax_disable_jit:
            return self._jitted(*args, **kwargs)
        client = self._client or default_client()
        args, kwargs = jax.tree.map(_known_to_jax, (args, kwargs))
        with ensure_request(client.runtime, self._name):
            return self._call(client, args, kwargs)

    def _call(self, client: Client, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        began = time.monotonic_ns()
        traced, leaves = jax_internals.traced_with_leaves(self._jitted, args, kwargs)
        if (exe := self._executables.get(key := (client, traced.jaxpr))) is None:
            with self._compiling:
                if (exe := self._executables.get(key)) is None:
                    with explaining_compiles(self._calls.add(args, kwargs, client.runtime)):
                        note_compile("trace", self._name, began, client.runtime)
                        exe = self._executables[key] = client.compile(self._program(traced))
                    if len(self._executables) > MAX_EXECUTABLES:
                        self._executables.popitem(last=False)
                else:
                    note_compile("wait", self._name, began, client.runtime)
        infos = jax.tree.leaves(traced.args_info)
        donated = [
            a
            for a, info in zip(leaves, infos, strict=True)
            if info.donated and isinstance(a, jax.Array)
        ]
        uses = collections.Counter(map(id, leaves))
        if any(uses[id(array)] > 1 for array in donated):
            raise InvalidArgumentError(f"{self._name}: a donated array is also another argument")
        inputs = list(map(_as_input, leaves, traced.jaxpr.in_avals))
        outputs = list(map(_as_output, exe.execute(inputs).wait(), traced.jaxpr.out_avals))
        for array in donated:
            array.delete()
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
            jax_internals.check_finite(self._name, outputs)
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), outputs)

    def _program(self, traced: Any) -> Program:
        def function(*leaves: Any) -> Any:
            return core.jaxpr_as_fun(traced.jaxpr)(*leaves)

        function.__name__ = function.__qualname__ = self._name
        avals = traced.jaxpr.in_avals
        specs = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
        return Program.from_jax(function, *specs)


def _known_to_jax(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, BufferArray) else leaf


def _as_input(leaf: Any, aval: Any) -> Any:
    """The values that JAX would pass, narrowed by its rules."""
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf))
    is_empty = aval.dtype == jax.dtypes.float0  # which a program has as a bool
    return np.zeros(aval.shape, bool) if is_empty else np.asarray(leaf, aval.dtype)


def _as_output(array: Any, aval: Any) -> Any:
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(array) if array.dtype == aval.dtype else np.asarray(array)
        return jax_internals.wrap_keys(data, aval)
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return jax_internals.array_of(np.asarray(array), aval)
