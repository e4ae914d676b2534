"""ONNX's ops that make shapes and move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py.frontends.onnx.schema import dtype_of
from ifrt_py.serving.isolation import run, values
from ifrt_py.serving.isolation.algebra import indexing, movement, reductions
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.onnx.call import Call, Rule, integers, numbers, present, weight
from ifrt_py.serving.isolation.values import Constant, Value

_RANDOM = """
    Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike
"""
_TO_THE_END = 2**30
_BOOL = np.dtype(bool)
_KINDS = {"add": "add", "max": "maximum", "min": "minimum", "mul": "multiply", "none": "set"}


def stack(parts: Sequence[Value], axis: int) -> Value:
    axis = range(len(parts[0].shape) + 1)[axis]
    return movement.concatenate([_with_axes(part, [axis]) for part in parts], axis)


def unstack(value: Value, axis: int) -> list[Value]:
    axis = range(len(value.shape))[axis]
    shape = (*value.shape[:axis], *value.shape[axis + 1 :])
    parts = (movement.sliced(value, axis, slice(n, n + 1)) for n in range(value.shape[axis]))
    return [movement.reshape(part, shape) for part in parts]


def _with_axes(value: Value, axes: Sequence[int]) -> Value:
    rank = len(value.shape) + len(axes)
    new, sizes = {range(rank)[axis] for axis in axes}, iter(value.shape)
    shape = [1 if axis in new else next(sizes) for axis in range(rank)]
    return movement.placed(value, shape, [axis for axis in range(rank) if axis not in new])


def _constant(call: Call) -> Value:
    ((name, value),) = call.attributes.items()
    if name == "value":
        return weight(value)
    return values.constant(np.array(value, np.float32 if "float" in name else None))


def _constant_of_shape(call: Call, shape: Value) -> Value:
    fill = weight(call.get("value")) if call.attributes else values.constant(np.float32(0))
    return movement.broadcast(movement.reshape(fill, ()), integers(shape))


def _range(call: Call, *ends: Value) -> Value:
    start, stop, step = (numbers(each)[0] for each in ends)
    return values.constant(np.arange(start, stop, step).astype(ends[0].dtype))


def _reshape(call: Call, value: Value, given: Value | None = None) -> Value:
    shape = call.listed("shape", given) or []
    if not call.get("allowzero"):
        shape = [size or value.shape[axis] for axis, size in enumerate(shape)]
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(value.shape) // -math.prod(shape)
    return movement.reshape(value, shape)


def is_regrouped(before: Value, after: Value) -> bool:
    """Whether a reshape did more to a spelled axis than to split it or to join it with others."""
    groups = movement.regrouped(before.shape, after.shape) if 0 not in before.shape else ()
    return any(len(old) > 1 < len(new) and set(old) & {*before.spelled} for old, new in groups)


def _split_to_sequence(call: Call, value: Value, given: Value | None = None) -> Value:
    """A sequence of equal shapes is held as their stack."""
    axis, size = call.axis(value, 0), 1 if given is None else integers(given)[0]
    if value.shape[axis] % size or (given is not None and set(integers(given)) != {size}):
        raise run.UndecidedError("gives parts of different sizes")
    if given is None and not call.get("keepdims", 1):
        return stack(unstack(value, axis), 0)
    starts = range(0, value.shape[axis], size)
    return stack([movement.sliced(value, axis, slice(n, n + size)) for n in starts], 0)


def _flatten(call: Call, value: Value) -> Value:
    axis = call.get("axis", 1)
    return movement.reshape(value, (math.prod(value.shape[:axis]), math.prod(value.shape[axis:])))


def _squeeze(call: Call, value: Value, given: Value | None = None) -> Value:
    listed, every = call.listed("axes", given), range(len(value.shape))
    run.current().has_threshold |= not listed
    axes = [every[a] for a in listed] if listed else [a for a in every if value.shape[a] == 1]
    return movement.reshape(value, [n for axis, n in enumerate(value.shape) if axis not in axes])


def _slice(call: Call, value: Value, *given: Value | None) -> Value:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = itertools.starmap(call.listed, itertools.zip_longest(names, given))
    for index, (start, end) in enumerate(zip(starts or (), ends or (), strict=True)):
        axis = range(len(value.shape))[axes[index] if axes else index]
        beyond = [abs(n) for n in (start, end) if value.shape[axis] < abs(n) < _TO_THE_END]
        if beyond and not isinstance(value, Constant):
            run.current().has_threshold = True
            run.current().steps.add(run.Step(tuple(beyond), is_monotone=True))
        value = movement.sliced(value, axis, slice(start, end, steps[index] if steps else 1))
    return value


def _split(call: Call, value: Value, given: Value | None = None) -> list[Value]:
    axis = call.axis(value, 0)
    sizes = call.listed("split", given) or [-(-value.shape[axis] // call.outputs)] * call.outputs
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [movement.sliced(value, axis, slice(*part)) for part in ends]


def _tile(call: Call, value: Value, repeats: Value) -> Value:
    pairs = list(zip(integers(repeats), value.shape, strict=True))
    grid = movement.placed(value, [n for pair in pairs for n in pair], range(1, 2 * len(pairs), 2))
    return movement.reshape(grid, list(map(math.prod, pairs)))


def _pad(call: Call, value: Value, given: Any = None, fill: Any = None, axes: Any = None) -> Value:
    margins, mode = call.listed("pads", given) or [], call.get("mode", "constant")
    every = range(len(value.shape))
    axes = every if axes is None else [every[axis] for axis in integers(axes)]
    fill = values.filled((), call.get("value", 0), value.dtype) if fill is None else fill
    for axis, low, high in zip(axes, margins, margins[len(axes) :], strict=False):
        if mode == "constant" or not (low or high):
            value = movement.pad(value, movement.reshape(fill, ()), axis, low, high)
        else:
            kept = np.arange(max(-low, 0), value.shape[axis] - max(-high, 0))
            places = np.pad(kept, (max(low, 0), max(high, 0)), mode)
            value = take_along(value, values.constant(places), axis)
    return value


def take_along(value: Value, index: Value, axis: int) -> Value:
    """ONNX's `Gather`."""
    if isinstance(value, Constant) and isinstance(index, Constant) and len(value.shape) == 1:
        return values.constant(value.whole[index.whole])  # which is most often of a shape
    index, rank = indexing.from_end(index, value.shape[axis]), len(index.shape)
    taken = indexing.take(value, {axis: index}, index.shape)
    order = [*range(rank, rank + axis), *range(rank), *range(rank + axis, len(taken.shape))]
    return movement.transpose(taken, order)


def _elements(call: Call, value: Value, index: Value) -> dict[int, Value]:
    own = call.axis(value, 0)
    return {
        axis: indexing.from_end(index, size) if axis == own else values.iota(index.shape, axis)
        for axis, size in enumerate(value.shape)
    }


def _gather_elements(call: Call, value: Value, index: Value) -> Value:
    return indexing.take(value, _elements(call, value, index), index.shape)


def _scatter_elements(call: Call, value: Value, index: Value, updates: Value) -> Value:
    kind = _KINDS[call.get("reduction", "none")]
    return indexing.put(value, _elements(call, value, index), updates, kind)


def _points(call: Call, value: Value, points: Value) -> dict[int, Value]:
    shared = call.get("batch_dims", 0)
    indices: dict[int, Value] = {a: values.iota(points.shape[:-1], a) for a in range(shared)}
    for axis, index in enumerate(unstack(points, -1), shared):
        indices[axis] = indexing.from_end(index, value.shape[axis])
    return indices


def _gather_points(call: Call, value: Value, points: Value) -> Value:
    return indexing.take(value, _points(call, value, points), points.shape[:-1])


def _scatter_points(call: Call, value: Value, points: Value, updates: Value) -> Value:
    kind = _KINDS[call.get("reduction", "none")]
    return indexing.put(value, _points(call, value, points), updates, kind)


def _triangle(call: Call, value: Value, offset: Value | None = None) -> Value:
    rows, columns = (values.iota(value.shape[-2:], axis) for axis in (0, 1))
    diagonal = rows if offset is None else apply("add", rows, movement.reshape(offset, ()))
    test = "greater_equal" if call.get("upper", 1) else "less_equal"
    kept = apply(test, columns, diagonal, dtype=_BOOL)
    return apply("select", kept, value, values.filled((), 0, value.dtype))


def _one_hot(call: Call, index: Value, depth: Value, pair: Value) -> Value:
    axis, size = range(len(index.shape) + 1)[call.get("axis", -1)], integers(depth)[0]
    index = _with_axes(indexing.from_end(index, size), [axis])
    places = values.iota([size if a == axis else 1 for a in range(len(index.shape))], axis)
    off, on = unstack(pair, 0)
    return apply("select", apply("equal", index, places, dtype=_BOOL), on, off)


def _blocks(call: Call, value: Value) -> Value:
    """`DepthToSpace` and its reverse. In the mode CRD, a block's channels lie together."""
    (rows, depth, height, width), n = value.shape, call.get("blocksize")
    order = [0, 1, 4, 2, 5, 3] if call.get("mode") == "CRD" else [0, 3, 4, 1, 5, 2]
    if call.kind == "DepthToSpace":
        channels = (depth // n**2, n, n) if call.get("mode") == "CRD" else (n, n, depth // n**2)
        grid, shape = (rows, *channels, height, width), (rows, depth // n**2, height * n, width * n)
    else:
        grid, order = (rows, depth, height // n, n, width // n, n), np.argsort(order).tolist()
        shape = rows, depth * n**2, height // n, width // n
    return movement.reshape(movement.transpose(movement.reshape(value, grid), order), shape)


def _resize(call: Call, value: Value, *given: Value | None) -> Value:
    *_, last = (each for each in present(*given) if math.prod(each.shape)) if given else [None]
    if call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise run.UndecidedError("chooses its own shape")
    wanted = call.get("scales") if last is None else numbers(last)
    axes, shape = call.get("axes", range(len(value.shape))), list(value.shape)
    for axis, size in zip(axes, wanted, strict=True):
        shape[axis] = size if isinstance(size, int) else math.floor(shape[axis] * size)
    kept = [axis for axis, size in enumerate(shape) if size == value.shape[axis]]
    return reductions.keeping(call.label, [value], kept, shape, value.dtype)


def _random(call: Call, like: Value | None = None, *rest: Any) -> Value:
    """Each place gets noise of its own, so a row's depends on where it is."""
    shape = call.get("shape") if like is None else like.shape
    noise = values.unknown(("noise", shape), shape, dtype_of(call.get("dtype", 1)))
    return noise if like is None else apply(call.kind, like, noise)


def _dropout(call: Call, value: Value, ratio: Any = None, trains: Any = None) -> list[Value]:
    if trains is not None and np.any(values.known(trains) != 0):
        return [_random(call, value), _random(call, value)]
    return [value, values.filled(value.shape, True, _BOOL)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    **dict.fromkeys(_RANDOM.split(), _random),
    "Concat": lambda call, *parts: movement.concatenate(parts, call.axis(parts[0], 0)),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": lambda call, value, shape: movement.broadcast(
        value, np.broadcast_shapes(value.shape, tuple(integers(shape)))
    ),
    "Flatten": _flatten,
    "Gather": lambda call, value, index: take_along(value, index, call.axis(value, 0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_points,
    "Identity": lambda call, value: value,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter_points,
    "SequenceAt": lambda call, parts, index: unstack(parts, 0)[integers(index)[0]],
    "Shape": lambda call, value: values.constant(
        np.array(value.shape[call.get("start", 0) : call.get("end")], np.int64)
    ),
    "Size": lambda call, value: values.constant(np.int64(math.prod(value.shape))),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda call, value: movement.transpose(
        value, call.get("perm", range(len(value.shape))[::-1])
    ),
    "Trilu": _triangle,
    "Unsqueeze": lambda call, value, axes=None: _with_axes(value, call.listed("axes", axes)),
}
