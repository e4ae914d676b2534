"""What is known of an element, in 64 bits: its number, or a hash of how it was computed.

A number is a float64. A symbol is a NaN whose payload is the hash, so one NumPy array holds both,
and moving elements about needs no code of ours.
"""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Terms: TypeAlias = npt.NDArray[np.uint64]
Flags: TypeAlias = npt.NDArray[np.bool_]

NAN = np.uint64(0xFFF8 << 48)
"""The number NaN, which differs from every symbol in its sign."""
ZERO = np.uint64(0)

MASKED = np.uint64(1 << 50)
"""Marks a symbol that a mask has pushed far below any score."""
NOT_NEGATIVE = np.uint64(1 << 49)
FLOORED = np.uint64(1 << 48)
"""Marks a maximum that took in a mild mask. That is harmless only as the shift of a softmax."""
MASK_VALUE = -9984.0
"""The mildest that masks add to a score: BERT's -10,000, as bfloat16 rounds it."""
FAR = 0.99e9
"""A number past this stands for infinity. 1e9 does, however it is rounded."""

_SYMBOL = np.uint64(0x7FF8 << 48)
_SIGN = np.uint64(1 << 63)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF, _SPARE, _PAYLOAD, _ONE = map(np.uint64, (32, 16, 51, 1))


def of_numbers(array: Any) -> Terms:
    """An integer that a float64 cannot hold becomes a symbol."""
    given = np.asarray(array)
    floats = np.asarray(given.astype(np.float64) + 0.0)  # which has no -0.0
    own = np.where(floats != floats, NAN, floats.view(np.uint64))
    if given.dtype.kind in "iu" and given.itemsize == 8 and (is_huge := abs(floats) >= 2**53).any():
        return np.where(is_huge, symbol("integer", given.astype(np.uint64)), own)
    return own


def numbers(terms: Terms) -> npt.NDArray[np.float64]:
    """Symbols read as NaN, so every comparison with one is false."""
    return terms.view(np.float64)


def is_symbol(terms: Terms) -> Flags:
    return np.asarray(terms >> _PAYLOAD == _SYMBOL >> _PAYLOAD)


def has_mark(terms: Terms, mark: np.uint64) -> Flags:
    return np.asarray(terms & (mark | _SIGN | _SYMBOL) == mark | _SYMBOL)


def is_masked(terms: Terms) -> Flags:
    return has_mark(terms, MASKED) | (numbers(terms) <= MASK_VALUE)


def hashed(label: object, *parts: Any) -> Terms:
    """Odd hashes, which can be added and multiplied to hash a collection in any order."""
    total: Any = np.uint64(hash(label if type(label) is str else repr(label)) % 2**64)
    for part in parts:
        total = (total ^ part) * _ODD
        total ^= total >> _HALF
    return np.asarray(total * _ODD | _ONE)


def symbol(label: object, *parts: Any) -> Terms:
    """The result of the operation `label` on `parts`, element by element."""
    return np.asarray(hashed(label, *parts) >> _SPARE | _SYMBOL)


def at(terms: Terms, positions: Any) -> Terms:
    """The elements at `positions` of the runs of elements that `terms` stand for."""
    moved = symbol("at", terms, np.asarray(positions).astype(np.uint64))
    return np.where(is_symbol(terms) & (positions != 0), moved, terms)


def positions(size: int, axis: int, rank: int) -> Terms:
    """0 to `size` along one axis."""
    return np.arange(size, dtype=np.uint64).reshape([-1 if a == axis else 1 for a in range(rank)])
