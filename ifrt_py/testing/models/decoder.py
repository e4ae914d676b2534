"""One step of a decoder, which writes a token's key and value into a donated cache."""

from typing import Any

import jax
import numpy as np
from jax import lax

from ifrt_py.testing.models import onnx_graph
from ifrt_py.testing.models.core import (
    Model,
    Run,
    attend,
    dense,
    dense_weights,
    layer_norm,
    norm_weights,
)
from ifrt_py.testing.opinfos import Maker

VOCABULARY, WIDTH, HEADS, HIDDEN, BATCH, CONTEXT = 1025, 320, 5, 864, 2, 259
POSITIONS = range(254, 258)  # They cross a power of two.


def written(xp: Any, cache: Any, new: Any, position: Any) -> Any:
    if xp is np:
        return np.concatenate([cache[:, :position], new, cache[:, position + 1 :]], 1)
    return lax.dynamic_update_slice_in_dim(cache, new, position, 1)


def rotated(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
    first, second = xp.split(x, 2, -1)
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def step(xp: Any, weights: Any, cache: Any, inputs: Any) -> tuple[Any, Any]:
    tokens, position = inputs
    x = weights["words"][tokens]
    with jax.named_scope("attention"):
        heads = dense(weights["qkv"], layer_norm(xp, weights["attention_norm"], x))
        heads = heads.reshape(BATCH, 1, 3, HEADS, -1)
        angles = weights["cos"][position], weights["sin"][position]
        keys = written(xp, cache[0], rotated(xp, heads[:, :, 1], *angles), position)
        values = written(xp, cache[1], heads[:, :, 2], position)
        is_visible = xp.arange(CONTEXT, dtype=np.int32)[None] <= position
        mixed = attend(xp, rotated(xp, heads[:, :, 0], *angles), keys, values, is_visible)
        x = x + dense(weights["out"], mixed)
    with jax.named_scope("feed_forward"):
        gate, h = xp.split(dense(weights["up"], layer_norm(xp, weights["final_norm"], x)), 2, -1)
        x = x + dense(weights["down"], gate / (1 + xp.exp(-gate)) * h)
    with jax.named_scope("logits"):
        return x @ weights["words"].T * WIDTH**-0.5, (keys, values)


def onnx_step(g: onnx_graph.Graph, weights: Any, cache: Any, inputs: Any) -> tuple[Any, Any]:
    tokens, position = inputs

    def rotate(x: str) -> str:
        first, second = g.split(x, 2, -1)
        low = g.op("Sub", g.op("Mul", first, cos), g.op("Mul", second, sin))
        high = g.op("Add", g.op("Mul", second, cos), g.op("Mul", first, sin))
        return g.op("Concat", low, high, axis=-1)

    x = g.op("Gather", weights["words"], tokens)
    with g.scope("attention"):
        h = onnx_graph.layer_norm(g, weights["attention_norm"], x)
        query, key, value = onnx_graph.heads(g, onnx_graph.dense(g, weights["qkv"], h), HEADS)
        cos, sin = (g.op("Gather", weights[name], position) for name in ("cos", "sin"))
        places = g.op("Expand", position, [BATCH, 1, HEADS, WIDTH // HEADS])
        keys = g.op("ScatterElements", cache[0], places, rotate(key), axis=1)
        values = g.op("ScatterElements", cache[1], places, value, axis=1)
        is_visible = g.op("LessOrEqual", np.arange(CONTEXT, dtype=np.int32)[None], position)
        mixed = onnx_graph.attend(g, rotate(query), keys, values, is_visible, WIDTH // HEADS)
        x = g.op("Add", x, onnx_graph.dense(g, weights["out"], mixed))
    with g.scope("feed_forward"):
        h = onnx_graph.layer_norm(g, weights["final_norm"], x)
        gate, h = g.split(onnx_graph.dense(g, weights["up"], h), 2, -1)
        h = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), h)
        x = g.op("Add", x, onnx_graph.dense(g, weights["down"], h))
    with g.scope("logits"):
        return g.op("Mul", g.op("MatMul", x, weights["words"].T), WIDTH**-0.5), (keys, values)


def make_run(make: Maker) -> Run:
    angles = np.outer(np.arange(CONTEXT), np.geomspace(1, 1e-4, WIDTH // HEADS // 2))
    weights = {
        "words": make(VOCABULARY, WIDTH, low=-1, high=1),
        "cos": make.of(np.cos(angles)),
        "sin": make.of(np.sin(angles)),
        "attention_norm": norm_weights(make, WIDTH),
        "qkv": dense_weights(make, WIDTH, 3 * WIDTH),
        "out": dense_weights(make, WIDTH, WIDTH),
        "final_norm": norm_weights(make, WIDTH),
        "up": dense_weights(make, WIDTH, 2 * HIDDEN),
        "down": dense_weights(make, HIDDEN, WIDTH),
    }
    # It is random beyond the position too, as it is after another request has used it.
    cache = tuple(make(BATCH, CONTEXT, HEADS, WIDTH // HEADS, low=-2, high=2) for _ in "kv")
    calls = [(make.indices(BATCH, 1, below=VOCABULARY), np.array(p, np.int32)) for p in POSITIONS]
    return Run(weights, cache, calls)


decoder_step = Model("decoder_step", step, onnx_step, make_run)
