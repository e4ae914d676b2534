"""Values and times as people read them."""

import datetime
import json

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
    """A time with three figures and a fitting unit."""
    for scale, unit in ((1e9, "s"), (1e6, "ms"), (1e3, "us")):
        if abs(scaled := nanoseconds / scale) >= 0.9995:
            decimals = 0 if abs(scaled) >= 99.95 else 1 if abs(scaled) >= 9.995 else 2
            return f"{scaled:.{decimals}f} {unit}"
    return f"{nanoseconds:.0f} ns"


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
