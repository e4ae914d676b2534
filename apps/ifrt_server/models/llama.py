"""A Llama-style decoder, as the two functions that `serving.Engine` takes."""

from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py import serving
from ifrt_server.models.activations import ACTIVATIONS

Weights = dict[str, Any]
Cache = dict[str, jax.Array]


@attrs.frozen
class Llama:
    """What the weights do not say. Each layer's weights are stacked along a first axis.

    Attributes:
        groups: The heads of keys and values. Several heads of queries share each.
        frequencies: Of the rotation of each pair of a head's elements, in radians for a position.
        cache_type: That in which keys and values are kept. All arithmetic is in float32.
    """

    layers: int
    heads: int
    groups: int
    frequencies: tuple[float, ...]
    epsilon: float
    activation: str = "silu"
    cache_type: str = "float32"

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def cache(self) -> dict[str, serving.Padded]:
        shape = (self.layers, "slots", self.groups, "context", self.head_size)
        return dict.fromkeys(("keys", "values"), serving.Padded(shape, jnp.dtype(self.cache_type)))

    def prefill(
        self, weights: Weights, cache: Cache, tokens: Any, start: Any, count: Any, length: int
    ) -> tuple[jax.Array, Cache]:
        # The padding needs no mask: each place is overwritten before a real token can see it.
        hidden, cache = self._decode(weights, cache, tokens[None], start[None], length)
        return self._logits(weights, hidden[0, count - 1]), cache

    def step(
        self, weights: Weights, cache: Cache, tokens: Any, positions: Any, length: int
    ) -> tuple[jax.Array, Cache]:
        hidden, cache = self._decode(weights, cache, tokens[:, None], positions, length)
        return self._logits(weights, hidden[:, 0]), cache

    def _decode(self, weights: Weights, cache: Cache, tokens: Any, starts: Any, length: int) -> Any:
        """`tokens` has a row for each of the first slots, which begins at its place in `starts`."""
        positions = starts[:, None] + jnp.arange(tokens.shape[1])
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        rotation = jnp.cos(angles), jnp.sin(angles)
        visible = jnp.arange(length) <= positions[..., None]

        def layer(carried: Any, scanned: Any) -> Any:
            (x, cache), (own, index) = carried, scanned
            with jax.named_scope("attention"):
                heads = _dense(self._norm(own["attention_norm"], x), own["query_key_value"])
                heads = heads.reshape(*tokens.shape, -1, self.head_size)
                split = self.heads + self.groups
                query, key = jnp.split(_rotated(heads[:, :, :split], *rotation), [self.heads], 2)
                new = {"keys": key, "values": heads[:, :, split:]}
                cache = {name: _stored(cache[name], index, starts, new[name]) for name in new}
                x += _dense(self._attend(query, cache, index, visible), own["output"])
            with jax.named_scope("feed_forward"):
                normed = self._norm(own["feed_forward_norm"], x)
                gate = ACTIVATIONS[self.activation](_dense(normed, own["gate"]))
                gated = gate * _dense(normed, own["up"])
                return (x + _dense(gated, own["down"]), cache), None

        embedded = jnp.asarray(weights["embeddings"])[tokens].astype(np.float32)
        scanned = weights["layers"], jnp.arange(self.layers, dtype=starts.dtype)
        return jax.lax.scan(layer, (embedded, cache), scanned)[0]

    def _attend(self, query: Any, cache: Cache, layer: Any, visible: Any) -> Any:
        rows, count, length = visible.shape
        in_use = (cache[name][layer, :rows, :, :length] for name in ("keys", "values"))
        keys, values = (each.astype(np.float32) for each in in_use)
        query = query.reshape(rows, count, self.groups, -1, self.head_size)
        scores = jnp.einsum("bqghd,bgkd->bghqk", query, keys, precision="highest")
        scores = jnp.where(visible[:, None, None], scores * self.head_size**-0.5, -jnp.inf)
        mixed = jnp.einsum("bghqk,bgkd->bqghd", jax.nn.softmax(scores), values, precision="highest")
        return mixed.reshape(rows, count, -1)

    def _logits(self, weights: Weights, hidden: Any) -> Any:
        with jax.named_scope("logits"):
            table = weights.get("unembedding", weights["embeddings"])
            return _dense(self._norm(weights["final_norm"], hidden), table)

    def _norm(self, scale: Any, x: Any) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * scale


def _dense(x: Any, weight: Any) -> Any:
    # A GPU would otherwise round the factors to TensorFloat-32.
    return jnp.einsum("...i,oi->...o", x, weight.astype(np.float32), precision="highest")


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _stored(cache: Any, layer: Any, starts: Any, new: Any) -> Any:
    # With an index for each axis but the last, XLA writes in place and transposes nothing.
    slots, offsets, groups = jnp.ix_(*map(jnp.arange, new.shape[:3]))
    places = cache.at[layer, slots, groups, starts[slots] + offsets]
    narrow = new.astype(cache.dtype)
    # A key that has overflowed could hide its token in silence. NaN fails the request.
    return places.set(jnp.where(jnp.isinf(narrow), np.nan, narrow), mode="promise_in_bounds")
