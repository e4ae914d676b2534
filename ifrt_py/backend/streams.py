"""Streams for an executable whose `run` is synchronous."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from ifrt_py.backend.buffer_array import BufferArray, BufferSlot
from ifrt_py.backend.launch import Launch
from ifrt_py.backend.outputs import check_outputs, read_only
from ifrt_py.core.device import Device
from ifrt_py.core.errors import Error
from ifrt_py.core.program import Program
from ifrt_py.system import reentry
from ifrt_py.system.workers import Workers

STREAMS = Workers("ifrt-stream")


class Synchronous(Protocol):
    """What streams use of an `Executable`."""

    program: Program
    devices: tuple[Device, ...]
    inline: bool
    cancellable: bool

    def run(self, args: Sequence[Any], launch: Launch) -> Sequence[Any]: ...

    def is_short(self, args: Sequence[Any]) -> bool: ...

    def pending_outputs(self, launch: Launch) -> list[BufferArray]: ...


def launch_on_stream(
    executable: Synchronous, args: Sequence[BufferArray], launch: Launch
) -> list[BufferArray]:
    """Queues `executable.run` behind this thread's earlier calls, and gives its future outputs."""
    inputs, outputs = [arg.live_slot() for arg in args], executable.pending_outputs(launch)
    lane: Any = threading.get_ident(), launch.options.execution_stream_id, executable.devices
    run = functools.partial(_run, executable, inputs, [o.live_slot() for o in outputs], launch)
    if executable.inline and STREAMS.is_idle(lane) and _is_short(executable, inputs, launch):
        run()
    else:
        STREAMS.submit(lane, functools.partial(reentry.call_for, launch.backend, run))
    return outputs


def _is_short(executable: Synchronous, inputs: Sequence[BufferSlot], launch: Launch) -> bool:
    if executable.cancellable and launch.is_scheduled:
        return False  # a queue can stop only what it holds a result of
    buffers = [slot.buffer for slot in inputs if slot.is_ready()]
    is_at_hand = len(buffers) == len(inputs) and all(each is not None for each in buffers)
    return is_at_hand and executable.is_short(buffers)


def _run(
    executable: Synchronous,
    inputs: Sequence[BufferSlot],
    results: Sequence[BufferSlot],
    launch: Launch,
) -> None:
    backend = launch.backend
    try:
        buffers = buffers_of(inputs)
        with backend.turns:
            if not launch.start():
                return
            outputs = executable.run(buffers, launch)
        check_outputs(backend.name, executable.program, outputs, backend.buffer_type)
        for slot, output in zip(results, outputs, strict=True):
            slot.owner = backend.owner_of(output)
            # A view would be freed as a second buffer if a later run gave it back.
            slot.buffer = read_only(output) if slot.owner is None else output
        launch.finish()
    except BaseException as cause:
        launch.finish(cause)
        if isinstance(cause, KeyboardInterrupt):
            raise


def buffers_of(inputs: Sequence[BufferSlot]) -> list[Any]:
    """Waits for the inputs, and raises if one comes from a failed execution."""
    try:
        return [slot.get() for slot in inputs]
    except Error as error:
        # Quote the first failure alone, or a long chain would repeat every link.
        first = error.__cause__.__cause__ if isinstance(error.__cause__, _FailedInput) else error
        raise _FailedInput(f"an input comes from a failed execution: {first}") from first


class _FailedInput(Exception):  # noqa: N818 - never seen except as a cause
    pass
