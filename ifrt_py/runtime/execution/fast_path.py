"""Sets up cpp/dispatch.cc, which makes the common calls with no Python code of ours."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ifrt_py.backend import Shortcut
from ifrt_py.core import native
from ifrt_py.core.ambient import AMBIENT, with_ambient
from ifrt_py.core.array import ArraySpec
from ifrt_py.runtime.execution.dispatcher import Dispatcher
from ifrt_py.runtime.execution.in_flight import MAX_LANES
from ifrt_py.runtime.execution.launcher import Launcher
from ifrt_py.runtime.execution.state import Stage
from ifrt_py.runtime.ids import IDS
from ifrt_py.runtime.request import REQUEST

if (_extension := native.extension()) is not None:
    _extension.use_runtime(
        stages=tuple(Stage),
        ambient=AMBIENT,
        current_request=REQUEST,
        with_ambient=with_ambient,
        ids=IDS,
        host_type=np.ndarray,
        to_array=np.array,
        max_lanes=MAX_LANES,
    )


def of(dispatcher: Dispatcher, is_flat: bool, unflatten: Callable[..., Any]) -> Any:
    """A `FastPath`, or None if every call has to go through `Launcher.launch`.

    `is_flat` says that each argument of the original function is a single array.
    """
    arguments = dispatcher.arguments
    executable, bound = arguments.executable, arguments.bound
    # A bound array that the program donates has to be copied for each call.
    copies_bound = any(index < len(bound) for index in executable.program.donated_inputs)
    # Only `Dispatcher` keeps the arguments' buffers from being freed during the run.
    if _extension is None or copies_bound or dispatcher.backend.frees_buffers:
        return None
    steps = executable.shortcut(bound)
    if steps is None:
        return None
    path = _path(dispatcher)
    path.admit, path.run, path.reads_options = Shortcut(*steps)
    path.scalars = tuple(map(_scalar_ranges, arguments.specs))
    path.donatable, path.bound_ids = arguments.donatable, arguments.bound_ids
    path.is_flat, path.unflatten = is_flat, unflatten
    return path


def of_foreign(launcher: Launcher, run: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a tuple of inputs that have been checked. Gives the outputs, or None if it cannot."""
    path = _path(launcher)
    path.run = run
    return path.launch  # type: ignore[no-any-return]


def _path(launcher: Launcher) -> Any:
    assert _extension is not None
    path = _extension.FastPath()
    path.launcher, path.info, path.lanes = launcher, launcher.info, launcher.lanes
    path.client, path.settings = launcher.client, launcher.client.settings
    path.input_shapes = launcher.input_shapes
    return path


def _scalar_ranges(spec: ArraySpec) -> dict[type, tuple[Any, Any, Any, Any]] | None:
    """For each type of number that is sure to fit the input: its dtype, the least and the
    greatest value, and the least magnitude of a float that is not zero.
    """
    dtype = spec.dtype
    if spec.shape or dtype.isbuiltin != 1 or dtype.kind == "O":
        return None
    ranges: dict[type, tuple[Any, Any, Any]] = {dtype.type: (None, None, None)}
    if dtype.kind == "b":
        ranges[bool] = (None, None, None)
    elif dtype.kind in "iu":
        ranges[int] = (np.iinfo(dtype).min, np.iinfo(dtype).max, None)
    else:
        info = np.finfo(dtype)
        ranges[int] = (-(2 << info.nmant), 2 << info.nmant, None)
        ranges[float] = (float(info.min), float(info.max), float(info.smallest_subnormal))
    return {number: (dtype, *bounds) for number, bounds in ranges.items()}
