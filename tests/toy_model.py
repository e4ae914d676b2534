"""A tiny language model for engines, with a plain version to say what is right."""

import threading

import jax
import jax.numpy as jnp
import numpy as np

from gates import PATIENCE
from ifrt_py import serving

VOCABULARY, WIDTH, CONTEXT = 50, 8, 32
POISON = VOCABULARY - 1  # its embedding is NaN, and the model never chooses it
SIZES = {"slots": [1, 3], "context": [8, CONTEXT], "chunk": [4, 8]}
STATE = {
    "past": serving.Padded(["context", "slots", WIDTH], np.float32),
    "count": serving.Padded(["slots"], np.int32, fill=7),
}

_chance = np.random.default_rng(0)
WEIGHTS = {
    "embeddings": _chance.integers(-3, 4, (VOCABULARY, WIDTH)).astype("f4"),
    "output": _chance.integers(-3, 4, (WIDTH, VOCABULARY)).astype("f4"),
}
WEIGHTS["embeddings"][POISON] = np.nan


def _logits(weights, total, count):
    """Small whole numbers, so that no order of adding changes them."""
    scores = (total @ weights["output"] + count[..., None] * jnp.arange(VOCABULARY)) % 11
    return scores.at[..., POISON].add(-1000)


def prefill(weights, state, tokens, start, count, length):
    new = jnp.asarray(weights["embeddings"])[tokens][:, None]
    past = jax.lax.dynamic_update_slice_in_dim(state["past"], new, start, 0)
    state = {"past": past, "count": state["count"] + count}
    # A mask that multiplies, and so lets a stale NaN through.
    total = jnp.where(jnp.arange(length) < start + count, 1.0, 0.0) @ past[:length, 0]
    return _logits(weights, total, state["count"][0]), state


def step(weights, state, tokens, positions, length):
    rows = len(tokens)
    past = state["past"].at[positions, jnp.arange(rows)].set(weights["embeddings"][tokens])
    state = {"past": past, "count": state["count"].at[:rows].add(1)}
    mask = jnp.where(jnp.arange(length) <= positions[:, None], 1.0, 0.0)
    total = jnp.einsum("bk,kbd->bd", mask, past[:length, :rows])
    return _logits(weights, total, state["count"][:rows]), state


def logits(tokens):
    total = WEIGHTS["embeddings"][list(tokens)].sum(0) @ WEIGHTS["output"]
    scores = (total + (7 + len(tokens)) * np.arange(VOCABULARY)) % 11
    return np.where(np.arange(VOCABULARY) == POISON, -1000, scores)


def greedy(prompt, count, frequency_penalty=0, presence_penalty=0):
    tokens, counts = list(prompt), np.zeros(VOCABULARY)
    for _ in range(count):
        scores = logits(tokens) - counts * frequency_penalty - (counts > 0) * presence_penalty
        tokens.append(int(np.argmax(scores)))
        counts[tokens[-1]] += 1
    return tokens[len(prompt) :]


class Controls:
    """Holds or fails an engine's executions from inside them."""

    def __init__(self):
        self.seen, self._orders = [], {}

    def hold(self, kind, after=0):
        """Gives an event for when that execution is held, and one that lets it go on."""
        events = threading.Event(), threading.Event()
        self._orders[kind] = [after, events]
        return events

    def fail(self, kind, after=0):
        self._orders[kind] = [after, None]

    def watched(self, fn):
        def inside(size, logits):
            self.seen.append((fn.__name__, *map(int, size)))
            if (order := self._orders.get(fn.__name__)) is not None:
                order[0] -= 1
                if order[0] < 0:
                    if (events := self._orders.pop(fn.__name__)[1]) is None:
                        raise RuntimeError("asked to fail")
                    events[0].set()
                    assert events[1].wait(PATIENCE)
            return logits

        def with_callback(weights, state, tokens, *rest):
            logits, state = fn(weights, state, tokens, *rest)
            return jax.pure_callback(
                inside, logits, np.array([len(tokens), rest[-1]]), logits
            ), state

        return with_callback
