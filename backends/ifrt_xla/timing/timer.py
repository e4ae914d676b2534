"""The one interface to a platform's own times, and the CPU's, whose probes are in the code."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ifrt_py import CustomOptions
from ifrt_py.backend import Launch, Probe
from ifrt_py.extend.helpers import has_one_stream
from ifrt_xla import jaxlib_api, native

_Result = TypeVar("_Result")


class Stopwatch(Probe, Protocol):
    """The measurement of one execution."""

    def stop(self) -> None:
        """Called as soon as the launch has returned or raised."""


class Timer(Protocol):
    """Times the executions of one jaxlib client."""

    def prepare(self, devices: Sequence[Any]) -> None:
        """Called when executions on these devices gain an observer. It may take a while."""

    def start(self, devices: Sequence[Any], run: Probe | None, run_id: int) -> Stopwatch | None:
        """Called just before a launch. None leaves it to be estimated.

        `run` is the launch's entry in the table that kernels read, if it has one.
        """


class ProbeTimer:
    """The probes stamp their times on an entry of that table."""

    def prepare(self, devices: Sequence[Any]) -> None:
        pass

    def start(self, devices: Sequence[Any], run: Any, run_id: int) -> Any:
        return run or new_run(devices, run_id, None)


def new_run(devices: Sequence[Any], run_id: int, options: CustomOptions | None) -> Any:
    return native.extension().new_run(run_id, ordinals(devices), options)


def ordinals(devices: Sequence[Any]) -> tuple[int, ...]:
    """How a run tells its devices apart. It needs none for one."""
    return tuple(map(jaxlib_api.ordinal, devices)) if len(devices) > 1 else ()


def timed_launch(
    timer: Timer | None,
    launch: Launch,
    devices: Sequence[Any],
    run_id: int,
    execute: Callable[[], _Result],
    *,
    has_kernels: bool,
) -> _Result:
    """Calls `execute`, with the launch's options in the table if it `has_kernels`."""
    run = None
    if has_kernels and native.extension() is not None:
        launch.probe = run = new_run(devices, run_id, launch.custom_options)
    if not launch.observed:
        return execute()
    if timer is None or (stopwatch := timer.start(devices, run, run_id)) is None:
        if has_one_stream(devices):
            launch.mark_queued()  # whatever blocks the launch from here on is the device's work
        return execute()
    launch.probe = stopwatch
    try:
        return execute()
    finally:
        stopwatch.stop()
