"""Values and times as people read them."""

import datetime
import json
import math

from ifrt_py import PROFILING_KEY, CustomOptions, OptionValue

ROUTE = "route"
"""The custom option that has the template of an HTTP request's path."""
GENERATED_COUNTER = "generate.tokens"
"""The counter that has the length of what a `generate` made."""


def option_text(value: object) -> str:
    """A custom option's value. A string stays exactly as it is."""
    return value if isinstance(value, str) else json.dumps(value)


def plain_key(key: object) -> OptionValue | None:
    """A key as it is recorded, where a NumPy scalar or an enum is the value that it stands for.

    It raises `InvalidArgumentError` for what could never be a key.
    """
    return None if key is None else CustomOptions({PROFILING_KEY: key})[PROFILING_KEY]


def identity(value: object) -> str:
    """Equal only for the same option value: unlike `==`, it tells `True`, `1` and `1.0` apart."""
    return repr(value)


def duration_text(nanoseconds: float) -> str:
    """A time with three figures and a fitting unit, or from two minutes on with two units.

    It rounds in integers, and halves upwards, so that the report's script can do exactly the same.
    """
    if nanoseconds < 0:
        return f"-{duration_text(-nanoseconds)}"
    if (ns := _rounded(int(2 * nanoseconds), 2)) < 1000:
        return f"{ns} ns"
    if (seconds := _rounded(ns, 10**9)) < 120:
        last_place = 10 ** (len(str(ns)) - 3)
        ns = _rounded(ns, last_place) * last_place
        thousands, more_digits = divmod(len(str(ns)) - 1, 3)
        return f"{ns / 1000**thousands:.{2 - more_digits}f} {('us', 'ms', 's')[thousands - 1]}"
    if seconds < 3600:
        return f"{seconds // 60} min {seconds % 60} s"
    if (minutes := _rounded(seconds, 60)) < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    hours = _rounded(minutes, 60)
    return f"{hours // 24} d {hours % 24} h"


def percent_text(part: float, whole: float = 1) -> str:
    """With one decimal. Halves go upwards, as in the report's script."""
    return f"{math.floor(1000 * part / (whole or 1) + 0.5) / 10:.1f}%"


def rate_text(per_second: float) -> str:
    """With three figures, or all of a whole number."""
    return f"{per_second:,.0f}" if per_second >= 99.95 else f"{per_second:.3g}"


def clock_text(epoch_ns: int) -> str:
    """A moment, to the millisecond."""
    moment = datetime.datetime.fromtimestamp(epoch_ns // 10**9, datetime.UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S}.{epoch_ns // 10**6 % 1000:03} UTC"


def counted(count: int, noun: str) -> str:
    """As "1 request" or "2,000 requests"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def foreign_ops_text(count: int) -> str:
    return (
        f"JAX ran {counted(count, 'more op')} outside ifrt-py, which the trace cannot attribute; "
        "call ifrt_xla.instrument() first, or use ifrt.jit"
    )


def _rounded(amount: int, unit: int) -> int:
    return (amount + unit // 2) // unit
