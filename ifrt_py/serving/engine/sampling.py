"""Chooses each row's next token on the device, from that row's logits and seed alone.

Every step and prefill has a copy of this, so it is written to compile into few kernels.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_COLDEST = 1e-6
_BITS = 30  # of a float32 from 0 to 1
_BLOCK, _MOST = 32, np.int32(2**31 - 1)


def next_tokens(logits: Any, positions: Any, seeds: Any, settings: Any, made: Any = None) -> Any:
    """For each row a token, or -1 if its logits have a NaN.

    `positions` are those of the new tokens, and `settings` has each row's `SamplingSettings`.
    `made` has the tokens that each row has generated so far, among any number of -1.
    """

    def with_row(row: Any, scores: Any) -> Any:
        own, (temperature, top_p, top_k, frequency, presence) = scores[row], settings[row]
        if made is not None:
            own = _penalized(own, made[row], frequency, presence)
        noise = _noise(seeds[row], positions[row], len(own))
        own = jnp.where(temperature > 0, _kept(own, temperature, top_p, top_k) + noise, own)
        return lax.dynamic_update_index_in_dim(scores, own, row, 0)

    with jax.named_scope("sampling"):
        # The rows after the last that samples or has a penalty take no time here.
        is_changed = (settings[:, 0] > 0) | (settings[:, 3:] != 0).any(1)
        end = jnp.where(is_changed, np.arange(len(logits), dtype=np.int32) + 1, 0).max()
        return _best(lax.fori_loop(np.int32(0), end, with_row, logits.astype(jnp.float32)))


def _penalized(logits: Any, made: Any, frequency: Any, presence: Any) -> Any:
    counts = jnp.zeros_like(logits).at[jnp.maximum(made, 0)].add((made >= 0).astype(logits.dtype))
    return logits - counts * frequency - jnp.where(counts > 0, presence, 0)


def _best(scores: Any) -> Any:
    """As `argmax` of each row, which by itself is many times slower on a CPU and hides a NaN."""
    padded = jnp.pad(scores, [(0, 0), (0, -scores.shape[1] % _BLOCK)], constant_values=-np.inf)
    blocks = padded.reshape(len(scores), -1, _BLOCK)
    # Floats compare as these integers do, which XLA reduces faster. NaN comes first.
    bits = lax.bitcast_convert_type(blocks, jnp.int32)
    ranks = jnp.where(jnp.isnan(blocks), _MOST, bits ^ (bits >> 31 & _MOST))
    block = lax.argmax(ranks.max(2), 1, jnp.int32)
    best = jax.vmap(lambda own, index: own[index])(blocks, block)
    return jnp.where(jnp.isnan(best).any(1), -1, block * _BLOCK + lax.argmax(best, 1, jnp.int32))


def _kept(logits: Any, temperature: Any, top_p: Any, top_k: Any) -> Any:
    """The logarithms of the odds, or -inf for the tokens that `top_k` and then `top_p` leave out.

    Each finds the highest bar above which enough odds are left, bit by bit and with no sort.
    """
    scores = (logits - logits.max()) / jnp.maximum(temperature, _COLDEST)
    odds = jnp.exp(scores)

    def left(bar: Any, *, is_count: Any) -> Any:
        return jnp.where(odds >= bar, jnp.where(is_count, 1, odds), 0).sum()

    def search(turn: Any, least: Any) -> Any:
        is_count = turn == 0
        wanted = jnp.where(is_count, top_k, top_p * left(least, is_count=False))

        def with_bit(index: Any, bits: Any) -> Any:
            higher = bits | jnp.int32(1 << _BITS - 1) >> index
            bar = lax.bitcast_convert_type(higher, jnp.float32)
            is_enough = left(jnp.maximum(bar, least), is_count=is_count) >= wanted
            return jnp.where(is_enough & (bar <= 1), higher, bits)

        bits = lax.fori_loop(np.int32(0), np.int32(_BITS), with_bit, np.int32(0))
        return jnp.maximum(lax.bitcast_convert_type(bits, jnp.float32), least)

    first = (top_k == 0).astype(jnp.int32)
    end = jnp.where(temperature > 0, 1 + (top_p < 1).astype(jnp.int32), 0)
    return jnp.where(odds < lax.fori_loop(first, end, search, np.float32(0)), -jnp.inf, scores)


def _noise(seed: Any, position: Any, count: int) -> Any:
    """Gumbel's: the best score after it is a sample, which rounding changes only at a near tie.

    JAX's own generator would take most of the time to sample, and to compile.
    """
    key = _mixed(_mixed(seed[0] + position.astype(jnp.uint32)) ^ seed[1])
    other = _mixed(_mixed(key + seed[0]) ^ position.astype(jnp.uint32))
    bits = _mixed(_mixed(jnp.arange(count, dtype=jnp.uint32) ^ key) + other)
    return -jnp.log(-jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23))


def _mixed(word: Any) -> Any:
    """A permutation in which each bit changes half of all. The numbers are MurmurHash3's."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
