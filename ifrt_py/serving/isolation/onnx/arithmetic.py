"""ONNX's ops on single elements, its reductions and its products."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.frontends.onnx.schema import dtype_of
from ifrt_py.serving.isolation import run, values
from ifrt_py.serving.isolation.algebra import movement, reductions
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.algebra.products import contract
from ifrt_py.serving.isolation.algebra.windows import running_sum
from ifrt_py.serving.isolation.onnx.call import Call, Rule, integers, present
from ifrt_py.serving.isolation.values import Constant, DType, Value

_BOOL, _FLOAT, _INT = map(np.dtype, (bool, np.float32, np.int64))
_NAMED_ALIKE = """
    Abs Add And Asin Asinh Atan Atanh Ceil Cos Elu Erf Exp Expm1 Floor Gelu Log Log1p Mish Not
    Or Reciprocal Selu Sign Sin Sinh Sqrt Tan Tanh Xor
"""
_WITH_NO_NUMBERS = """
    Acos Acosh BitShift Celu Cosh HardSigmoid Mean PRelu Shrink Softplus Softsign StringConcat
    Swish ThresholdedRelu ai.onnx.ml.Binarizer com.microsoft.BiasGelu com.microsoft.FastGelu
    com.microsoft.QLinearAdd com.microsoft.QLinearLeakyRelu com.microsoft.QLinearMul
    com.microsoft.QLinearSigmoid
"""
_NAMES = {
    **{kind: kind.lower() for kind in _NAMED_ALIKE.split()},
    **dict.fromkeys(("com.microsoft.Gelu", "com.microsoft.QuickGelu"), "gelu"),
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "divide",
    "HardSwish": "hard_swish",
    "LeakyRelu": "leaky_relu",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Neg": "negative",
    "Pow": "power",
    "Round": "rint",
    "Sigmoid": "logistic",
    "Sub": "subtract",
    "Sum": "add",
}
_STEPS = ("Abs", "Ceil", "Floor", "Max", "Min", "Round", "Sign")
_MOST_AXES = 8
_TESTS = {
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "Less": "less",
    "LessOrEqual": "less_equal",
}


def _note_step(*operands: Value, is_monotone: bool = True) -> None:
    """Sizes that are compared or rounded may be treated otherwise once they are larger."""
    known = [o.data for o in operands if isinstance(o, Constant) and o.dtype.kind in "iuf"]
    if len(known) == len(operands):
        ends = (data.ravel() if data.size <= _MOST_AXES else (data.max(),) for data in known)
        run.current().steps.add(run.Step(tuple(n for own in ends for n in own), is_monotone))


def _elementwise(call: Call, first: Value, *rest: Value) -> Value:
    name = _NAMES[call.kind]
    if call.kind in _STEPS or (call.kind == "Div" and first.dtype.kind in "iu"):
        _note_step(first, *rest)
    if not rest:
        return first if call.kind in ("Max", "Min", "Sum") else apply(name, first)
    if call.kind == "Pow" and np.all(values.known(rest[0]) == 2):
        return apply(
            "square", apply("multiply", first, values.filled(rest[0].shape, 1, first.dtype))
        )
    return functools.reduce(lambda a, b: apply(name, a, b, dtype=first.dtype), rest, first)


def _test(call: Call, *operands: Value) -> Value:
    if call.kind != "Equal":
        _note_step(*operands)
    elif not any(_is_all(operand, -1) for operand in operands):  # as exporters write a broadcast
        _note_step(*operands, is_monotone=any(_is_all(operand, 0, 1) for operand in operands))
    return apply(_TESTS[call.kind], *operands, dtype=_BOOL)


def _is_all(value: Value, *numbers: int) -> bool:
    return isinstance(value, Constant) and set(value.data.flat).issubset(numbers)


def _other(call: Call, first: Value, *rest: Value | None) -> Value:
    return apply(call.label, first, *present(*rest), dtype=first.dtype)


def _mod(call: Call, left: Value, right: Value) -> Value:
    _note_step(left, right, is_monotone=False)
    return apply("fmod" if call.get("fmod") else "mod", left, right)


def _clip(call: Call, value: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for name, setting, bound in (("maximum", "min", low), ("minimum", "max", high)):
        limit = values.constant(call.get(setting)) if setting in call.attributes else bound
        if limit is not None:
            _note_step(value, limit)
            value = apply(name, value, limit, dtype=value.dtype)
    return value


def _relu(call: Call, value: Value) -> Value:
    _note_step(value)
    return apply("maximum", values.constant(0), value)


def _cast(value: Value, dtype: DType) -> Value:
    if dtype.kind == "b" or (dtype.kind in "iu" and value.dtype.kind == "f"):
        _note_step(value)
    return value if value.dtype == dtype else apply("convert", value, dtype=dtype)


def _quantized(call: Call, value: Value, *scaling: Value | None) -> Value:
    """A scale for each place along an axis, or for each block of places, is a weight like any."""
    given = present(*scaling)
    whole = [reductions.keeping(call.kind, [each], (), (), each.dtype) for each in given]
    if any(math.prod(each.shape) > 1 for each in given):
        shape = [n if a == call.axis(value, 1) else 1 for a, n in enumerate(value.shape)]
        whole[0] = reductions.spread(movement.with_rank(whole[0], len(shape)), shape)
    is_float = "Dequantize" in call.kind
    return apply(call.kind, value, *whole, dtype=given[0].dtype if is_float else np.dtype(np.uint8))


def _dynamically_quantized(call: Call, value: Value) -> list[Value]:
    """One scale for the whole tensor, whose range always includes 0."""
    zero, axes = values.filled((), 0, value.dtype), range(len(value.shape))
    ends = (apply("maximum", each, zero) for each in (value, apply("negative", value)))
    scale = apply("range", *(reductions.reduce("maximum", each, axes) for each in ends))
    scale, byte = movement.reshape(scale, ()), np.dtype(np.uint8)
    return [apply(call.kind, value, scale, dtype=byte), scale, apply("zero", scale, dtype=byte)]


def _reduce(call: Call, value: Value, given: Value | None = None) -> Value:
    listed = call.listed("axes", given)
    if not listed and call.get("noop_with_empty_axes"):
        return value
    axes = [range(len(value.shape))[axis] for axis in listed or range(len(value.shape))]
    before, kind, after = _REDUCTIONS[call.kind]
    result = reductions.reduce(kind, apply(before, value) if before else value, axes)
    if call.kind == "ReduceMean":
        count = math.prod(value.shape[axis] for axis in axes)
        result = apply("divide", result, values.constant(count), dtype=value.dtype)
    return _kept(call, apply(after, result) if after else result, axes)


_REDUCTIONS = {
    "ReduceL1": ("abs", "add", ""),
    "ReduceL2": ("square", "add", "sqrt"),
    "ReduceLogSum": ("", "add", "log"),
    "ReduceLogSumExp": ("exp", "add", "log"),
    "ReduceMax": ("", "maximum", ""),
    "ReduceMean": ("", "add", ""),
    "ReduceMin": ("", "minimum", ""),
    "ReduceProd": ("", "multiply", ""),
    "ReduceSum": ("", "add", ""),
    "ReduceSumSquare": ("square", "add", ""),
}


def _kept(call: Call, value: Value, axes: Sequence[int]) -> Value:
    if call.get("keepdims", 1):
        return value
    return movement.reshape(value, [n for axis, n in enumerate(value.shape) if axis not in axes])


def _best(value: Value, axis: int, *, largest: bool) -> Value:
    kind = "maximum" if largest else "minimum"
    return reductions.reduce(kind, value, [axis], values.iota(value.shape, axis))


def _arg_best(call: Call, value: Value) -> Value:
    axis = call.axis(value, 0)
    if call.get("select_last_index"):  # so that padding wins a tie
        best: Value = reductions.mingle(call.label, value, [axis])
    else:
        best = _best(value, axis, largest=call.kind == "ArgMax")
    return _kept(call, apply("index", best, dtype=_INT), [axis])


def _top_k(call: Call, value: Value, count: Value | None = None) -> list[Value]:
    axis, shape = call.axis(value, -1), list(value.shape)
    shape[axis] = call.get("k") if count is None else integers(count)[0]
    best = _best(value, axis, largest=call.get("largest", 1))
    return [
        reductions.spread(apply(part, best), shape, dtype)
        for part, dtype in (("values", value.dtype), ("indices", _INT))
    ]


def softmax(value: Value, axes: Sequence[int], *, log: bool = False) -> Value:
    shifted = apply("subtract", value, reductions.reduce("maximum", value, axes))
    total = reductions.reduce("add", odds := apply("exp", shifted), axes)
    return apply("subtract", shifted, apply("log", total)) if log else apply("divide", odds, total)


def _softmax(call: Call, value: Value) -> Value:
    axis = call.axis(value, -1 if call.opset >= 13 else 1)
    axes = range(axis, axis + 1 if call.opset >= 13 else len(value.shape))
    if call.kind == "Hardmax":
        return reductions.spread(reductions.mingle(call.kind, value, axes), value.shape)
    return softmax(value, axes, log=call.kind == "LogSoftmax")


def _cumulative_sum(call: Call, value: Value, given: Value) -> Value:
    axis = range(len(value.shape))[integers(given)[0]]
    skipped = call.get("exclusive", 0)
    return running_sum(value, axis, backwards=call.get("reverse"), skipped=skipped)


def matmul(left: Value, right: Value, dtype: DType | None = None) -> Value:
    dtype, ranks = left.dtype if dtype is None else dtype, (len(left.shape), len(right.shape))
    if ranks[1] <= 2:
        return contract(left, right, ([], []), ([ranks[0] - 1], [0]), dtype)
    if ranks[0] == 1:
        return contract(right, left, ([], []), ([ranks[1] - 2], [0]), dtype)
    outer = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (movement.broadcast(each, (*outer, *each.shape[-2:])) for each in (left, right))
    batch = range(len(outer))
    return contract(left, right, (batch, batch), ([len(outer) + 1], [len(outer)]), dtype)


def _swapped(value: Value, swap: int) -> Value:
    rank = len(value.shape)
    return movement.transpose(value, [*range(rank - 2), rank - 1, rank - 2]) if swap else value


def _gemm(call: Call, left: Value, right: Value, bias: Value | None = None) -> Value:
    if call.get("transBatchA") or call.get("transBatchB"):
        raise run.UndecidedError("moves the axes of its rows")
    product = matmul(_swapped(left, call.get("transA", 0)), _swapped(right, call.get("transB", 0)))
    product = apply("multiply", values.constant(call.get("alpha", 1)), product)
    if bias is not None:
        product = apply(
            "add", apply("multiply", values.constant(call.get("beta", 1)), bias), product
        )
    return apply(call.label, product) if call.get("activation") else product


def _scaled_product(right: int, dtype: DType) -> Callable[..., Value]:
    """For a product of integers, whose inputs but the first and `right` are scales and offsets."""

    def rule(call: Call, *inputs: Any) -> Value:
        # Zeros need not stand for 0, so they must not look as if they did.
        first, second = (apply("shifted", inputs[index], dtype=_FLOAT) for index in (0, right))
        scaling = [each for index, each in enumerate(inputs) if index not in (0, right)]
        whole = reductions.keeping(call.kind, present(*scaling), (), (), dtype)
        return apply(call.kind, matmul(first, second), whole)

    return rule


def _quantized_gemm(call: Call, *inputs: Any) -> Value:
    left, right = (
        _swapped(inputs[0], call.get("transA", 0)),
        _swapped(inputs[3], call.get("transB", 0)),
    )
    return _scaled_product(3, _FLOAT)(call, left, *inputs[1:3], right, *inputs[4:])


def _requantized(value: Value, *scaling: Value | None) -> Value:
    return apply("requantized", value, *present(*scaling), dtype=value.dtype)


def _einsum(call: Call, *operands: Value) -> Value:
    given, arrow, wanted = call.get("equation").replace(" ", "").partition("->")
    subscripts = given.split(",")
    dots = max(
        len(o.shape) - len(s.replace("...", "")) for o, s in zip(operands, subscripts, strict=True)
    )
    extra = "".join(map(chr, range(256, 256 + dots)))
    if not arrow:
        once = sorted(letter for letter in re.findall(r"\w", given) if given.count(letter) == 1)
        wanted = "..." + "".join(once)
    wanted = wanted.replace("...", extra)
    letters = [
        own.replace("...", extra[dots + len(own) - 3 - len(value.shape) :])
        for own, value in zip(subscripts, operands, strict=True)
    ]
    if any(len(set(own)) < len(own) for own in letters):
        raise run.UndecidedError("takes a diagonal")
    result, has = operands[0], letters[0]
    for index, (other, own) in enumerate(zip(operands[1:], letters[1:], strict=True), 2):
        shared, later = [n for n in has if n in own], wanted + "".join(letters[index:])
        batch, summed = ([n for n in shared if (n in later) == stays] for stays in (True, False))
        axes: Any = [
            ([has.index(n) for n in g], [own.index(n) for n in g]) for g in (batch, summed)
        ]
        result = contract(result, other, axes[0], axes[1], result.dtype)
        has = "".join([*batch, *(n for n in has + own if n not in shared)])
    if dropped := [axis for axis, letter in enumerate(has) if letter not in wanted]:
        result = reductions.reduce("add", result, dropped)
    result = movement.transpose(result, [*map(has.index, wanted), *dropped])
    return movement.reshape(result, result.shape[: len(wanted)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_NAMES, _elementwise),
    **dict.fromkeys(_TESTS, _test),
    **dict.fromkeys(_WITH_NO_NUMBERS.split(), _other),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_best),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("Gemm", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul"), _gemm),
    **{
        f"{domain}{kind}": _quantized
        for domain in ("", "com.microsoft.")
        for kind in ("DequantizeLinear", "QuantizeLinear")
    },
    **dict.fromkeys(("IsInf", "RegexFullMatch"), lambda call, x: apply(call.label, x, dtype=_BOOL)),
    "Cast": lambda call, value: _cast(value, dtype_of(call.get("to"))),
    "CastLike": lambda call, value, like: _cast(value, like.dtype),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "DynamicQuantizeLinear": _dynamically_quantized,
    "Einsum": _einsum,
    "MatMul": lambda call, left, right: matmul(left, right),
    "MatMulInteger": _scaled_product(1, np.dtype(np.int32)),
    "Mod": _mod,
    "QLinearMatMul": _scaled_product(3, np.dtype(np.uint8)),
    "Relu": _relu,
    "TopK": _top_k,
    "Where": lambda call, *operands: apply("select", *operands),
    "com.microsoft.QGemm": _quantized_gemm,
    "com.microsoft.QLinearConcat": lambda call, scale, zero, *parts: movement.concatenate(
        [_requantized(*parts[n : n + 3], scale, zero) for n in range(0, len(parts), 3)],
        call.axis(parts[0], 0),
    ),
    "com.microsoft.QLinearSoftmax": lambda call, value, *scaling: _softmax(
        attrs.evolve(call, opset=call.get("opset")), _requantized(value, *scaling)
    ),
    "com.microsoft.MatMulIntegerToFloat": _scaled_product(1, _FLOAT),
}
