"""A small image classifier, with the channels last: a stem, a pool and a residual block."""

from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from ifrt_py.testing.models import onnx_graph
from ifrt_py.testing.models.core import Model, Run, dense, dense_weights, norm_weights
from ifrt_py.testing.opinfos import Maker

IMAGES, NARROW, WIDE, CLASSES = (2, 65, 67, 3), 33, 72, 10


def windows(x: Any, side: int, stride: int, fill: float) -> Any:
    edges = (side // 2, side // 2)
    padded = np.pad(x, [(0, 0), edges, edges, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (side, side), (1, 2))[:, ::stride, ::stride]


def convolve(xp: Any, weights: Any, x: Any, stride: int = 1) -> Any:
    """A convolution, and the scale and the bias that a batch norm becomes in inference."""
    filters, (scale, bias) = weights
    side = len(filters)
    if xp is np:
        maps = np.tensordot(windows(x, side, stride, 0), filters, ((4, 5, 3), (0, 1, 2)))
    else:
        padding, layout = [(side // 2, side // 2)] * 2, ("NHWC", "HWIO", "NHWC")
        maps = lax.conv_general_dilated(x, filters, (stride, stride), padding, None, None, layout)
    return maps * scale + bias


def max_pool(xp: Any, x: Any) -> Any:
    if xp is np:
        return windows(x, 3, 2, -np.inf).max((4, 5))
    lowest, padding = np.array(-np.inf, x.dtype), [(0, 0), (1, 1), (1, 1), (0, 0)]
    return lax.reduce_window(x, lowest, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def step(xp: Any, weights: Any, state: Any, images: Any) -> tuple[Any, Any]:
    with jax.named_scope("stem"):
        x = max_pool(xp, xp.maximum(convolve(xp, weights["stem"], images, stride=2), 0))
    with jax.named_scope("block"):
        h = xp.maximum(convolve(xp, weights["first"], x, stride=2), 0)
        h = convolve(xp, weights["second"], h) + convolve(xp, weights["shortcut"], x, stride=2)
        x = xp.maximum(h, 0)
    with jax.named_scope("head"):
        return (x, dense(weights["head"], x.mean((1, 2)))), state


def onnx_step(g: onnx_graph.Graph, weights: Any, state: Any, images: Any) -> tuple[Any, Any]:
    """ONNX has the channels first."""

    def layer(name: str, x: str, stride: int = 1) -> str:
        filters, norm = weights[name]
        scale, bias = (each[:, None, None] for each in norm)
        pads = [len(filters) // 2] * 4
        maps = g.op("Conv", x, filters.transpose(3, 2, 0, 1), pads=pads, strides=[stride] * 2)
        return g.op("Add", g.op("Mul", maps, scale), bias)

    with g.scope("stem"):
        x = g.op("Relu", layer("stem", g.op("Transpose", images, perm=[0, 3, 1, 2]), stride=2))
        x = g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    with g.scope("block"):
        h = layer("second", g.op("Relu", layer("first", x, stride=2)))
        x = g.op("Relu", g.op("Add", h, layer("shortcut", x, stride=2)))
    with g.scope("head"):
        logits = g.op("Gemm", g.op("Flatten", g.op("GlobalAveragePool", x)), *weights["head"])
        return (g.op("Transpose", x, perm=[0, 2, 3, 1]), logits), state


def make_run(make: Maker) -> Run:
    def layer(side: int, inputs: int, outputs: int) -> Any:
        filters = make.terms(side, side, inputs, outputs, depth=side * side * inputs)
        return filters, norm_weights(make, outputs)

    weights = {
        "stem": layer(5, IMAGES[-1], NARROW),
        "first": layer(3, NARROW, WIDE),
        "second": layer(3, WIDE, WIDE),
        "shortcut": layer(1, NARROW, WIDE),
        "head": dense_weights(make, WIDE, CLASSES),
    }
    return Run(weights, (), [make(*IMAGES, low=-1, high=1) for _ in range(2)])


conv_net = Model("conv_net", step, onnx_step, make_run)
