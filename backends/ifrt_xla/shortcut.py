"""Sets up cpp/shortcut.cc, which checks arguments and calls jaxlib with no Python code of ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py import Program
from ifrt_py.backend import Shortcut
from ifrt_py.extend.helpers import append_memory_stats, copy_failure
from ifrt_xla import jaxlib_api, native, probes
from ifrt_xla.placement import Placement


def inputs_of(program: Program, placements: Sequence[Placement], skipped: int) -> list[Any]:
    """What the C++ knows of each argument after the `skipped` bound ones."""
    extension = native.extension()
    # Only an execution that ends inside its call gives a staging buffer back, as an output shows.
    can_stage = bool(program.outputs) and probes.is_tiny(program)
    donated, inputs = set(program.donated_inputs), []
    for index, placement in list(enumerate(placements))[skipped:]:
        inputs.append(one := extension.Input())
        one.placement, one.known, one.layout = placement, placement.known, placement.layout
        one.shape, one.dtype = placement.aval.shape, placement.aval.dtype
        one.can_stage = can_stage and index not in donated
    return inputs


def with_fields(**fields: Any) -> Shortcut:
    """The two steps of the C++ struct `Shortcut` with these fields."""
    shortcut = native.extension().Shortcut()
    fields |= {"copy": _copy, "host_type": np.ndarray, **jaxlib_api.for_native_code()}
    for name, value in fields.items():
        setattr(shortcut, name, value)
    return Shortcut(shortcut.admit, shortcut.run)


def _copy(placement: Placement, host: Any) -> Any:
    try:
        return placement.put(host)
    except Exception as cause:
        failure = copy_failure(jaxlib_api.error_class(cause), host, placement.sharding, cause)
        devices = placement.sharding.addressable_devices
        raise append_memory_stats(failure, devices, lambda d: d.memory_stats() or {}) from cause
