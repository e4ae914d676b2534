"""The ways in which sentence-transformers makes one vector of a text's tokens.

Each takes `x` of the shape (texts, tokens, width), and a `mask` that is 0.0 on padding.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp


def _sum(x: Any, weights: Any) -> Any:
    return jnp.einsum("btd,bt->bd", x, weights, precision="highest")


def _count(weights: Any) -> Any:
    return jnp.maximum(weights.sum(1, keepdims=True), 1e-9)


def _mean(x: Any, weights: Any) -> Any:
    return _sum(x, weights) / _count(weights)


def _places(mask: Any) -> Any:
    """From 1 for the first token, and 0 on padding."""
    return mask * jnp.arange(1, mask.shape[1] + 1, dtype=mask.dtype)


POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda x, mask: x[:, 0],
    "max": lambda x, mask: jnp.where(mask[..., None] > 0, x, -jnp.inf).max(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda x, mask: _sum(x, mask) / jnp.sqrt(_count(mask)),
    "weightedmean": lambda x, mask: _mean(x, _places(mask)),
    "lasttoken": lambda x, mask: _sum(x, mask * (_places(mask) == _count(mask))),
}
