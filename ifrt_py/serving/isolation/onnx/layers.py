"""ONNX's ops that are whole layers: convolutions, norms, recurrences, classic models."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifrt_py.serving.isolation import run, values
from ifrt_py.serving.isolation.algebra import movement, reductions
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.algebra.windows import Window, convolve, running_sum, slide
from ifrt_py.serving.isolation.onnx import shaping
from ifrt_py.serving.isolation.onnx.call import Call, Rule, integers, present
from ifrt_py.serving.isolation.values import Value

_BOOL, _FLOAT, _INT = map(np.dtype, (bool, np.float32, np.int64))


def _by_channel(label: str, value: Value, *weights: Value | None) -> Value:
    """With weights that have an element for each place on the second axis."""
    shape = [size if axis == 1 else 1 for axis, size in enumerate(value.shape)]
    whole = reductions.keeping(label, present(*weights), (), shape, value.dtype)
    return apply(label, value, whole) if any(weights) else value


def _windows(call: Call, space: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    rank, mode, windows = len(space), call.get("auto_pad", "NOTSET"), []
    strides, dilations = (call.get(name) or [1] * rank for name in ("strides", "dilations"))
    margins = call.get("pads") or [0] * 2 * rank
    for axis, (length, size) in enumerate(zip(space, kernel, strict=True)):
        stride, low, high = strides[axis], margins[axis], margins[axis + rank]
        reach = (size - 1) * dilations[axis] + 1
        if "Transpose" in call.kind:
            extra = (call.get("output_padding") or [0] * rank)[axis]
            if mode.startswith("SAME") or call.get("output_shape"):
                wanted = call.get("output_shape", [length * stride] * rank)[axis - rank]
                low, high = _shared(stride * (length - 1) + extra + reach - wanted, mode)
            high -= extra
            ends = reach - 1 - low, reach - 1 - high
            windows.append(Window(size, 1, *ends, dilations[axis], stride))
            continue
        if mode.startswith("SAME"):
            total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
            low, high = _shared(total, mode)
        elif call.get("ceil_mode"):
            more = -(length + low + high - reach) % stride
            high += more if high + more < reach else 0  # no window begins in the margin
        windows.append(Window(size, stride, low, high, dilations[axis]))
    if min(w.count(length) for w, length in zip(windows, space, strict=True)) < 1:
        raise ValueError(f"{tuple(space)} is smaller than its window")
    return windows


def _shared(margin: int, mode: str) -> tuple[int, ...]:
    """Between the two ends of an axis."""
    return (margin // 2, margin - margin // 2)[:: 1 if mode == "SAME_UPPER" else -1]


def _convolution(call: Call, value: Value, kernel: Value, bias: Any = None, *more: Any) -> Value:
    windows = _windows(call, value.shape[2:], kernel.shape[2:])
    if call.kind == "ConvTranspose":
        shape = (kernel.shape[1] * call.get("group", 1), *kernel.shape[1:])
        kernel = reductions.keeping(call.kind, [kernel], (), shape, kernel.dtype)
    result = _by_channel("bias", convolve(value, kernel, windows, value.dtype), bias)
    return apply(call.label, result, *present(*more)) if call.get("activation") else result


def _quantized_convolution(kernel: int) -> Rule:
    def rule(call: Call, *inputs: Any) -> Value:
        value = apply("shifted", inputs[0], dtype=_FLOAT)  # as 0 need not stand for 0
        scaling = inputs[1:kernel] + inputs[kernel + 1 :]
        return _by_channel("scaled", _convolution(call, value, inputs[kernel]), *scaling)

    return rule


def _pool(call: Call, value: Value) -> list[Value]:
    space = value.shape[2:]
    windows = dict(enumerate(_windows(call, space, call.get("kernel_shape", space)), 2))
    if "Max" in call.kind:
        best = slide("maximum", value, windows)
        if call.outputs == 1:
            return [best]
        # The indices count through all rows.
        return [best, apply("index", best, values.unknown(value.shape, best.shape, _INT))]
    total = slide("add", apply("abs", value) if "Lp" in call.kind else value, windows)
    if "Lp" in call.kind or (call.get("count_include_pad") and not call.get("ceil_mode")):
        return [apply(call.kind, total)]
    counts = slide("add", apply("one", value, dtype=_INT), windows)
    return [apply("divide", total, counts, dtype=value.dtype)]


def _normalized(axes: Callable[[Call, Value], Sequence[int]], *, by_channel: bool) -> Rule:
    """The rule of a norm over `axes`, whose other inputs are weights."""

    def rule(call: Call, value: Value, *weights: Value | None) -> list[Value]:
        moments = reductions.mingle(call.kind, value, axes(call, value))
        if by_channel:
            return [_by_channel(call.kind, apply(call.kind, value, moments), *weights)]
        result = apply(call.kind, value, moments, *present(*weights), dtype=value.dtype)
        return [result, moments, apply("inverse", moments)]

    return rule


def _from(first: int) -> Callable[[Call, Value], Sequence[int]]:
    return lambda call, value: range(call.axis(value, first), len(value.shape))


def _batch_norm(call: Call, value: Value, *weights: Value) -> list[Value]:
    if call.get("training_mode") or call.outputs > 1:
        moments = reductions.mingle(call.kind, value, [0, *range(2, len(value.shape))])
        per_channel = movement.reshape(moments, weights[0].shape)
        return [
            _by_channel(call.kind, apply(call.kind, value, moments), *weights),
            *[per_channel] * 4,
        ]
    return [_by_channel(call.kind, value, *weights)]


def _skip_norm(call: Call, value: Value, skip: Value, *weights: Value | None) -> list[Value]:
    total = apply(call.kind, value, skip, *present(*weights), dtype=value.dtype)
    moments = reductions.mingle(call.kind, total, [len(total.shape) - 1])
    return [apply(call.kind, total, moments), moments, moments, total]


def _recurrence(call: Call, value: Value, *inputs: Value | None) -> list[Value]:
    """RNN, GRU and LSTM, as a sum over time of what each step takes in, and where it is."""
    given, is_rows_first = dict(enumerate(inputs, 1)), call.get("layout", 0)

    def arranged(array: Value, leading: int) -> Value:
        """With the axes of the output: time, direction, row and feature."""
        array = movement.transpose(array, (1, 0, 2)) if is_rows_first else array
        shape = [1, 1, *array.shape[1:]]
        shape[leading] = array.shape[0]
        return reductions.mingle(call.kind, movement.placed(array, shape, (leading, 2, 3)), [1, 3])

    starts = [arranged(state, 1) for state in present(given.get(5), given.get(6))]
    weights = present(*map(given.get, (1, 2, 3, 7)))
    whole = reductions.keeping(call.kind, weights, (), (), value.dtype)
    steps = arranged(value, 0)
    time, _, rows, _ = steps.shape
    steps = apply(call.kind, times := values.iota((time, 1, 1, 1), 0), steps, *starts, whole)
    for lengths in present(given.get(4)):
        is_real = apply("less", times, movement.placed(lengths, (1, 1, rows, 1), [2]), dtype=_BOOL)
        steps = apply("select", is_real, steps, values.filled((), 0, value.dtype))
    ways = {"forward": [False], "reverse": [True]}.get(
        call.get("direction", "forward"), [False, True]
    )
    shape = time, len(ways), rows, weights[1].shape[-1]
    passes = movement.concatenate([running_sum(steps, 0, backwards=way) for way in ways], 1)
    every: Value = reductions.spread(apply("output", passes, steps), shape)
    last: Value = reductions.spread(reductions.reduce("add", steps, [0]), (1, *shape[1:]))
    last = movement.reshape(apply("last", last), shape[1:])
    if is_rows_first:
        every, last = movement.transpose(every, (2, 0, 1, 3)), movement.transpose(last, (1, 0, 2))
    return [every, last, apply("cell", last)]


def _frames(call: Call, signal: Value, step: Value, window: Any, size: Any = None) -> Any:
    length = window.shape[0] if size is None else integers(size)[0]
    count = (signal.shape[1] - length) // integers(step)[0] + 1
    if count < 1:
        raise ValueError(f"{signal.shape} is shorter than a frame")
    return [((count, length // 2 + 1 if call.get("onesided", 1) else length, 2), signal.dtype)]


def _for_each_row(shapes: Callable[..., Sequence[tuple[Sequence[int], Any]]]) -> Rule:
    """The rule of an op that treats rows apart. `shapes` gives each output's, and its dtype."""

    def rule(call: Call, *inputs: Any) -> list[Value]:
        rows = inputs[0].shape[0]
        own = [each for each in present(*inputs) if isinstance(each, values.Symbolic)]
        if any(each.shape[:1] != (rows,) and each.spelled for each in own):
            raise run.UndecidedError("has an input whose first axis is not that of its rows")
        return [
            reductions.keeping((call.kind, index), own, [0], (rows, *shape), np.dtype(dtype))
            for index, (shape, dtype) in enumerate(shapes(call, *inputs))
        ]

    return rule


def _classes(call: Call, *inputs: Value) -> list[tuple[Sequence[int], Any]]:
    labels = next(v for name, v in call.attributes.items() if name.startswith("classlabels") and v)
    return [((), _INT), ([len(labels)], _FLOAT)]


def _targets(call: Call, *inputs: Value) -> list[tuple[Sequence[int], Any]]:
    return [([call.get("n_targets", call.get("targets", 1))], _FLOAT)]


def _on_last_axis(size: Callable[..., int]) -> Rule:
    """The rule of an op that mixes only along its first input's last axis, which gets `size`."""

    def rule(call: Call, value: Value, *weights: Value | None) -> Value:
        shape = (*value.shape[:-1], size(call, value, *weights))
        whole = reductions.keeping(call.kind, present(*weights), (), (), value.dtype)
        mixed = reductions.mingle(call.kind, value, [len(shape) - 1])
        return reductions.spread(apply(call.kind, mixed, whole), shape)

    return rule


def _encoded(call: Call, value: Value) -> Value:
    result = apply(call.kind, value, dtype=_FLOAT)
    if not call.kind.endswith("OneHotEncoder"):
        return result
    size = len(call.get("cats_int64s") or call.get("cats_strings"))
    return reductions.spread(shaping.stack([result], -1), (*value.shape, size))


def _by_feature(call: Call, value: Value) -> Value:
    return apply(call.kind, value, values.unknown(call.kind, value.shape[-1:], _FLOAT))


def _ml(*kinds: str) -> list[str]:
    return [f"ai.onnx.ml.{kind}" for kind in kinds]


_FAMILIES = ("Linear", "SVM", "TreeEnsemble")
RULES: dict[str, Rule] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "com.microsoft.FusedConv"), _convolution),
    **{f"{g}{kind}Pool": _pool for g in ("", "Global") for kind in ("Average", "Lp", "Max")},
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
        _normalized(_from(-1), by_channel=False),
    ),
    **dict.fromkeys(("GroupNormalization", "LRN"), _normalized(_from(1), by_channel=True)),
    **{f"com.microsoft.Skip{kind}LayerNormalization": _skip_norm for kind in ("", "Simplified")},
    **dict.fromkeys(_ml(*(f"{each}Classifier" for each in _FAMILIES)), _for_each_row(_classes)),
    **dict.fromkeys(
        _ml("TreeEnsemble", *(f"{each}Regressor" for each in _FAMILIES)), _for_each_row(_targets)
    ),
    **dict.fromkeys(_ml("CategoryMapper", "LabelEncoder", "OneHotEncoder"), _encoded),
    **dict.fromkeys(_ml("Imputer", "Scaler"), _by_feature),
    "BatchNormalization": _batch_norm,
    "ConvInteger": _quantized_convolution(1),
    "GridSample": _for_each_row(lambda call, x, grid: [((x.shape[1], *grid.shape[1:-1]), x.dtype)]),
    "InstanceNormalization": _normalized(_from(2), by_channel=True),
    "LpNormalization": lambda call, x: apply(
        "divide",
        x,
        apply(call.label, reductions.reduce("add", apply("abs", x), [call.axis(x, -1)])),
    ),
    "STFT": _for_each_row(_frames),
    "ai.onnx.ml.FeatureVectorizer": _for_each_row(
        lambda call, *inputs: [([sum(call.get("inputdimensions"))], _FLOAT)]
    ),
    "QLinearConv": _quantized_convolution(3),
    "ai.onnx.ml.ArrayFeatureExtractor": lambda call, x, index: shaping.take_along(
        movement.with_rank(x, max(len(x.shape), 2)),
        movement.reshape(index, [math.prod(index.shape)]),
        max(len(x.shape), 2) - 1,
    ),
    "ai.onnx.ml.Normalizer": _on_last_axis(lambda call, x: x.shape[-1]),
    "ai.onnx.ml.ZipMap": _for_each_row(lambda call, x: [((), object)]),
    "com.microsoft.MatMulNBits": _on_last_axis(lambda call, *inputs: call.get("N")),
    "com.microsoft.QLinearGlobalAveragePool": _for_each_row(
        lambda call, x, *scaling: [((x.shape[1], *[1] * (len(x.shape) - 2)), x.dtype)]
    ),
}
