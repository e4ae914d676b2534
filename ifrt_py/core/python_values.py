"""The inputs of ONNX that are not numbers: strings, sequences, maps and optional values.

A sequence is a row of objects, and a map or an optional value is an array of one object.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ifrt_py.core import arguments
from ifrt_py.core.array import ArraySpec, HostArray
from ifrt_py.core.errors import InvalidArgumentError


def as_array(value: Any, spec: ArraySpec) -> HostArray:
    """A copy of `value` with the dtype of `spec`. Errors are predicates about the argument."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if spec.dtype.kind == "T":
        return _strings(value, kind, spec)
    value = np.asarray(value).tolist() if kind == "O" else value
    if not spec.shape:
        return np.fromiter([_copied(value)], object).reshape(())
    if not isinstance(value, list | tuple):
        raise InvalidArgumentError(f"should be a list of arrays, got {type(value).__name__}")
    return np.fromiter(map(_copied, value), object)


def _strings(value: Any, kind: str | None, spec: ArraySpec) -> HostArray:
    if kind not in (None, "O", "T", "U"):
        raise InvalidArgumentError(f"should be {spec}, got {value.dtype}")
    # As objects, because NumPy would make text of numbers, bytes and missing values.
    given = value if kind is None else arguments.from_host(value, spec)
    with contextlib.suppress(TypeError, ValueError):  # uneven rows, or half of a surrogate pair
        objects = np.array(given, object)
        if all(isinstance(each, str) for each in objects.flat):
            return objects.astype(spec.dtype)
    got = f"a {type(value).__name__} that is not all text"
    raise InvalidArgumentError(f"should be {spec}, got {got}")


def _copied(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return list(map(_copied, part))
    if isinstance(part, Mapping | None):
        return None if part is None else dict(part)
    array = arguments.from_host(part, "an array")
    return array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array.copy()
