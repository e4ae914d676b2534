"""The private names of JAX's dispatch. Each is looked up when it is used, after `check`.

A jitted function's C++ code has no place for a run id, but when it lacks an entry it calls a Python
function, `cache_miss`. We run copies of that and of its helpers with a few globals changed. So the
types, errors and flags are JAX's own on every version, and only `patches` touches JAX itself.
"""

import copy
import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ifrt_py import UnavailableError
from ifrt_py.extend.helpers import once
from ifrt_xla import jaxlib_api

_NAMES = {
    "pjit": "_cpp_pjit _get_fastpath_data _infer_params _pjit_call_impl_python _resolve_and_lower "
    "_run_python_pjit config jit_evict_fn PjitInfo.static_argnums PjitInfo.fun_signature "
    "_cpp_pjit_cache_fun_only _cpp_pjit_cache_explicit_attributes",
    "interpreters.pxla": "ExecuteReplicated.__call__ ExecuteReplicated.xla_executable cc_shard_arg "
    "MeshComputation.compile MeshExecutable._unsafe_call MeshExecutable.create_cpp_call "
    "MeshExecutableFastpathData.kept_var_bitvec MeshExecutableFastpathData.const_args",
    "stages": "Compiled.__call__",
    "api": "_post_hook_state",
    "config": "no_tracing trace_context",
    "core": "eval_trace._weakref trace_state trace_state_clean",
    "tree_util": "dispatch_registry",
    "util": "register_cache",
    "lib": "_jax.PjitFunction.clear_cache _jax.PjitFunctionCache.clear_all",
}
# For each function that we copy or divert, the globals through which it must reach the next.
_CALLS = {
    "cache_miss": ("_infer_params", "_run_python_pjit", "_get_fastpath_data"),
    "_run_python_pjit": ("_pjit_call_impl_python",),
    "_pjit_call_impl_python": ("_resolve_and_lower",),
}


def _module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def check() -> None:
    """Raises `UnavailableError` if this version of JAX has moved what we need."""
    try:
        for module, names in _NAMES.items():
            operator.attrgetter(*names.split())(_module(module))
        _concrete_mesh()
        for name, callees in _CALLS.items():
            code = _cache_miss_code() if name == "cache_miss" else _own()[name].__code__
            if missing := set(callees) - set(code.co_names):
                raise AttributeError(f"{name} does not call {missing.pop()}")
    except (AttributeError, ImportError, LookupError) as error:
        raise UnavailableError(
            f"cannot follow the calls of jax {jax.__version__}, as its private code has changed "
            f"({error}); use a release of jax that ifrt-py supports, or client.compile"
        ) from error


@once
def _own() -> dict[str, Any]:
    """The globals of JAX's `pjit` before any patch, and the methods that we patch."""
    pxla = _module("interpreters.pxla")
    methods = {"execute": pxla.ExecuteReplicated.__call__, "compile": pxla.MeshComputation.compile}
    return {**vars(_module("pjit")), "ifrt_methods": methods}


@once
def _cache_miss_code() -> types.CodeType:
    codes = [c for c in _own()["_cpp_pjit"].__code__.co_consts if isinstance(c, types.CodeType)]
    if (code := {c.co_name: c for c in codes}["cache_miss"]).co_freevars != ("fun", "jit_info"):
        raise AttributeError(f"cache_miss closes over {code.co_freevars}")
    return code


def _concrete_mesh() -> Any:
    return getattr(_module("config"), "device_context", None) or _module("mesh").device_context


def _config_for_dispatch() -> Any:
    """Under `jax.no_tracing`, `cache_miss` refuses any call. Tracing itself still does."""
    never = types.SimpleNamespace(value=False)
    return types.SimpleNamespace(**vars(_module("config")) | {"no_tracing": never})


# Calling


class PythonDispatch:
    """JAX's dispatch in Python, which gets each executable from `compiled(computation)`."""

    def __init__(self, compiled: Callable[[Any], Any]) -> None:
        def lower(*args: Any, **kwargs: Any) -> Any:
            computation = _own()["_resolve_and_lower"](*args, **kwargs)
            diverted = copy.copy(computation)
            diverted.compile = lambda: compiled(computation)
            return diverted

        self._globals = _own() | {"_resolve_and_lower": lower, "config": _config_for_dispatch()}
        for name in ("_run_python_pjit", "_pjit_call_impl_python"):
            self._globals[name] = types.FunctionType(_own()[name].__code__, self._globals)
        self.run_traced: Callable[..., Any] = self._globals["_pjit_call_impl_python"]

    def cache_miss(self, fun: Any, info: Any) -> Callable[..., tuple[Any, Any, bool]]:
        """It gives the result, what a fast path needs or None, and whether that will go stale."""
        closure = types.CellType(fun), types.CellType(info)
        made = types.FunctionType(_cache_miss_code(), self._globals, closure=closure)
        return _own()["api_boundary"](made)  # type: ignore[no-any-return]


def parts_of(jitted: Any) -> tuple[Any, Any]:
    """The function, and a `PjitInfo` with the arguments of `jax.jit`."""
    return jitted._fun, jitted._jit_info


def cache_miss_of_compiled(compiled: Any) -> Callable[..., tuple[Any, Any, bool]]:
    """The same as `PythonDispatch.cache_miss`, for a `jax.stages.Compiled`."""
    params = compiled._params
    if (fast := compiled._executable.create_cpp_call(params)) is not None:
        return fast._cache_miss  # type: ignore[no-any-return]
    call = jax.stages.Compiled.call
    return lambda *args, **kwargs: (call(params, *args, **kwargs)[0], None, False)


def is_tracing() -> bool:
    return not _own()["core"].trace_state_clean()


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """As JAX's fast path does: a typed key is its data."""
    return _own()["tree_util"].dispatch_registry.flatten(tree)  # type: ignore[no-any-return]


def placer(sharding: Any, layout: Any) -> Callable[[Any], Any]:
    """Puts any argument where an executable wants it."""
    return functools.partial(_own()["pxla"].cc_shard_arg, sharding=sharding, layout=layout)


def host_placer(aval: Any, sharding: Any) -> Callable[[Any], Any]:
    """The same, several times quicker, for a NumPy array or a number and one device."""
    put, devices = jaxlib_api.implicit_device_put, list(sharding.device_set)
    return lambda value: put(aval, sharding, [value], devices)


def layout_of(array: Any) -> Any:
    return array._pjrt_layout


def register_cache(cache: Any) -> None:
    """Has `jax.clear_caches` call its `cache_clear`, for as long as it lives."""
    _module("util").register_cache(cache, "ifrt")


@once
def for_native_code() -> dict[str, Any]:
    """What cpp/signatures.cc asks JAX on each call."""
    core, array = _module("core"), jaxlib_api.ArrayImpl
    return {
        "get_value": type(core.trace_state).value.fget,
        "trace_state": core.trace_state,
        "top_level": core.eval_trace._weakref,
        "post_hook": _module("api")._post_hook_state,  # set under debug_nans and debug_infs
        "concrete_mesh": _concrete_mesh(),
        "get_settings": _module("config").trace_context,
        "flatten": _module("tree_util").dispatch_registry.flatten,
        "typeof": jax.typeof,
        "array_type": array,
        "get_aval": array.aval.fget,
        "get_sharding": array._sharding.fget,
        "get_committed": array._committed.fget,
        "get_layout": array._pjrt_layout.fget,
        "is_deleted": array.is_deleted,
    }


# Executables. A `MeshComputation` compiles to a `MeshExecutable`, whose `unsafe_call` is an
# *executor*, which places the arguments and calls jaxlib's `LoadedExecutable`.


def device_list(computation: Any) -> Sequence[Any]:
    return tuple(computation._device_list or ())


def compiled_by_jax(computation: Any) -> Any:
    return computation._executable


def compile_copy(computation: Any, module: Any) -> Any:
    """Compiles `module` in place of the computation's own, and leaves JAX's caches as they are."""
    other = copy.copy(computation)
    other._hlo, other._executable = module, None
    return _own()["ifrt_methods"]["compile"](other)


def spans_processes(executor: Any) -> bool:
    shardings = [*executor.in_handler.in_shardings, *executor.out_handler.out_shardings]
    return not all(sharding.is_fully_addressable for sharding in shardings)


def diverted(executable: Any, call: Callable[..., Any]) -> Any:
    """A copy of a `MeshExecutable` whose executor is `call`."""
    executor, other = executable.unsafe_call, copy.copy(executable)
    other._unsafe_call = _diverted_type().__new__(_diverted_type())
    for name in set(type(executor).__slots__) - {"__weakref__"}:
        setattr(other._unsafe_call, name, getattr(executor, name))
    other._unsafe_call.call = call
    return other


@once
def _diverted_type() -> Any:
    """JAX gives what a fast path needs only for an executor of its own class."""
    call = {"__call__": lambda self, *args: self.call(*args)}
    return type("Diverted", (_own()["pxla"].ExecuteReplicated,), call)


def execute_through(executor: Any, launch: Callable[[Any], tuple[Any, Any]], args: Any) -> Any:
    """Calls an executor, which gets jaxlib's results and their token from `launch(inputs)`."""

    def execute_sharded(inputs: Any, with_tokens: bool = False) -> Any:
        results, token = launch(inputs)
        consume = results.consume_with_handlers
        return types.SimpleNamespace(consume_with_handlers=consume, consume_token=lambda: token)

    other, loaded = copy.copy(executor), executor.xla_executable
    other.xla_executable = types.SimpleNamespace(
        execute_sharded=execute_sharded, local_devices=loaded.local_devices
    )
    return _own()["ifrt_methods"]["execute"](other, *args)


# Patching


class Diversions(NamedTuple):
    """Where JAX's calls go while it is instrumented.

    Attributes:
        jitted: Takes a function and its `PjitInfo`, and gives what makes its calls.
        new_function: Takes what `jax.jit` has made, and gives what it returns.
        forget: Takes a function whose `clear_cache` was called.
        run_traced: In place of `PythonDispatch.run_traced`, which transformations end in.
        compiled: Takes a `jax.stages.Compiled`, and gives what makes its calls.
        execute: Takes an executor and its arguments.
        compile: Takes a name, and a function that compiles ahead of time.
    """

    jitted: Callable[[Any, Any], Callable[..., Any]]
    new_function: Callable[[Any], Any]
    forget: Callable[[Any], None]
    run_traced: Callable[..., Any]
    compiled: Callable[[Any], Callable[..., Any]]
    execute: Callable[..., Any]
    compile: Callable[[str, Callable[[], Any]], Any]


class _Untraced(list[Any]):
    """What `cache_miss` gets for both the trace and the flat arguments, so that it needs neither.

    If the patches are taken away just then, it becomes both.
    """

    call: tuple[Any, Any, Any, Any]

    def __getattr__(self, name: str) -> Any:
        params, self[:] = _own()["_infer_params"](*self.call)
        return getattr(params, name)


def patches(ours: Diversions) -> list[tuple[Any, str, Any]]:
    """Each owner, attribute and new value, in an order that is safe while other threads call."""
    own, cache_miss = _own(), _cache_miss_code()
    pjit, pxla, methods = _module("pjit"), own["pxla"], own["ifrt_methods"]
    no_jaxpr = types.SimpleNamespace(effects=(), consts=())

    def infer_params(*call: Any) -> Any:
        if sys._getframe(1).f_code is not cache_miss:
            return own["_infer_params"](*call)
        untraced = _Untraced()
        untraced.call = call
        return untraced, untraced

    def run(params: Any, flat: Any, fun: Any, args: Any, kwargs: Any) -> Any:
        if type(params) is not _Untraced:
            return own["_run_python_pjit"](params, flat, fun, args, kwargs)
        result = ours.jitted(fun, params.call[1])(*args, **kwargs)
        return result, (), None, (), no_jaxpr, None, None, ()

    def new_function(fun: Any, info: Any) -> Any:
        jitted = own["_cpp_pjit"](fun, info)
        is_eager_op = hasattr(fun, "_apply_primitive")  # JAX keeps those, so they stay its own
        return jitted if is_eager_op else ours.new_function(jitted)

    def clear_cache(jitted: Any) -> None:
        ours.forget(jitted._fun)
        own["jit_evict_fn"](jitted)

    def compile_ahead(computation: Any, *args: Any, **kwargs: Any) -> Any:
        work = functools.partial(methods["compile"], computation, *args, **kwargs)
        return work() if computation._executable else ours.compile(computation._name, work)

    return [
        (pxla.ExecuteReplicated, "__call__", lambda self, *args: ours.execute(self, *args)),
        (pxla.MeshComputation, "compile", compile_ahead),
        (jax.stages.Compiled, "__call__", lambda self, /, *a, **k: ours.compiled(self)(*a, **k)),
        (_module("lib")._jax.PjitFunction, "clear_cache", clear_cache),
        (pjit, "jit_evict_fn", clear_cache),
        (pjit, "_get_fastpath_data", lambda *_: None),
        (pjit, "_pjit_call_impl_python", ours.run_traced),
        (pjit, "config", _config_for_dispatch()),
        (pjit, "_run_python_pjit", run),
        (pjit, "_infer_params", infer_params),
        (pjit, "_cpp_pjit", new_function),
    ]


def plain_execute(executor: Any, args: Sequence[Any]) -> Any:
    return _own()["ifrt_methods"]["execute"](executor, *args)


def plain_compile(computation: Any) -> Any:
    return _own()["ifrt_methods"]["compile"](computation)


def forget_fast_paths() -> None:
    """Has each jitted function call `cache_miss` again. It compiles nothing."""
    _own()["_cpp_pjit_cache_fun_only"].clear()
    _own()["_cpp_pjit_cache_explicit_attributes"].clear()
    _module("lib")._jax.PjitFunctionCache.clear_all()


def settings_of(info: Any) -> Mapping[str, Any]:
    """What tells two `jax.jit`s of one function apart."""
    return {name: value for name, value in info._asdict().items() if not name.startswith("fun_")}
