"""What a model is made of, and the layers that the models share.

Each function takes `xp`, which is `jax.numpy` to make the program or `numpy` to compute the
expected values. So one function gives both, and JAX still computes nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from ifrt_py.testing.models.onnx_graph import Graph
from ifrt_py.testing.opinfos import Maker


class Run(NamedTuple):
    """A model's random weights, its state at the start, and its inputs for each call in turn."""

    weights: Any
    state: Any
    calls: Sequence[Any]


@attrs.frozen
class Model:
    """A whole model.

    Attributes:
        step: `step(xp, weights, state, inputs)` gives the output and the next state. The weights
            are bound, and the state is donated.
        onnx_step: The same in ONNX, with a `Graph` for `xp`. The weights become initializers.
        make: Makes its arrays in one dtype.
    """

    name: str
    step: Callable[[Any, Any, Any, Any], tuple[Any, Any]]
    onnx_step: Callable[[Graph, Any, Any, Any], tuple[Any, Any]]
    make: Callable[[Maker], Run]


def dense_weights(make: Maker, inputs: int, outputs: int) -> Any:
    return make.terms(inputs, outputs, depth=inputs), make(outputs, low=-0.1, high=0.1)


def dense(weights: Any, x: Any) -> Any:
    matrix, bias = weights
    return x @ matrix + bias


def norm_weights(make: Maker, width: int) -> Any:
    return make(width, low=0.5, high=1.5), make(width, low=-0.1, high=0.1)


def layer_norm(xp: Any, weights: Any, x: Any) -> Any:
    scale, bias = weights
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * scale + bias


def attend(xp: Any, queries: Any, keys: Any, values: Any, is_visible: Any) -> Any:
    """The three are `[batch, position, head, width]`, and `is_visible` is `[batch, key]`."""
    scores = xp.einsum("bqhd,bkhd->bhqk", queries, keys) * queries.shape[-1] ** -0.5
    scores = xp.where(is_visible[:, None, None, :], scores, -1e4)
    shares = xp.exp(scores - scores.max(-1, keepdims=True))
    mixed = xp.einsum("bhqk,bkhd->bqhd", shares / shares.sum(-1, keepdims=True), values)
    return mixed.reshape(*mixed.shape[:2], -1)
