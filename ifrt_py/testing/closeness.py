"""When two arrays count as the same result."""

from typing import Any

import ml_dtypes
import numpy as np

from ifrt_py.core.array import HostArray

_TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is a float or a complex type, the narrow ones included."""
    return "float" in dtype.name or dtype.kind == "c"


def widest(x: HostArray) -> HostArray:
    """`x` as float64 or complex128, if it is inexact."""
    if not is_inexact(x.dtype):
        return x
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def tolerance(dtype: np.dtype[Any]) -> float:
    """The relative and absolute error that one op may make in `dtype`."""
    if not is_inexact(dtype):
        return 0.0
    limits = ml_dtypes.finfo(dtype)
    return _TOLERANCES.get(limits.dtype.name, 2 * float(limits.eps))


def mismatch(actual: HostArray, expected: HostArray, allowed: float) -> str | None:
    """How `actual` differs from `expected` by more than `allowed`, if it does. NaN equals NaN."""
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    if np.array_equal(actual, expected):  # Far quicker than what follows, on large arrays.
        return None
    if is_inexact(expected.dtype):
        with np.errstate(all="ignore"):
            same = np.isclose(widest(actual), widest(expected), allowed, allowed, equal_nan=True)
    else:
        same = actual == expected
    wrong = np.argwhere(~np.asarray(same))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"differs in {len(wrong)} of {actual.size} elements, first at {list(first)}: "
        f"{actual[first]!s} against {expected[first]!s}"
    )
