"""Chooses each row's next token on the device, from that row's logits and seed alone."""

from typing import Any

import jax
import jax.numpy as jnp

_COLDEST = 1e-6


def next_tokens(logits: Any, positions: Any, seeds: Any, settings: Any) -> Any:
    """For each row a token, or -1 if its logits have a NaN.

    `settings` has its temperature and its top_p. `positions` are those of the new tokens.
    """

    def choose(row: Any) -> Any:
        logits, position, seed, (temperature, top_p) = row
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.lax.cond(
            temperature > 0,
            lambda: _sampled(logits, key, temperature, top_p),
            lambda: _best(logits),
        )

    # Row by row, so that a greedy row pays nothing for a neighbour that samples.
    with jax.named_scope("sampling"):
        rows = logits.astype(jnp.float32), positions, seeds, tuple(settings.T)
        return jax.lax.map(choose, rows)


def _best(scores: Any) -> Any:
    """As `argmax`, which is several times slower on a CPU and would hide a NaN."""
    tokens = jnp.arange(len(scores), dtype=jnp.int32)
    first = jnp.where(scores == scores.max(), tokens, len(scores)).min()
    return jnp.where(jnp.isnan(scores).any(), -1, first)


def _sampled(logits: Any, key: Any, temperature: Any, top_p: Any) -> Any:
    """The best after Gumbel noise. Rounding can change that only between two that nearly tie."""
    scores = (logits - logits.max()) / jnp.maximum(temperature, _COLDEST)
    odds = jnp.exp(scores)
    least = jax.lax.cond(top_p < 1, lambda: _least_kept(odds, top_p), lambda: jnp.float32(0))
    noise = jax.random.gumbel(key, scores.shape, jnp.float32)
    return _best(jnp.where(odds < least, -jnp.inf, scores + noise))


def _least_kept(odds: Any, top_p: Any) -> Any:
    """The highest bar that leaves `top_p` of the odds. It is found bit by bit, with no sort."""
    wanted = top_p * odds.sum()

    def with_bit(index: Any, bits: Any) -> Any:
        higher = bits | jnp.int32(1 << 29) >> index
        bar = jax.lax.bitcast_convert_type(higher, jnp.float32)
        kept = jnp.where(odds >= bar, odds, 0).sum()
        return jnp.where((kept >= wanted) & (bar <= 1), higher, bits)

    bits = jax.lax.fori_loop(jnp.int32(0), jnp.int32(30), with_bit, jnp.int32(0))
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
