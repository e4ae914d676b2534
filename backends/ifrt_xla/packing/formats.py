"""The formats of a packed weight's numbers. cpp/packed/formats.h reads them."""

import enum
import math
from typing import Any

import ml_dtypes
import numpy as np

GROUP = 64
"""In int8, so many terms of a column's sum share a scale."""


class Format(enum.IntEnum):
    """As in work.h. With the last two, the kernel rounds the other factor to the same type."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    BOTH_BFLOAT16 = 3
    BOTH_INT8 = 4

    def words(self, depth: int) -> int:
        """How many of 32 bits a column takes."""
        if self is Format.BOTH_INT8:
            return math.ceil(depth / GROUP) * (GROUP // 4 + 1)
        return depth if self is Format.FLOAT32 else math.ceil(depth / 2)

    @property
    def piece(self) -> np.dtype[Any]:
        """A line of a panel has one of these for each column in turn."""
        return np.dtype(np.uint16 if self is Format.FLOAT16 else np.uint32)

    def encode(self, columns: Any) -> Any:
        """For a row of terms for each column, a row of its pieces."""
        count = len(columns)
        if self is Format.BOTH_INT8:
            groups = _padded(columns, np.float32, GROUP).reshape(count, -1, GROUP)
            return _quantized(groups).reshape(count, -1)
        return _padded(columns, _NUMBERS[self], 1 if self is Format.FLOAT32 else 2).view(self.piece)

    def decode(self, pieces: Any, depth: int) -> Any:
        """The inverse of `encode`, up to its rounding."""
        if self is not Format.BOTH_INT8:
            return np.ascontiguousarray(pieces).view(_NUMBERS[self])[:, :depth]
        groups = np.ascontiguousarray(pieces).reshape(len(pieces), -1, GROUP // 4 + 1)
        whole = groups.view(np.uint8)[..., :GROUP].astype(np.float32) - 128
        return (whole * groups.view(np.float32)[..., -1:]).reshape(len(pieces), -1)[:, :depth]


AS_STORED = {"f32": Format.FLOAT32, "bf16": Format.BFLOAT16, "f16": Format.FLOAT16}
"""By a weight's element type."""
NARROWER = {"bfloat16": Format.BOTH_BFLOAT16, "int8": Format.BOTH_INT8}
"""By the value of `pack`."""

_NUMBERS: dict[Format, Any] = {
    Format.FLOAT32: np.float32,
    Format.BFLOAT16: ml_dtypes.bfloat16,
    Format.FLOAT16: np.float16,
    Format.BOTH_BFLOAT16: ml_dtypes.bfloat16,
}


def is_all_bfloat16(array: Any) -> bool:
    """Whether the lower half of each float32 is zero, as in a widened checkpoint."""
    pieces = np.nditer(array.view(np.uint32), ["external_loop", "buffered"], buffersize=2**16)
    return not any(np.bitwise_or.reduce(piece) & 0xFFFF for piece in pieces)


def _padded(columns: Any, dtype: Any, multiple: int) -> Any:
    padded = np.zeros((len(columns), math.ceil(columns.shape[1] / multiple) * multiple), dtype)
    with np.errstate(all="ignore"):
        padded[:, : columns.shape[1]] = columns
    return padded


def _quantized(groups: Any) -> Any:
    """Each group's terms plus 128, and then its scale. That is NaN if a term is not finite."""
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    is_usable = np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)
    whole = np.rint(np.divide(groups, scales, out=np.zeros_like(groups), where=is_usable))
    scales[np.isinf(scales)] = np.nan
    terms = (whole + 128).astype(np.uint8)
    return np.concatenate([terms.view(np.uint32), scales.view(np.uint32)], -1)
