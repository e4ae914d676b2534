"""An embedding, one block of a BERT-like encoder at MiniLM's widths, and mean pooling."""

from typing import Any

import jax
import numpy as np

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

VOCABULARY, WIDTH, HEADS, HIDDEN, LENGTH = 1000, 384, 12, 1536, 33


def step(xp: Any, weights: Any, state: Any, inputs: Any) -> tuple[Any, Any]:
    tokens, mask = inputs
    x = weights["words"][tokens] + weights["positions"]
    with jax.named_scope("attention"):
        heads = dense(weights["qkv"], x).reshape(*tokens.shape, 3, HEADS, -1)
        mixed = attend(xp, heads[:, :, 0], heads[:, :, 1], heads[:, :, 2], mask)
        x = layer_norm(xp, weights["attention_norm"], x + dense(weights["out"], mixed))
    with jax.named_scope("feed_forward"):
        h = dense(weights["up"], x)
        gelu = h / 2 * (1 + xp.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
        x = layer_norm(xp, weights["final_norm"], x + dense(weights["down"], gelu))
    with jax.named_scope("pooling"):
        kept = mask[..., None].astype(x.dtype)
        return (x, (x * kept).sum(1) / kept.sum(1)), state


def onnx_step(g: onnx_graph.Graph, weights: Any, state: Any, inputs: Any) -> tuple[Any, Any]:
    tokens, mask = inputs
    x = g.op("Add", g.op("Gather", weights["words"], tokens), weights["positions"])
    with g.scope("attention"):
        queries, keys, values = onnx_graph.heads(g, onnx_graph.dense(g, weights["qkv"], x), HEADS)
        mixed = onnx_graph.attend(g, queries, keys, values, mask, WIDTH // HEADS)
        x = g.op("Add", x, onnx_graph.dense(g, weights["out"], mixed))
        x = onnx_graph.layer_norm(g, weights["attention_norm"], x)
    with g.scope("feed_forward"):
        h = onnx_graph.dense(g, weights["up"], x)
        cubic = g.op("Add", h, g.op("Mul", g.op("Pow", h, 3.0), 0.044715))
        gate = g.op("Add", g.op("Tanh", g.op("Mul", cubic, (2 / np.pi) ** 0.5)), 1.0)
        gelu = g.op("Mul", g.op("Mul", h, 0.5), gate)
        x = g.op("Add", x, onnx_graph.dense(g, weights["down"], gelu))
        x = onnx_graph.layer_norm(g, weights["final_norm"], x)
    with g.scope("pooling"):
        kept = g.cast(g.op("Unsqueeze", mask, [2]))
        sums = [g.op("ReduceSum", each, [1], keepdims=0) for each in (g.op("Mul", x, kept), kept)]
        return (x, g.op("Div", *sums)), state


def make_run(make: Maker) -> Run:
    weights = {
        "words": make(VOCABULARY, WIDTH, low=-2, high=2),
        "positions": make(LENGTH, WIDTH, low=-1, high=1),
        "qkv": dense_weights(make, WIDTH, 3 * WIDTH),
        "out": dense_weights(make, WIDTH, WIDTH),
        "attention_norm": norm_weights(make, WIDTH),
        "up": dense_weights(make, WIDTH, HIDDEN),
        "down": dense_weights(make, HIDDEN, WIDTH),
        "final_norm": norm_weights(make, WIDTH),
    }
    calls = [
        (make.indices(3, LENGTH, below=VOCABULARY), np.arange(LENGTH) < np.array(lengths)[:, None])
        for lengths in ([LENGTH, 17, 1], [5, LENGTH, 32])
    ]
    return Run(weights, (), calls)


encoder_block = Model("encoder_block", step, onnx_step, make_run)
