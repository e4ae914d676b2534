"""Traces and lowers a jitted function: the step that `from_jax` and `from_exported` share."""

import contextlib
import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from ifrt_py.core.arguments import is_wide
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import CompileError, Error, InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.jax import nested_jit
from ifrt_py.frontends.jax_structure import JaxStructure
from ifrt_py.frontends.stablehlo import modules, own_options, signature
from ifrt_py.frontends.stablehlo.payload import StableHloPayload

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@attrs.frozen
class Trace:
    """A traced function, kept so that it can be lowered for another platform.

    Attributes:
        only: The platforms that it was exported for, or None if any will do.
        platform: The one that it was last lowered for.
    """

    traced: Any
    only: tuple[str, ...] | None = None
    compiler_options: Mapping[str, Any] = attrs.Factory(dict)
    x64: bool = attrs.Factory(lambda: bool(jax.config.read("jax_enable_x64")))
    platform: str = ""

    def for_platform(self, payload: StableHloPayload, name: str, platform: str) -> StableHloPayload:
        if platform == self.platform:
            return payload
        trace = attrs.evolve(self, platform=platform)
        with as_compile_error(name):
            lowered, found = trace.lower()
            other = StableHloPayload.of(found, payload.digest)
        return attrs.evolve(other, lowerings=trace, lowered=lowered)

    def variants(self, payload: StableHloPayload, name: str) -> dict[str, bytes]:
        found = {}
        may_differ = self.only or (
            _PLATFORMS if _asks_for_platform(self.traced.jaxpr.jaxpr) else ()
        )
        for platform in may_differ:
            with contextlib.suppress(CompileError):  # its plugin may be absent here
                other = self.for_platform(payload, name, platform)
                if other.text() != payload.text():
                    found[platform] = other.bytecode
        return found

    def lower(self) -> tuple[Any, signature.Description]:
        # Constants stay inside the module, or it would not be the whole program.
        whole = mlir.LoweringParameters(hoist_constants_as_args=False)
        with jax.enable_x64(self.x64):
            lowered = self.traced.lower(
                lowering_platforms=(self.platform,), _private_parameters=whole
            )
        jax_internals.release(self.traced.jaxpr)  # or its constants would outlive the program
        # A copy, as the module belongs to JAX's cache.
        module = modules.parse(modules.to_bytecode(lowered.compiler_ir("stablehlo")))
        if self.compiler_options:  # for XLA's backend; in the module, they are hashed and saved
            text = json.dumps(self.compiler_options, sort_keys=True, default=lambda v: v.name)
            marks = module.operation.attributes
            marks[own_options.NAME] = ir.StringAttr.get(text, module.context)
        return lowered, signature.describe(module)


def build(trace: Trace, name: str, parameters: Mapping[str, Any]) -> Program:
    """Lowers `trace` for the first platform that can take it.

    `parameters` holds the traced inputs as the caller will pass them, by name.
    """
    with as_compile_error(name):
        # The CPU lowering is the one that other backends are most likely to understand.
        platforms = trace.only or ("cpu", str(jax.export.default_export_platform()))
        *preferred, last = sorted(platforms, key=lambda platform: platform != "cpu")
        for platform in (*preferred, last):
            trace = attrs.evolve(trace, platform=platform)
            try:
                lowered, found = trace.lower()
                break
            except (NotImplementedError, ValueError):
                if platform == last:
                    raise

    plain = found.signature
    structures = {label: JaxStructure.of(tree) for label, tree in parameters.items()}
    result = JaxStructure.of(trace.traced.out_info)
    paths = [label + path for label, tree in structures.items() for path in tree.paths()]
    leaves = jax.tree.leaves(tuple(parameters.values()))
    out_leaves = jax.tree.leaves(trace.traced.out_info)
    if (len(leaves), len(out_leaves)) != (len(plain.inputs), len(plain.outputs)):
        raise CompileError(
            f"{name} closes over mutable state, such as a jax.Ref; "
            "take the state as an argument and return its new value"
        )
    annotated = attrs.evolve(
        plain,
        inputs=_annotated(plain.inputs, leaves, paths),
        outputs=_annotated(plain.outputs, out_leaves, [f"result{p}" for p in result.paths()]),
        donated_inputs=donated_leaves(lowered),
        parameters=tuple(structures.values()),
        result=result,
    )
    payload = attrs.evolve(StableHloPayload.of(found), lowerings=trace, lowered=lowered)
    return Program(name, annotated, payload)


def donated_leaves(stage: Any) -> tuple[int, ...]:
    """The flat positions of the inputs that a traced or lowered function donates."""
    return tuple(i for i, info in enumerate(jax.tree.leaves(stage.args_info)) if info.donated)


def needs_x64(examples: Any) -> bool:
    """Whether a function of `examples` is traced with 64-bit types."""
    return bool(jax.config.read("jax_enable_x64")) or any(map(is_wide, jax.tree.leaves(examples)))


def abstract(name: str, examples: Sequence[Any]) -> tuple[Any, ...]:
    """The examples with a `jax.ShapeDtypeStruct` for each leaf, so that no data is kept."""

    def spec(path: Any, leaf: Any) -> Any:
        if type(leaf) in (bool, int, float, complex):
            weak = type(leaf) is not bool
            return jax.ShapeDtypeStruct((), jax.numpy.result_type(leaf), weak_type=weak)
        if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
            raise InvalidArgumentError(
                f"{name}: example{jax.tree_util.keystr(path)} should be an array or have a shape "
                f"and a dtype, got {type(leaf).__name__}; fix other values with functools.partial"
            )
        # One device is no part of a portable program; a way of partitioning or a memory is.
        sharding = getattr(leaf, "sharding", None)
        named = isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.size > 1
        return jax.ShapeDtypeStruct(
            tuple(leaf.shape),
            leaf.dtype,
            sharding=sharding if named or nested_jit.has_memory_kind(sharding) else None,
            weak_type=getattr(leaf, "weak_type", False),
        )

    with as_compile_error(name), jax.enable_x64(needs_x64(examples)):
        return tuple(jax.tree.map_with_path(spec, tuple(examples)))


def _annotated(
    specs: Sequence[ArraySpec], leaves: Sequence[Any], paths: Sequence[str]
) -> tuple[ArraySpec, ...]:
    return tuple(
        attrs.evolve(spec, path=path, key_impl=_key_impl(leaf))
        for spec, leaf, path in zip(specs, leaves, paths, strict=True)
    )


def _key_impl(leaf: Any) -> str | None:
    if isinstance(leaf.dtype, np.dtype) or not str(leaf.dtype).startswith("key<"):
        return None
    found: list[str] = []
    key = jax.ShapeDtypeStruct((), leaf.dtype)
    jax.eval_shape(lambda traced: found.append(str(jax.random.key_impl(traced))), key)
    return found[0]


def _asks_for_platform(jaxpr: Any) -> bool:
    """Whether it has a `lax.platform_dependent` that tells devices apart."""
    for equation in jaxpr.eqns:
        named = equation.params["platforms"] if equation.primitive.name == "platform_index" else ()
        if any(name in _PLATFORMS for branch in named for name in branch or ()):
            return True
    return any(map(_asks_for_platform, core.subjaxprs(jaxpr)))


@contextlib.contextmanager
def as_compile_error(name: str) -> Iterator[None]:
    """Reports what tracing or lowering raises, with the user's line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise CompileError(
            f"{name}: {_users_line(error)}{type(error).__name__}: {error}"
        ) from error


def _users_line(error: Exception) -> str:
    libraries = (
        str(Path(jax.__file__).parent),
        str(Path(__file__).parents[1]),
        contextlib.__file__,
    )
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
