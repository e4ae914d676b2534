"""Gives a module the form that backends see, and reads its signature."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.mlir import ir

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import CompileError
from ifrt_py.core.signature import Signature
from ifrt_py.frontends.stablehlo import entry, foreign_ops, modules
from ifrt_py.frontends.stablehlo.errors import IncompleteError

Shapes: TypeAlias = Sequence[tuple[int, ...]]


class Description(NamedTuple):
    """A module in the common calling convention, and what it says of itself."""

    module: Any
    name: str
    signature: Signature
    custom_calls: frozenset[str]


def describe(module: Any, shapes: Shapes = ()) -> Description:
    """Rewrites `module` to the common calling convention, and says what it holds.

    `shapes`, if there are any, give the sizes that its inputs leave open.
    """
    try:
        return _describe(module, shapes)
    except (AttributeError, RuntimeError, TypeError, UnicodeError) as error:
        # MLIR's verifier leaves other dialects' attributes alone, and lets names be any bytes.
        raise CompileError(
            f"the module has an attribute of the wrong type, or a name that is not UTF-8: {error}"
        ) from error


def _describe(module: Any, shapes: Shapes) -> Description:
    name = name_of(module)
    main = entry.normalize_entry(module)
    if shapes:
        entry.fix_shapes(main, shapes)
    inputs = tuple(_spec(module, "argument", i, type_) for i, type_ in enumerate(main.type.inputs))
    text = modules.without_weights(module)
    if foreign_ops.are_in(text):
        module = foreign_ops.to_stablehlo(module)
    if re.search(rb"tensor<[\dx]*\?", text):
        module = modules.with_static_shapes(module)
    main = entry.find_entry(module)
    outputs = tuple(_spec(module, "result", i, type_) for i, type_ in enumerate(main.type.results))
    signature = Signature(
        inputs=inputs,
        outputs=outputs,
        donated_inputs=entry.donated_arguments(main),
        device_count=device_count(module),
    )
    calls = custom_calls(module) if b".custom_call" in text else frozenset()
    return Description(module, name, signature, calls)


def name_of(module: Any) -> str:
    """The module's name, or else that of its entry function."""
    marks, own = entry.attributes(module.operation), entry.find_entry(module).name.value
    return str(marks["sym_name"].value.removeprefix("jit_") if "sym_name" in marks else own)


def device_count(module: Any) -> int:
    """See `Program.device_count`."""
    marks = entry.attributes(module.operation)
    if "mhlo.num_replicas" in marks and marks["mhlo.num_replicas"].value != 1:
        raise CompileError(
            "the module is replicated (mhlo.num_replicas), which is not supported; "
            "partition it with shardings or jax.shard_map"
        )
    partitions = marks["mhlo.num_partitions"].value if "mhlo.num_partitions" in marks else 1
    if type(partitions) is not int or partitions < 1:
        raise CompileError(f"mhlo.num_partitions should be a positive integer, got {partitions!r}")
    return partitions


def custom_calls(module: Any) -> frozenset[str]:
    """See `Program.custom_calls`."""
    calls = (op for op in modules.walk(module.operation) if op.name.endswith(".custom_call"))
    return frozenset(op.attributes["call_target_name"].value for op in calls)


def _spec(module: Any, role: str, index: int, type_: Any) -> ArraySpec:
    is_array = isinstance(type_, ir.RankedTensorType)
    dtype = modules.dtype_of(type_.element_type) if is_array else None
    if dtype is not None and type_.has_static_shape:
        return ArraySpec(type_.shape, dtype)
    place = modules.place(entry.find_entry(module).location)
    subject = f"{place}{role} {index} of @main has the type {type_}"
    if is_array and dtype is None:
        raise CompileError(
            f"{subject}, whose elements have no NumPy dtype; convert them inside the program"
        )
    remedy = "give every dimension a size"
    if is_array and role == "argument":
        remedy = "fix it with examples, as in Program.load(path, *examples), or with --input"
    raise IncompleteError(f"{subject}, which is not an array of a fixed shape; {remedy}", module)
