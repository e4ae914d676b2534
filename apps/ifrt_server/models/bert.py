"""A BERT encoder, and what makes one vector of its output. A trace shows the named scopes."""

from typing import Any

import attrs
import jax
import jax.numpy as jnp

from ifrt_server.models.activations import ACTIVATIONS
from ifrt_server.models.pooling import POOLINGS

Params = dict[str, Any]

NORMALIZE = "normalize"


@attrs.frozen
class Bert:
    """What the weights do not say.

    Attributes:
        pooling: Names in `POOLINGS`, whose vectors are joined.
        after: The steps that follow. Each is `NORMALIZE`, or the activation of the next layer in
            `params["dense"]`.
        dimensions: How many of the last step's elements are kept.
    """

    heads: int
    epsilon: float
    activation: str
    pooling: tuple[str, ...]
    after: tuple[str, ...]
    dimensions: int

    def embed(self, params: Params, tokens: dict[str, Any]) -> Any:
        """A vector for each row of `tokens["ids"]`. `tokens["mask"]` is 0 on padding."""
        with jax.named_scope("embeddings"):
            ids, mask = tokens["ids"], tokens["mask"].astype(jnp.float32)
            table = params["embeddings"]
            x = table["word"][ids] + table["position"][: ids.shape[1]] + table["token_type"][0]
            x = self._layer_norm(table["norm"], x)
        for index, layer in enumerate(params["layers"]):
            with jax.named_scope(f"layer{index}"):
                x = self._layer(layer, x, mask)
        with jax.named_scope("pooling"):
            x = jnp.concatenate([POOLINGS[name](x, mask) for name in self.pooling], -1)
            layers = iter(params.get("dense", ()))
            for step in self.after:
                if step == NORMALIZE:
                    x /= jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
                else:
                    x = ACTIVATIONS[step](_dense(next(layers), "linear", x))
            return x[:, : self.dimensions]

    def _layer(self, layer: Params, x: Any, mask: Any) -> Any:
        with jax.named_scope("attention"):
            attended = self._attention(layer, x, mask)
        x = self._layer_norm(layer["attention_norm"], x + attended)
        with jax.named_scope("feed_forward"):
            fed = _dense(layer, "down", ACTIVATIONS[self.activation](_dense(layer, "up", x)))
        return self._layer_norm(layer["output_norm"], x + fed)

    def _attention(self, layer: Params, x: Any, mask: Any) -> Any:
        batch, length, width = x.shape
        query, key, value = (
            _dense(layer, name, x).reshape(batch, length, self.heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * (width // self.heads) ** -0.5
        weights = jax.nn.softmax(scores + (1 - mask[:, None, None, :]) * -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        return _dense(layer, "projection", mixed.reshape(x.shape))

    def _layer_norm(self, norm: Params, x: Any) -> Any:
        with jax.named_scope("layer_norm"):
            centred = x - x.mean(-1, keepdims=True)
            scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + self.epsilon)
            return centred * scale * jnp.asarray(norm["weight"]) + jnp.asarray(norm["bias"])


def _dense(layer: Params, name: str, x: Any) -> Any:
    with jax.named_scope(name):
        # A GPU would otherwise round the factors to TensorFloat-32.
        product = jnp.matmul(x, layer[name]["weight"], precision="highest")
        return product + jnp.asarray(layer[name]["bias"])
