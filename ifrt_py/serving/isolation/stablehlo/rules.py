"""StableHLO's ops in the operations of `algebra`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax.extend.mlir.dialects import stablehlo

from ifrt_py.serving.isolation import values
from ifrt_py.serving.isolation.algebra import indexing, movement, reductions
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.algebra.products import contract
from ifrt_py.serving.isolation.algebra.windows import Window, convolve, slide
from ifrt_py.serving.isolation.stablehlo.reader import Block, Op
from ifrt_py.serving.isolation.values import Value

_NAMED_ALIKE = """
    abs acos acosh add and asin asinh atan atan2 atanh bessel_i1e cbrt ceil complex conj convert
    cosh count_leading_zeros digamma divide erf erf_inv erfc exp2 floor imag is_inf lgamma log log2
    logistic maximum minimum multiply next_after not or polygamma popcnt power real
    round_nearest_afz rsqrt select shift_left shift_right_arithmetic shift_right_logical sign
    sinh sqrt square subtract tan tanh xor zeta
"""
_ELEMENTWISE = {
    **{name: name for name in _NAMED_ALIKE.split()},
    "cosine": "cos",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "is_finite": "isfinite",
    "log_plus_one": "log1p",
    "negate": "negative",
    "remainder": "fmod",
    "round_nearest_even": "rint",
    "sine": "sin",
}
_COMPARISONS = {
    "EQ": "equal",
    "GE": "greater_equal",
    "GT": "greater",
    "LE": "less_equal",
    "LT": "less",
    "NE": "not_equal",
}


def mixing(label: str, op: Op, operands: Sequence[Value], apart: Collection[int]) -> list[Value]:
    """For an op that may mix all elements, except along the axes `apart`."""
    return [
        reductions.keeping(
            (label, index), operands, [a for a in apart if a < len(shape)], shape, dtype
        )
        for index, (shape, dtype) in enumerate(op.types)
    ]


def top_k(op: Op, value: Value) -> list[Value]:
    axis = len(value.shape) - 1
    best = reductions.reduce("maximum", value, [axis], values.iota(value.shape, axis))
    return [
        reductions.spread(apply(f"top {index}", best), shape, dtype)
        for index, (shape, dtype) in enumerate(op.types)
    ]


def _elementwise(op: Op, *operands: Value) -> Value:
    return apply(_ELEMENTWISE[op.name], *operands, dtype=op.types[0].dtype)


def _labelled(op: Op, *operands: Value) -> Value:
    """For an elementwise op whose attributes say what it does."""
    return apply(op.label, *operands, dtype=op.types[0].dtype)


def _compare(op: Op, left: Value, right: Value) -> Value:
    direction = stablehlo.ComparisonDirectionAttr(op["comparison_direction"]).value
    return apply(_COMPARISONS[direction], left, right, dtype=op.types[0].dtype)


def _bitcast(op: Op, value: Value) -> Any:
    shape = op.types[0].shape
    if shape == value.shape:
        return _labelled(op, value)
    return mixing(op.name, op, [value], range(min(len(shape), len(value.shape))))


def _slice(op: Op, value: Value) -> Value:
    parts = zip(*map(op.integers, ("start_indices", "limit_indices", "strides")), strict=True)
    for axis, part in enumerate(parts):
        value = movement.sliced(value, axis, slice(*part))
    return value


def _reverse(op: Op, value: Value) -> Value:
    for axis in op.integers("dimensions"):
        value = movement.sliced(value, axis, slice(None, None, -1))
    return value


def _pad(op: Op, value: Value, fill: Value) -> Value:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    for axis, margins in enumerate(zip(*map(op.integers, names), strict=True)):
        value = movement.pad(value, fill, axis, *margins)
    return value


def _dot(op: Op, left: Value, right: Value) -> Value:
    batch: Any = [], []
    summed: Any = [len(left.shape) - 1], [0]
    if op.name == "dot_general":
        numbers = stablehlo.DotDimensionNumbers(op["dot_dimension_numbers"])
        batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    return contract(left, right, batch, summed, op.types[0].dtype)


def _kind(op: Op) -> str:
    """What its region does with two elements: as `algebra` names it, if it has a name for that."""
    region: Block = op.regions[0]
    if not region.ops:
        return "set" if region.results == region.arguments[1:] else "keep"
    first = region.ops[0]
    if len(region.ops) == 1 and sorted(first.operands) == region.arguments:
        return first.name
    return " ".join(inner.label for inner in region.ops)


def _started(kind: str, result: Value, start: Value) -> Value:
    """A reduction's result with the value that it starts from, if that counts."""
    if values.known(start) == reductions.neutral_of(kind, start.dtype):
        return result
    return apply(kind, start, result)


def _reduce(op: Op, *operands: Value) -> list[Value]:
    given, starts = operands[: len(op.types)], operands[len(op.types) :]
    kind = _kind(op)
    if _picks_an_index(op):
        kind = "maximum" if "GT" in op.regions[0].ops[0].label else "minimum"
    total = reductions.reduce(kind, given[0], op.integers("dimensions"), *given[1:])
    total = movement.reshape(total, op.types[0].shape)
    if len(given) == 1:
        return [_started(kind, total, starts[0])]
    return [apply(f"{op.label} {i}", *starts, total, dtype=t.dtype) for i, t in enumerate(op.types)]


def _picks_an_index(op: Op) -> bool:
    """Whether it is JAX's argmax or argmin, in which a later element wins only if it is better."""
    names = [inner.name for inner in op.regions[0].ops]
    return " ".join(names) == "compare compare or compare compare and or select select"


def _windows(op: Op, sizes: Sequence[int], dilation: str, spread: str) -> list[Window]:
    ones, margins = [1] * len(sizes), op.integers("padding") or [0, 0] * len(sizes)
    strides, dilations, spreads = (
        op.integers(n) or ones for n in ("window_strides", dilation, spread)
    )
    each = zip(sizes, strides, margins[::2], margins[1::2], dilations, spreads, strict=True)
    return [Window(*own) for own in each]


def _reduce_window(op: Op, *operands: Value) -> list[Value]:
    given, starts, kind = operands[: len(op.types)], operands[len(op.types) :], _kind(op)
    each = _windows(op, op.integers("window_dimensions"), "window_dilations", "base_dilations")
    windows = {axis: window for axis, window in enumerate(each) if window != Window(1)}
    if len(given) == 1:
        return [_started(kind, slide(kind, given[0], windows), starts[0])]
    total = slide(kind, apply("together", *given), windows)
    return [apply(f"{kind} {i}", *starts, total, dtype=t.dtype) for i, t in enumerate(op.types)]


def _convolution(op: Op, value: Value, kernel: Value) -> Any:
    if op["batch_group_count"].value != 1:
        return mixing(op.label, op, [value, kernel], ())
    n = stablehlo.ConvDimensionNumbers(op["dimension_numbers"])
    value = movement.transpose(
        value, [n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions]
    )
    features = [n.kernel_output_feature_dimension, n.kernel_input_feature_dimension]
    kernel = movement.transpose(kernel, [*features, *n.kernel_spatial_dimensions])
    windows = _windows(op, kernel.shape[2:], "rhs_dilation", "lhs_dilation")
    result = convolve(value, kernel, windows, op.types[0].dtype)
    axes = [n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions]
    return movement.placed(result, op.types[0].shape, axes)


def _along(axes: Callable[[Op, int], Collection[int]]) -> Callable[..., list[Value]]:
    """The rule of an op that mixes the elements along some axes, given its first operand's rank."""

    def rule(op: Op, *operands: Value) -> list[Value]:
        rank = len(operands[0].shape)
        mixed = {axis % rank for axis in axes(op, rank)}
        return mixing(op.label, op, operands, [a for a in range(rank) if a not in mixed])

    return rule


def triangular_solve(op: Op, matrix: Value, given: Value, *, is_left: bool) -> list[Value]:
    """Each column of `given` is solved by itself, or on the right each row."""
    rank = len(given.shape)
    whole = reductions.mingle(op.name, matrix, [rank - 2, rank - 1])
    return mixing(op.label, op, [whole, given], [*range(rank - 2), rank - (1 if is_left else 2)])


def _select_and_scatter(op: Op, *operands: Value) -> list[Value]:
    """The gradient of a pooling."""
    windows = _windows(op, op.integers("window_dimensions"), "", "")
    return mixing(op.label, op, operands, [a for a, own in enumerate(windows) if own == Window(1)])


def _dynamic_slice(op: Op, value: Value, *starts: Value) -> Value:
    sizes = op.types[0].shape
    return indexing.gather(value, dict(enumerate(starts)), (), sizes)


def _dynamic_update_slice(op: Op, value: Value, update: Value, *starts: Value) -> Value:
    room = [size - own for size, own in zip(value.shape, update.shape, strict=True)]
    inside = {axis: indexing.clamped(start, room[axis]) for axis, start in enumerate(starts)}
    return indexing.scatter(value, inside, update, "set")


def _starts(
    indices: Value, vector: int, axes: Sequence[int], batching: Sequence[tuple[int, int]]
) -> tuple[dict[int, Value], values.Shape]:
    """Where each slice begins on each axis of the operand, and the shape of the slices' grid."""
    if vector == len(indices.shape):
        indices = movement.reshape(indices, (*indices.shape, 1))
    shape = (*indices.shape[:vector], *indices.shape[vector + 1 :])
    starts = {
        axis: movement.reshape(movement.sliced(indices, vector, slice(n, n + 1)), shape)
        for n, axis in enumerate(axes)
    }
    starts |= {axis: values.iota(shape, own - (own > vector)) for axis, own in batching}
    return starts, shape


def _gather(op: Op, value: Value, indices: Value) -> Value:
    n = stablehlo.GatherDimensionNumbers(op["dimension_numbers"])
    batching = list(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    starts, grid = _starts(indices, n.index_vector_dim, n.start_index_map, batching)
    slices = indexing.gather(value, starts, grid, op.integers("slice_sizes"))
    shape = op.types[0].shape
    order = [*(axis for axis in range(len(shape)) if axis not in n.offset_dims), *n.offset_dims]
    return movement.placed(movement.reshape(slices, [shape[a] for a in order]), shape, order)


def _scatter(op: Op, *operands: Value) -> Any:
    if len(op.types) > 1:
        return mixing(op.label, op, operands, ())
    value, indices, updates = operands
    n = stablehlo.ScatterDimensionNumbers(op["scatter_dimension_numbers"])
    batching = list(zip(n.input_batching_dims, n.scatter_indices_batching_dims, strict=True))
    starts, grid = _starts(indices, n.index_vector_dim, n.scattered_dims_to_operand_dims, batching)
    windows, single = n.update_window_dims, (*n.inserted_window_dims, *n.input_batching_dims)
    places = iter(len(grid) + a for a in range(len(value.shape)) if a not in single)
    rest = iter(range(len(grid)))
    axes = [next(places if axis in windows else rest) for axis in range(len(updates.shape))]
    shape = [1] * (len(grid) + len(value.shape))
    for axis, size in zip(axes, updates.shape, strict=True):
        shape[axis] = size
    return indexing.scatter(value, starts, movement.placed(updates, shape, axes), _kind(op))


def _same(op: Op, *operands: Value) -> list[Value]:
    return list(operands)


RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("reduce_precision", "uniform_dequantize", "uniform_quantize"), _labelled),
    **dict.fromkeys(("optimization_barrier", "reshard", "sharding_constraint"), _same),
    **dict.fromkeys(("dot", "dot_general"), _dot),
    "bitcast_convert": _bitcast,
    "broadcast": lambda op, value: movement.broadcast(value, op.types[0].shape),
    "broadcast_in_dim": lambda op, value: movement.placed(
        value, op.types[0].shape, op.integers("broadcast_dimensions")
    ),
    "cholesky": _along(lambda op, rank: (-1, -2)),
    "clamp": lambda op, low, value, high: apply("minimum", apply("maximum", low, value), high),
    "compare": _compare,
    "concatenate": lambda op, *parts: movement.concatenate(parts, op["dimension"].value),
    "constant": lambda op: op.value,
    "convolution": _convolution,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "fft": _along(lambda op, rank: range(-len(op.integers("fft_length")), 0)),
    "fma": lambda op, x, y, z: apply("add", apply("multiply", x, y), z),
    "gather": _gather,
    "iota": lambda op: values.iota(
        op.types[0].shape, op["iota_dimension"].value, op.types[0].dtype
    ),
    "pad": _pad,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reshape": lambda op, value: movement.reshape(value, op.types[0].shape),
    "reverse": _reverse,
    "scatter": _scatter,
    "select_and_scatter": _select_and_scatter,
    "slice": _slice,
    "sort": _along(lambda op, rank: [op["dimension"].value if "dimension" in op else -1]),
    "top_k": top_k,
    "transpose": lambda op, value: movement.transpose(value, op.integers("permutation")),
    "triangular_solve": lambda op, *two: triangular_solve(op, *two, is_left=op["left_side"].value),
}
