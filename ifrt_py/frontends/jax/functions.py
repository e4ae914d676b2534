"""Programs from JAX functions."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ifrt_py.core.arguments import is_wide
from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.jax import nested_jit, tracing
from ifrt_py.frontends.jax.execution_options import thread_options
from ifrt_py.frontends.jax.mutation import Mutations
from ifrt_py.system import user_warnings

_RANDOM_PRIMITIVES = (
    "random_seed",
    "random_bits",
    "random_gamma",
    "rng_bit_generator",
    "rng_uniform",
)
_NO_STATIC_EXAMPLES = (
    "every example becomes an input of the program, so none can be static; fix the value in the "
    "function instead, as in Program.from_jax(lambda x: fn(x, 3), x)"
)


def from_jax(
    fn: Callable[..., Any], examples: Sequence[Any], donate_argnums: int | Iterable[int]
) -> Program:
    """See `Program.from_jax`."""
    thread_options()  # for a backend other than XLA's, which does this itself
    if not callable(fn):
        raise InvalidArgumentError(f"fn should be a function, got {type(fn).__name__}")
    donated = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    if not all(type(index) is int and 0 <= index < len(examples) for index in donated):
        raise InvalidArgumentError(
            f"donate_argnums should be positions among the {len(examples)} examples, got {donated}"
        )
    name = _function_name(fn).strip("<>")
    specs = tracing.abstract(name, examples)
    parameters = dict(zip(_parameter_names(fn, len(examples)), specs, strict=True))
    try:
        with tracing.as_compile_error(name), jax.enable_x64(tracing.needs_x64(specs)):
            trace = _trace(fn, parameters, donated)
    except CompileError as error:
        said, cause = str(error), error.__cause__
        if "Non-hashable static arguments" in said and "Tracer" in said:
            problem = f"{name}: a static argument of jax.jit depends on an example"
            raise CompileError(f"{problem}; {_NO_STATIC_EXAMPLES}") from cause
        if "static_argnums" in said:  # JAX's advice, which would lead to the error above
            raise CompileError(f"{said}\nBut here {_NO_STATIC_EXAMPLES}") from cause
        raise
    _refuse_other_random_numbers(name, parameters, trace.traced.jaxpr.jaxpr)
    program = tracing.build(trace, name, parameters)
    _warn_if_integers_widened_floats(name, jax.tree.leaves(specs), program)
    return program


def _trace(
    fn: Callable[..., Any], parameters: dict[str, Any], donated: tuple[int, ...]
) -> tracing.Trace:
    """Calls `fn` once, as it is now."""
    name, mutations = _function_name(fn), Mutations()

    def call(*args: Any) -> Any:
        mutations.watch(dict(zip(parameters, args, strict=True)))
        with jax_internals.without_earlier_traces():
            result = fn(*args)
        return mutations.attach_to(result)

    call.__name__, call.__wrapped__ = name, fn  # type: ignore[attr-defined]
    with jax_internals.lifting_compiler_options() as lifted:
        traced = jax.jit(call, keep_unused=True, donate_argnums=donated).trace(*parameters.values())
    jaxpr, result = traced.jaxpr.jaxpr, mutations.result_structure
    mutations.check_returned(name, jaxpr)
    settings = nested_jit.settings(jaxpr, result)
    if settings or mutations.changed:
        # The same trace under a jit that has those settings, and that takes each array by itself.
        def replay(*leaves: Any) -> Any:
            return result.unflatten(core.jaxpr_as_fun(traced.jaxpr)(*leaves)[: result.num_leaves])

        replay.__name__ = name
        if donated:
            settings["donate_argnums"] = tracing.donated_leaves(traced)
        leaves = jax.tree.leaves(tuple(parameters.values()))
        final = jax.jit(replay, keep_unused=True, **settings).trace(*leaves)
    else:
        final = traced
    return tracing.Trace(final, compiler_options=nested_jit.compiler_options(name, jaxpr, lifted))


def _refuse_other_random_numbers(name: str, parameters: dict[str, Any], jaxpr: Any) -> None:
    """NumPy's arrays are 64-bit by default, so such an example does not ask for other numbers."""
    leaves = jax.tree.leaves_with_path(parameters)
    wide = [(path, leaf) for path, leaf in leaves if is_wide(leaf) and not leaf.weak_type]
    if wide and not jax.config.read("jax_enable_x64") and _draws_with_64_bits(jaxpr):
        (parameter, *rest), leaf = wide[0]
        raise CompileError(
            f"{name}: the example {parameter.key}{jax.tree_util.keystr(tuple(rest))} is "
            f"{leaf.dtype}, so its random numbers would not be those of jax.jit; convert that "
            f'with .astype("{jax.dtypes.canonicalize_dtype(leaf.dtype)}"), or call from_jax inside '
            "`with jax.enable_x64(True):` for 64-bit random numbers"
        )


def _draws_with_64_bits(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, [*equation.invars, *equation.outvars]
        if name == "random_seed" and isinstance(seed := values[0], core.Literal):
            values = [] if 0 <= seed.val < 2**32 else values  # those give the same key
        if name in _RANDOM_PRIMITIVES and any(is_wide(value.aval) for value in values):
            return True
    return any(map(_draws_with_64_bits, core.subjaxprs(jaxpr)))


def _warn_if_integers_widened_floats(name: str, leaves: Sequence[Any], program: Program) -> None:
    wide = {str(leaf.dtype) for leaf in leaves if is_wide(leaf) and not leaf.weak_type}
    asked = jax.config.read("jax_enable_x64") or not wide or wide - {"int64", "uint64"}
    if not asked and any(spec.dtype == np.float64 for spec in program.outputs):
        user_warnings.warn(
            f"{name} has a 64-bit integer example, so it was traced as under jax.enable_x64 and "
            "returns float64; for the numbers of plain jax.jit, make the example int32"
        )


def _function_name(fn: Any) -> str:
    """The name of a function or callable object, also behind `functools.partial`."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{index}]" for index in range(len(names), count))][:count]
