"""Asynchronous streams for backends whose `run` is synchronous."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py.backend import Backend, Executable
from ifrt_py.backend.buffer_array import BufferArray, Contents, OpenArray
from ifrt_py.core.arguments import is_typed_key
from ifrt_py.core.array import Array, type_text
from ifrt_py.core.errors import Error, ExecutionError
from ifrt_py.core.program import Program
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.state import Execution
from ifrt_py.system import reentry
from ifrt_py.system.workers import Workers

STREAMS = Workers("ifrt-stream")


def run_on_stream(
    client: ClientState, executable: Executable, args: Sequence[Any], execution: Execution
) -> list[Array]:
    """Queues `executable.run` behind this thread's earlier calls, and gives its future outputs."""
    inputs = [arg.live_contents() for arg in args]
    results = [Contents(producer=execution) for _ in executable.program.outputs]
    lane: Any = (threading.get_ident(), execution.options.execution_stream_id, executable.devices)
    run = functools.partial(_run, client, executable, inputs, results, execution)
    if executable.inline and STREAMS.is_idle(lane) and _is_short(executable, inputs, execution):
        run()
    else:
        STREAMS.submit(lane, functools.partial(reentry.call_for, client.backend, run))
    return future_outputs(client.backend, executable, results)


def future_outputs(
    backend: Backend, executable: Executable, results: Sequence[Contents]
) -> list[Array]:
    """An array for each output, over `results`."""
    device, pairs = executable.devices[0], zip(executable.program.outputs, results, strict=True)
    if is_open(executable.program):
        return [OpenArray(backend, device, spec, contents) for spec, contents in pairs]
    return [BufferArray(backend, device, s.shape, s.dtype, contents) for s, contents in pairs]


def is_open(program: Program) -> bool:
    """Whether its outputs get their shapes from the run. Such models often declare them wrongly."""
    return program.signature.has_open_shapes


def check_outputs(backend: Backend, program: Program, outputs: Any) -> None:
    """Blames `backend` if its `run` returned anything but arrays of the program's types."""
    culprit, specs = f"backend {backend.name!r} returned", program.outputs
    if not isinstance(outputs, list | tuple):
        raise ExecutionError(f"{culprit} {type(outputs).__name__}, not a list of arrays")
    if len(outputs) != len(specs):
        raise ExecutionError(f"{culprit} {len(outputs)} outputs, and the program has {len(specs)}")
    for index, (spec, output) in enumerate(zip(specs, outputs, strict=True)):
        if spec.key_impl and is_typed_key(output):
            continue
        try:
            shape, dtype = backend.buffer_type(output)
        except (AttributeError, TypeError):
            raise ExecutionError(
                f"{culprit} {type(output).__name__} for output {index}, which should be {spec}"
            ) from None
        if dtype != spec.dtype or (tuple(shape) != spec.shape and not is_open(program)):
            raise ExecutionError(
                f"{culprit} {type_text(shape, dtype)} for output {index}, which should be {spec}"
            )


def _is_short(executable: Executable, inputs: Sequence[Contents], execution: Execution) -> bool:
    if executable.cancellable and execution.batch is not None:
        return False  # a queue can stop only what it holds a result of
    buffers = [contents.buffer for contents in inputs if contents.is_ready()]
    is_at_hand = len(buffers) == len(inputs) and all(each is not None for each in buffers)
    return is_at_hand and executable.is_short(buffers)


def _run(
    client: ClientState,
    executable: Executable,
    inputs: Sequence[Contents],
    results: Sequence[Contents],
    execution: Execution,
) -> None:
    try:
        buffers = buffers_of(inputs)
        with client.backend.turns:
            if not execution.launch():
                return None  # Ctrl-C ended its call, so the client no longer waits for it
            execution.started_ns = time.monotonic_ns()
            if execution.cancellation is not None:
                return execution.finish()
            outputs = executable.run(buffers, execution)
        check_outputs(client.backend, executable.program, outputs)
        for result, output in zip(results, outputs, strict=True):
            result.buffer = read_only(output)
        execution.finish()
    except BaseException as cause:
        execution.finish(cause)
        if isinstance(cause, KeyboardInterrupt):
            raise


def buffers_of(inputs: Sequence[Contents]) -> list[Any]:
    """Waits for the inputs, and raises if one comes from a failed execution."""
    try:
        return [contents.get() for contents in inputs]
    except Error as error:
        # Quote the first failure alone, or a long chain would repeat every link.
        first = error.__cause__.__cause__ if isinstance(error.__cause__, _FailedInput) else error
        raise _FailedInput(f"an input comes from a failed execution: {first}") from first


class _FailedInput(Exception):  # noqa: N818 - never seen except as a cause
    pass


def read_only(output: Any) -> Any:
    """An output that callers cannot write to, if it is a NumPy array."""
    if not isinstance(output, (np.ndarray, np.generic)):
        return output
    view = np.asarray(output).view()
    view.setflags(write=False)
    return view
