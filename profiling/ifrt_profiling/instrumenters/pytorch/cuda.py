"""Times a call whose kernels go on after it has returned, by events on the current stream."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ifrt_py.backend import Timing
from ifrt_py.extend import CURRENT_CALL, Shapes
from ifrt_py.extend.cuda_driver import Driver
from ifrt_py.extend.cuda_timer import CudaStopwatch, CudaTimer
from ifrt_py.extend.library import LibraryCode, Place

MAX_STREAMS = 1024
_POLL_SECONDS = 0.001


class _Stream(NamedTuple):
    """Each device's default stream has the handle 0."""

    device: int
    handle: int


_TIMER = CudaTimer(functools.cache(Driver), lambda stream: stream.handle)
_prepared: set[_Stream] = set()


class _Completion(NamedTuple):
    """It polls, as waiting for an event would spin on a core."""

    stopwatch: CudaStopwatch

    def block_until_ready(self) -> None:
        while not self.stopwatch.has_ended:
            time.sleep(_POLL_SECONDS)


def call(
    code: LibraryCode,
    place: Place,
    shapes: Shapes,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """As `code.call`. Where there are no events, the record has the call's time as an estimate."""
    if place[0] == "gpu" and torch.cuda.is_current_stream_capturing():
        return function(*args, **kwargs)  # nothing runs now, and our events would join the graph
    return code.call(shapes, _timed, (place, function, args, kwargs))


def _timed(place: Place, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    launch: Any = CURRENT_CALL.launch
    if launch is None or not launch.observed:
        return function(*args, **kwargs)
    stopwatch = _start(place[1]) if place[0] == "gpu" else None
    began = launch.started_ns
    try:
        result = function(*args, **kwargs)
    finally:
        if stopwatch is not None:
            stopwatch.stop()
    if stopwatch is None or launch.started_ns != began:  # the events would enclose a compile
        launch.finish(None, Timing(launch.started_ns, time.monotonic_ns(), is_estimate=True))
    else:
        launch.probe, launch.completion = stopwatch, _Completion(stopwatch)
    return result


def _start(device: int) -> CudaStopwatch | None:
    current = torch.cuda.current_stream(device)
    if (stream := _Stream(device, current.cuda_stream)) not in _prepared:
        if len(_prepared) >= MAX_STREAMS:
            return None
        with torch.cuda.device(device):
            current.query()  # which gives this thread the context that the default stream is of
            _TIMER.prepare([stream])
        _prepared.add(stream)
    return _TIMER.start([stream], None, 0)
