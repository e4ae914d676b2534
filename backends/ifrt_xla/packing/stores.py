"""Writes into an array of bfloat16 where it lies, as a step does to a cache of that type.

XLA would widen the whole array to float32 and narrow it again, for each update.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_py.extend.jax import inlining
from ifrt_xla import mlir, native
from ifrt_xla.packing.flatten import flatten
from ifrt_xla.packing.values import has_type, opcode, shape

OPCODES, LEAST_ELEMENTS = ("scatter", "dynamic_update_slice"), 2**16
_DTYPES = {"bf16": jnp.bfloat16, "i32": jnp.int32, "i64": jnp.int64}


def hand_to_kernel(operation: Any) -> None:
    """Replaces one of `OPCODES`, if it only overwrites a part of such an array."""
    array, *others = operation.operands
    if not has_type(array, "bf16") or math.prod(shape(array)) < LEAST_ELEMENTS:
        return
    if not all(has_type(value, *_DTYPES) for value in (*others, *operation.results)):
        return
    if opcode(operation) == "dynamic_update_slice":
        _replace(operation, _update_slice)
        return
    numbers = stablehlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
    body = operation.regions[0].blocks[0]
    is_overwrite = (
        list(body.operations[0].operands) == [body.arguments[1]] and len(body.operations) == 1
    )
    if is_overwrite and len(others) == 2 and numbers.index_vector_dim == others[0].type.rank - 1:
        _replace(operation, functools.partial(_scatter, numbers))


def _replace(operation: Any, function: Any) -> None:
    """With what JAX makes of a function of the same operands."""
    specs = [
        jax.ShapeDtypeStruct(shape(v), _DTYPES[str(v.type.element_type)])
        for v in operation.operands
    ]
    with jax.enable_x64(True):
        traced = jax.jit(function, keep_unused=True).trace(*specs)
        module = ir.Module.parse(traced.lower(lowering_platforms=("cpu",)).as_text())
    copy = flatten(module).operation.clone(ip=False)
    for each in mlir.operations(copy):
        each.location = operation.location
    inlining.replace_call(operation, copy)


def _update_slice(array: Any, update: Any, *starts: Any) -> Any:
    sizes = zip(starts, array.shape, update.shape, strict=True)
    inside = [jnp.clip(start, 0, size - own)[None] for start, size, own in sizes]
    return _stored(array, update[None], inside)


def _scatter(numbers: Any, array: Any, indices: Any, updates: Any) -> Any:
    flat = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    sizes = iter(updates.shape[d] for d in numbers.update_window_dims)
    window = [1 if d in flat else next(sizes) for d in range(array.ndim)]
    outer = [d for d in range(updates.ndim) if d not in numbers.update_window_dims]
    windows = updates.transpose(*outer, *numbers.update_window_dims).reshape(-1, *window)

    starts = [jnp.zeros(indices.shape[:-1], indices.dtype)] * array.ndim
    for place, d in enumerate(numbers.scattered_dims_to_operand_dims):
        starts[d] = indices[..., place]
    for d, own in zip(
        numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        starts[d] = jax.lax.broadcasted_iota(indices.dtype, indices.shape[:-1], own)
    return _stored(array, windows, [start.reshape(-1) for start in starts])


def _stored(array: Any, windows: Any, starts: Sequence[Any]) -> Any:
    """As XLA does, it leaves out a window that would reach outside the array.

    The kernel takes the element at which each row of each window begins, or else -1.
    """
    rows = (*windows.shape[:-1], 1)
    first, is_inside = jnp.zeros(rows, jnp.int64), jnp.ones(rows, bool)
    for d, (size, own) in enumerate(zip(array.shape, windows.shape[1:], strict=True)):
        start = jax.lax.broadcast_in_dim(starts[d].astype(jnp.int64), rows, [0])
        is_inside &= (start >= 0) & (start <= size - own)
        first = first * size + start + jax.lax.broadcasted_iota(jnp.int64, rows, d + 1)
    result = jax.ShapeDtypeStruct(array.shape, array.dtype)
    store = jax.ffi.ffi_call(native.STORE, result, input_output_aliases={0: 0})
    return store(array, windows, jnp.where(is_inside, first, -1))
