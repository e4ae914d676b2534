"""ONNX's attention, and the ops that ONNX Runtime's optimizer fuses a transformer into."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py.serving.isolation import run, terms, values
from ifrt_py.serving.isolation.algebra import movement, reductions
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.onnx import arithmetic, shaping
from ifrt_py.serving.isolation.onnx.call import Call, Rule, present
from ifrt_py.serving.isolation.values import Value

_BOOL = np.dtype(bool)


def _attention(call: Call, query: Value, key: Value, value: Value, *more: Any) -> Value:
    """ONNX's own, without a cache. Heads are folded into the features."""
    if call.outputs > 1 or present(*more[1:]):
        raise run.UndecidedError("has a cache")
    shape = (*query.shape[:-1], value.shape[-1])
    if len(shape) == 3:
        shape = (*shape[:2], shape[2] * call.get("q_num_heads") // call.get("kv_num_heads"))
        query, key, value = (
            movement.reshape(x, (x.shape[0], 1, *x.shape[1:])) for x in (query, key, value)
        )
    query, key, value = (reductions.mingle("heads", x, [1, 3]) for x in (query, key, value))
    scores = apply(call.label, query, movement.transpose(key, (0, 1, 3, 2)))
    hidden = values.filled((), -np.inf, scores.dtype)
    masks = present(*more[:1])
    if call.get("is_causal"):
        masks.append(values.constant(np.tri(*scores.shape[2:], dtype=bool)))
    for mask in masks:
        scores = (
            apply("select", mask, scores, hidden)
            if mask.dtype == bool
            else apply("add", mask, scores)
        )
    mixed = arithmetic.matmul(arithmetic.softmax(scores, [3]), value)
    mixed = reductions.mingle("heads", mixed, [1])
    if len(shape) == 3:
        mixed = movement.placed(movement.reshape(mixed, (*shape[:2], 1)), (*shape[:2], 1), range(3))
    return reductions.spread(mixed, shape)


def _fused_attention(call: Call, sides: Sequence[Value], width: int, mask: Any, bias: Any) -> Value:
    """That of ONNX Runtime. Its mask has a length for each row, or a number for each key."""
    query, key, value = (reductions.mingle(call.kind, side, [2]) for side in sides)
    (rows, count, _), keys = query.shape, key.shape[1]
    shown: Value = values.constant(True)
    if mask is not None and mask.shape == (rows,):
        lengths = movement.placed(mask, (rows, 1, 1, 1), [0])
        shown = apply("less", values.iota((1, 1, 1, keys), 3), lengths, dtype=_BOOL)
    elif mask is not None:
        axes = (0, 3) if len(mask.shape) == 2 else (0, 2, 3)
        mask = movement.placed(mask, (rows, 1, *(1, *mask.shape[1:])[-2:]), axes)
        shown = apply("greater", mask, values.constant(0), dtype=_BOOL)
    added = apply("select", shown, *(values.constant(np.float32(n)) for n in (0, terms.MASK_VALUE)))
    added = added if bias is None else apply("add", reductions.mingle("heads", bias, [1]), added)
    settings = {"q_num_heads": 1, "kv_num_heads": 1, "is_causal": call.get("unidirectional")}
    mixed = _attention(Call(call.kind, settings, call.opset, 1), query, key, value, added)
    return reductions.spread(mixed, (rows, count, width))


def _self_attention(call: Call, x: Value, weights: Value, *more: Any) -> Value:
    _, mask, past, bias, *_ = *more, None, None, None, None
    if past is not None or call.outputs > 1:
        raise run.UndecidedError("has a cache")
    width = call.get("qkv_hidden_sizes", [weights.shape[1] // 3])[-1]
    whole = reductions.keeping(call.kind, present(weights, *more[:1]), (), (), x.dtype)
    return _fused_attention(call, [apply(call.kind, x, whole)] * 3, width, mask, bias)


def _multi_head_attention(call: Call, *inputs: Any) -> Value:
    given: list[Any] = [*inputs, None, None, None, None, None]
    query, key, value, _, mask, bias, *cache = given
    if present(*cache) or call.outputs > 1:
        raise run.UndecidedError("has a cache")
    if [len(side.shape) for side in present(query, key, value)] != [3] * 3:
        raise run.UndecidedError("has packed inputs")
    return _fused_attention(call, [query, key, value], value.shape[2], mask, bias)


def _embedding(call: Call, ids: Value, kinds: Any, table: Value, *more: Any) -> list[Value]:
    """With the number of real tokens in each row, which is the next layers' mask."""
    *weights, mask, places = (*more, None, None)[:6]
    places = values.iota(ids.shape, 1) if places is None else places
    whole = reductions.keeping(call.kind, present(table, *weights), (), (), table.dtype)
    tokens = shaping.stack([apply(call.kind, *present(ids, kinds, places), whole)], -1)
    vectors = reductions.spread(tokens, (*ids.shape, table.shape[1]))
    counts = reductions.reduce("add", mask or values.filled(ids.shape, 0, ids.dtype), [1])
    return [vectors, movement.reshape(counts, ids.shape[:1]), apply("sum", vectors)]


def _rotary(call: Call, value: Value, cos: Value, sin: Value, places: Value | None = None) -> Value:
    angles = apply("angles", cos, sin)
    angles = angles if places is None else shaping.take_along(angles, places, 0)
    angles, rank = reductions.mingle("angles", angles, [2]), len(value.shape)
    if rank == 4:  # with heads after the rows
        angles = movement.placed(angles, (angles.shape[0], 1, *angles.shape[1:]), (0, 2, 3))
    turned = apply(call.label, angles, reductions.mingle("pairs", value, [rank - 1]))
    return reductions.spread(turned, value.shape)


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "com.microsoft.Attention": _self_attention,
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
