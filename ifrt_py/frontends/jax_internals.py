"""The private names of jax and jaxlib that making a program needs."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax._src import config, core, dispatch, pjit, sharding_impls
from jax._src.interpreters import mlir, partial_eval, pxla
from jax.extend.core import primitives
from jaxlib import _hlo, _jax

from ifrt_py.system.once import once

_LIFTED: ContextVar[dict[Any, dict[str, Any]] | None] = ContextVar("lifted", default=None)
_TRACES: ContextVar[Any] = ContextVar("traces", default=None)


def wrap_execution_options(wrap: Callable[[Any], Any]) -> Any:
    """Has `jax.execution_options` use `wrap(variable)`, and gives the variable or None."""
    if not hasattr(jax, "execution_options"):
        return None
    module: Any = importlib.import_module("jax._src.execution_options")
    variable = module.execution_options_context_manager
    module.execution_options_context_manager = wrap(variable)
    return variable


def without_earlier_traces() -> Any:
    """For use while tracing: `jit`, `scan`, `cond` and the like call their functions again.

    JAX keeps traces by the identity of a function, and cannot see that a closed-over value has
    changed. This setting is part of its key. A new one from `jax.make_user_context` would do the
    same, but adding it has every jitted function in the process compiled again.
    """
    shared = _TRACES.get()
    return config.jax_jit_cpp_cache_obj(_new_traces() if shared is None else shared)


@contextlib.contextmanager
def sharing_traces() -> Iterator[None]:
    """For many shapes of one function: what is traced in the block counts as not earlier."""
    token = _TRACES.set(_new_traces())
    try:
        yield
    finally:
        _TRACES.reset(token)


def _new_traces() -> Any:
    return _jax.PjitFunctionCache(capacity=64)


@contextlib.contextmanager
def lifting_compiler_options() -> Iterator[dict[Any, dict[str, Any]]]:
    """Lets a traced function call one with `compiler_options`, and lists those by its jaxpr."""
    _intercept_nested_jit()
    lifted: dict[Any, dict[str, Any]] = {}
    token = _LIFTED.set(lifted)
    try:
        yield lifted
    finally:
        _LIFTED.reset(token)


@once
def _intercept_nested_jit() -> None:
    stage = partial_eval.custom_staging_rules[primitives.jit_p]

    def lift(*args: Any, **params: Any) -> Any:
        if params["compiler_options_kvs"] and (lifted := _LIFTED.get()) is not None:
            lifted[params["jaxpr"]] = dict(params["compiler_options_kvs"])
            params["compiler_options_kvs"] = ()
        return stage(*args, **params)

    partial_eval.custom_staging_rules[primitives.jit_p] = lift


def release(jaxpr: Any) -> None:
    """For use after lowering. In jax 0.12 this cache's entry holds its own weak key for ever."""
    pxla._dce_jaxpr.evict_weakref(jaxpr)


def new_ir_context() -> Any:
    """From jax 0.12, `make_ir_context` reuses one, which renames a second module's weights."""
    return getattr(mlir, "_create_ir_context", mlir.make_ir_context)()


def hlo_text_to_proto(text: str) -> bytes:
    return bytes(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def mhlo_to_stablehlo(bytecode: bytes) -> bytes:
    return bytes(_jax.mlir.mhlo_to_stablehlo(bytecode))


def named_shardings(exported: Any) -> tuple[list[Any], list[Any]]:
    """Of the inputs and of the outputs. None for one that is open, or if the artifact is old."""
    return list(exported._in_named_shardings), list(exported._out_named_shardings)


# Jitted functions


def is_tracing() -> bool:
    return not core.trace_state_clean()


def trace_settings() -> dict[str, Any]:
    """Those under which JAX traces a function again."""
    names = _jax.config.trace_context_names()
    return dict(zip(names, config.trace_context(), strict=True))


def static_arguments(jitted: Any) -> tuple[Any, tuple[int, ...], tuple[str, ...], str]:
    """A function's `inspect.Signature` or None, its static numbers and names, and its origin."""
    info = jitted._jit_info
    return info.fun_signature, info.static_argnums, info.static_argnames, info.fun_sourceinfo


def traced_with_leaves(
    jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Any]]:
    """A call's `jax.stages.Traced`, and the flat arguments of that."""
    traced = jitted.trace(*args, **kwargs)
    _, leaves = pjit._infer_params(jitted._fun, jitted._jit_info, tuple(args), dict(kwargs))
    return traced, list(leaves)


def array_of(values: Any, aval: Any) -> Any:
    """An uncommitted array that is weakly typed if `aval` is. It launches nothing."""
    make = getattr(sharding_impls, "make_single_device_sharding", None)
    sharding = (make or sharding_impls.SingleDeviceSharding)(device := pxla.get_default_device())
    plain = core.ShapedArray(values.shape, values.dtype, weak_type=aval.weak_type)
    return pxla.batched_device_put(plain, sharding, [values], [device], committed=False)


def wrap_keys(data: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(jax.device_put(data), impl=aval.dtype._impl)


def check_finite(name: str, arrays: Sequence[Any]) -> None:
    """Raises `FloatingPointError` as `jax.debug_nans` and `jax.debug_infs` ask."""
    try:
        dispatch.check_special(name, [a for a in arrays if isinstance(a, _jax.ArrayImpl)])
    except pjit.api_util.InternalFloatingPointError as error:
        raise FloatingPointError(f"invalid value ({error.ty}) encountered in {name}") from None
