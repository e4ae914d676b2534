"""Chooses each row's next token on the device, from that row's logits and seed alone."""

from typing import Any

import jax
import jax.numpy as jnp

_COLDEST = 1e-6


def next_tokens(logits: Any, positions: Any, seeds: Any, settings: Any, made: Any = None) -> Any:
    """For each row a token, or -1 if its logits have a NaN.

    `positions` are those of the new tokens, and `settings` has each row's `SamplingSettings`.
    `made` has the tokens that each row has generated so far, among any number of -1.
    """

    def choose(row: Any) -> Any:
        given, position, seed, (temperature, top_p, top_k, frequency, presence), made = row
        logits = given
        if made is not None:
            logits = jax.lax.cond(
                (frequency != 0) | (presence != 0),
                lambda: _penalized(given, made, frequency, presence),
                lambda: given,
            )
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.lax.cond(
            temperature > 0,
            lambda: _sampled(logits, key, temperature, top_p, top_k),
            lambda: _best(logits),
        )

    # Row by row, so that a greedy row pays nothing for a neighbour that samples.
    with jax.named_scope("sampling"):
        rows = logits.astype(jnp.float32), positions, seeds, tuple(settings.T), made
        return jax.lax.map(choose, rows)


def _penalized(logits: Any, made: Any, frequency: Any, presence: Any) -> Any:
    counts = jnp.zeros_like(logits).at[jnp.maximum(made, 0)].add((made >= 0).astype(logits.dtype))
    return logits - counts * frequency - jnp.where(counts > 0, presence, 0)


def _best(scores: Any) -> Any:
    """As `argmax`, which is several times slower on a CPU and would hide a NaN."""
    tokens = jnp.arange(len(scores), dtype=jnp.int32)
    first = jnp.where(scores == scores.max(), tokens, len(scores)).min()
    return jnp.where(jnp.isnan(scores).any(), -1, first)


def _sampled(logits: Any, key: Any, temperature: Any, top_p: Any, top_k: Any) -> Any:
    """The best after Gumbel noise. Rounding can change that only between two that nearly tie."""
    scores = (logits - logits.max()) / jnp.maximum(temperature, _COLDEST)
    odds = jnp.exp(scores)
    none = jnp.float32(0)
    by_count = jax.lax.cond(top_k > 0, lambda: _highest_bar(odds, none + 1, top_k), lambda: none)

    def by_share() -> Any:
        left = jnp.where(odds >= by_count, odds, 0)
        return _highest_bar(odds, left, top_p * left.sum())

    least = jax.lax.cond(top_p < 1, by_share, lambda: by_count)
    noise = jax.random.gumbel(key, scores.shape, jnp.float32)
    return _best(jnp.where(odds < least, -jnp.inf, scores + noise))


def _highest_bar(odds: Any, weights: Any, wanted: Any) -> Any:
    """That which leaves tokens whose weights add up to `wanted`. Found bit by bit, with no sort."""

    def with_bit(index: Any, bits: Any) -> Any:
        higher = bits | jnp.int32(1 << 29) >> index
        bar = jax.lax.bitcast_convert_type(higher, jnp.float32)
        kept = jnp.where(odds >= bar, weights, 0).sum()
        return jnp.where((kept >= wanted) & (bar <= 1), higher, bits)

    bits = jax.lax.fori_loop(jnp.int32(0), jnp.int32(30), with_bit, jnp.int32(0))
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
