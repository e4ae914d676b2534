"""A decoder at distilgpt2's sizes whose layers are no loop, so that they share GPU kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import ifrt_py as ifrt

HEAD_SIZE = 64


def scoped(fn):
    return jax.named_scope(fn.__name__)(fn)


def prefill(params, ids, count, *, capacity):
    """Reads a prompt of `count` tokens, padded at its end. Gives the arguments of `decode`."""
    hidden, cache = transform(params, ids[None], 0, empty_cache(params, capacity))
    return greedy(params, hidden[0, count - 1]), count, cache


def decode(params, token, position, cache):
    """Reads one token, and gives the arguments of the next step. Donate the cache."""
    hidden, cache = transform(params, token[None, None], position, cache)
    return greedy(params, hidden[0, 0]), position + 1, cache


def empty_cache(params, capacity):
    """The cache of one conversation of up to `capacity` tokens."""
    shape = (1, params["token"].shape[1] // HEAD_SIZE, capacity, HEAD_SIZE)
    return [{"key": jnp.zeros(shape), "value": jnp.zeros(shape)} for _ in params["layers"]]


def transform(params, ids, start, cache):
    positions = start + jnp.arange(ids.shape[1])
    with jax.named_scope("embeddings"):
        x = jnp.asarray(params["token"])[ids] + jnp.asarray(params["position"])[positions]
    updated = []
    for index, layer in enumerate(params["layers"]):
        with jax.named_scope(f"layer{index}"):
            normed = layer_norm(layer["attention_norm"], x)
            mixed, seen = attention(layer, normed, positions, cache[index] if cache else None)
            x = x + mixed
            x = x + feed_forward(layer, layer_norm(layer["feed_forward_norm"], x))
            updated.append(seen)
    return x, updated


@scoped
def attention(layer, x, positions, past):
    batch, length, _ = x.shape
    heads = dense(layer, "query_key_value", x).reshape(batch, length, 3, -1, HEAD_SIZE)
    query, key, value = heads.transpose(2, 0, 3, 1, 4)
    if past is not None:
        key = jax.lax.dynamic_update_slice_in_dim(past["key"], key, positions[0], axis=2)
        value = jax.lax.dynamic_update_slice_in_dim(past["value"], value, positions[0], axis=2)
    scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, precision="highest") * HEAD_SIZE**-0.5
    # This hides a prompt's padding too: each step overwrites a place before it can be seen.
    visible = jnp.arange(key.shape[2]) <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e9))
    mixed = jnp.einsum("bhqk,bhkd->bqhd", weights, value, precision="highest")
    return dense(layer, "projection", mixed.reshape(x.shape)), {"key": key, "value": value}


@scoped
def feed_forward(layer, x):
    return dense(layer, "down", jax.nn.gelu(dense(layer, "up", x), approximate=True))


@scoped
def logits(params, hidden):
    normed = layer_norm(params["final_norm"], hidden)
    return jnp.einsum("...d,vd->...v", normed, params["token"], precision="highest")


def greedy(params, hidden):
    return jnp.argmax(logits(params, hidden)).astype(jnp.int32)


def dense(layer, name, x):
    with jax.named_scope(name):
        return jnp.matmul(x, layer[name]["weight"], precision="highest") + layer[name]["bias"]


@scoped
def layer_norm(norm, x):
    standard = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
    return standard * norm["weight"] + norm["bias"]


def program(step):
    def pair(*shape):
        return {
            "weight": jax.ShapeDtypeStruct(shape, "f4"),
            "bias": jax.ShapeDtypeStruct(shape[-1:], "f4"),
        }

    sizes = {
        "query_key_value": (768, 2304),
        "projection": (768, 768),
        "up": (768, 3072),
        "down": (3072, 768),
    }
    layer = {name: pair(*size) for name, size in sizes.items()}
    layer |= dict.fromkeys(("attention_norm", "feed_forward_norm"), pair(768))
    params = {"token": pair(50257, 768)["weight"], "position": pair(1024, 768)["weight"]}
    params |= {"layers": [layer] * 6, "final_norm": pair(768)}
    if step == "prefill":
        return ifrt.Program.from_jax(
            functools.partial(prefill, capacity=256), params, np.ones(16, np.int32), np.int32(1)
        )
    cache = jax.eval_shape(lambda: empty_cache(params, 256))
    return ifrt.Program.from_jax(decode, params, np.int32(1), np.int32(1), cache, donate_argnums=3)
