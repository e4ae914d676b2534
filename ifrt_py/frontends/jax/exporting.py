"""Programs from `jax.export` artifacts."""

import re
from collections.abc import Sequence
from typing import Any

import jax

from ifrt_py.core.arguments import is_wide
from ifrt_py.core.errors import CompileError, InvalidArgumentError, UnavailableError
from ifrt_py.core.program import Program
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.jax import nested_jit, tracing
from ifrt_py.frontends.stablehlo import entry, modules
from ifrt_py.frontends.stablehlo.errors import IncompleteError


def from_exported(artifact: Any, examples: Sequence[Any]) -> Program:
    """See `Program.from_exported`."""
    exported = _deserialized(artifact)
    if examples:
        return _program(exported, tracing.abstract(exported.fun_name, examples))
    return _program(exported, _arguments(exported, [aval.shape for aval in exported.in_avals]))


def from_file(data: bytes, shapes: Sequence[tuple[int, ...]]) -> Program:
    """A serialized artifact. `shapes`, if there are any, are those of its flat inputs."""
    exported = _deserialized(data)
    own = [aval.shape for aval in exported.in_avals]
    if shapes and any(map(_is_symbolic, own)):
        if len(shapes) != len(own):
            raise CompileError(f"{exported.fun_name} has {len(own)} inputs, got {len(shapes)}")
        own = [new if _is_symbolic(old) else old for old, new in zip(own, shapes, strict=True)]
    return _program(exported, _arguments(exported, own))


def _program(exported: Any, specs: Sequence[Any]) -> Program:
    """Calls the artifact from a new function, so that JAX itself undoes its calling convention:
    dropped arguments, the platform index, tokens and symbolic dimensions.
    """
    name, module = exported.fun_name.strip("<>"), modules.parse(exported.mlir_module_serialized)
    leaves, treedef = jax.tree.flatten(specs)
    if symbolic := [spec.shape for spec in leaves if _is_symbolic(spec.shape)]:
        raise IncompleteError(
            f"{name} was exported with the symbolic shape {symbolic[0]}; fix it with examples: "
            "Program.from_exported(exported, *examples), Program.load(path, *examples) or --input",
            module,
        )
    args, kwargs = exported.in_tree.unflatten(exported.in_avals)

    def call(*flat: Any) -> Any:
        values = treedef.unflatten(flat)
        return exported.call(*values[:-1], **values[-1]) if kwargs else exported.call(*values)

    call.__name__ = exported.fun_name
    placed = list(map(_if_in_other_memory, jax_internals.named_shardings(exported)[1]))
    jitted = jax.jit(
        call,
        keep_unused=True,
        donate_argnums=_donated_inputs(exported, module),
        out_shardings=exported.out_tree.unflatten(placed) if any(placed) else None,
    )
    x64 = tracing.needs_x64(specs) or any(map(is_wide, exported.out_avals))
    with tracing.as_compile_error(name), jax.enable_x64(x64):
        trace = tracing.Trace(jitted.trace(*leaves), only=tuple(exported.platforms))
    names = [*(f"args[{index}]" for index in range(len(args))), "kwargs"]
    return tracing.build(trace, name, dict(zip(names, specs, strict=False)))


def _is_symbolic(shape: Sequence[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def _deserialized(artifact: Any) -> Any:
    if isinstance(artifact, jax.export.Exported):
        return artifact
    if not isinstance(artifact, bytes | bytearray):
        raise InvalidArgumentError(
            f"expected a jax.export.Exported or its bytes, got {type(artifact).__name__}"
        )
    try:
        return jax.export.deserialize(bytearray(artifact))
    except ImportError as error:
        raise UnavailableError(f"{error}; install it with: pip install flatbuffers") from error
    except Exception as error:
        if found := re.search(r"unregistered type `(.*?)`", str(error)):
            raise InvalidArgumentError(
                f"the jax.export artifact has the pytree class {found[1]!r}, which this process "
                "has not registered; first import the module that passes it to jax.export's "
                "register_namedtuple_serialization or register_pytree_node_serialization. "
                "What program.save() then writes needs no class"
            ) from error
        raise InvalidArgumentError(
            f"not a serialized jax.export artifact that jax {jax.__version__} can read "
            f"({error!r}); export it again"
        ) from error


def _arguments(exported: Any, shapes: Sequence[Any]) -> tuple[Any, ...]:
    """The artifact's arguments, with those for keywords as one last dict."""
    shardings = _input_shardings(exported)
    args, kwargs = exported.in_tree.unflatten(
        jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding)
        for aval, shape, sharding in zip(exported.in_avals, shapes, shardings, strict=True)
    )
    return (*args, kwargs) if kwargs else tuple(args)


def _input_shardings(exported: Any) -> list[Any]:
    """A sharding for each input on one of the artifact's own meshes, which name no devices."""
    count = exported.nr_devices
    known = [aval.sharding.mesh for aval in (*exported.in_avals, *exported.out_avals)]
    meshes = [mesh for mesh in known if mesh.size == count]
    first = meshes[0] if meshes else jax.sharding.AbstractMesh((count,), ("devices",))
    named, _ = jax_internals.named_shardings(exported)
    if count == 1:
        return list(map(_if_in_other_memory, named))
    replicated = jax.sharding.NamedSharding(first, jax.sharding.PartitionSpec())
    given = named if any(named) else exported.in_shardings_jax(first)
    return [sharding or replicated for sharding in given]


def _if_in_other_memory(sharding: Any) -> Any:
    if not nested_jit.has_memory_kind(sharding):
        return None
    # One device is exported as a mesh with no axes, whose memory kind `jax.jit` ignores.
    one_device = jax.sharding.AbstractMesh((1,), ("devices",))
    return sharding.update(mesh=one_device) if sharding.mesh.empty else sharding


def _donated_inputs(exported: Any, module: Any) -> list[int]:
    main = entry.find_entry(module)
    kept = exported.module_kept_var_idx
    hidden = len(main.type.inputs) - len(kept)
    return [kept[index - hidden] for index in entry.donated_arguments(main)]
