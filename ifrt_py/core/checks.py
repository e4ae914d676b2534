"""Checks of the numbers that callers pass."""

import math
import numbers
import threading
from typing import Any

import numpy as np

from ifrt_py.core.errors import InvalidArgumentError


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`."""
    is_int = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if is_int and low <= int(value) <= high:
        return int(value)
    wanted = f"at least {low}" if is_int else "an int"
    if high < math.inf:
        wanted = f"an int from {low} to {high}"
    raise InvalidArgumentError(f"{name} should be {wanted}, got {value!r}")


def flag(name: str, value: Any) -> bool:
    """`value`, if it is a bool. Text such as "no" would count as true."""
    if not isinstance(value, bool):
        raise InvalidArgumentError(f"{name} should be True or False, got {value!r}")
    return value


def seconds(name: str, value: Any) -> float:
    """`value` as a time that a lock can wait for. A time in the past is 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value != value:
        raise InvalidArgumentError(f"{name} should be a number of seconds, got {value!r}")
    return min(max(float(value), 0.0), threading.TIMEOUT_MAX / 2)
