"""What devices say of their memory."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from ifrt_py.core.device import Device, device_label
from ifrt_py.core.errors import Error, ResourceExhaustedError

FIGURES = {"bytes_in_use": "in use", "peak_bytes_in_use": "at the peak", "bytes_limit": "in all"}

_Stats: TypeAlias = Callable[[Any], Mapping[str, int]]


def figures(device: Device, stats_of: _Stats) -> dict[str, int]:
    """Those of `FIGURES` that its platform knows."""
    stats = stats_of(device)
    return {name: int(stats[name]) for name in FIGURES if stats.get(name, -1) >= 0}


def append_memory_stats(error: Error, devices: Iterable[Device], stats_of: _Stats) -> Error:
    """Adds the devices' figures to the message of an error for lack of memory, and returns it."""
    for device in devices if isinstance(error, ResourceExhaustedError) else ():
        with contextlib.suppress(Exception):  # the error at hand matters more
            known = figures(device, stats_of).items()
            if said := ", ".join(
                f"{size / 2**20:,.0f} MiB {FIGURES[name]}" for name, size in known
            ):
                error.args = (f"{error} ({device_label(device)} has {said})",)
    return error
