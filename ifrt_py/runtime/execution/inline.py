"""The shortcut of a synchronous executable that runs on its caller's thread."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ifrt_py.backend import Shortcut
from ifrt_py.backend.buffer_array import BufferArray, Contents
from ifrt_py.core import conditions, dimensions
from ifrt_py.core.array import Array
from ifrt_py.core.program import Program
from ifrt_py.runtime.execution.arguments import Arguments
from ifrt_py.runtime.execution.streams import STREAMS, check_outputs, is_open, read_only
from ifrt_py.runtime.execution.transfer import copy_to

MAX_KNOWN_TYPES = 4096

_NUMPY = (np.ndarray, np.generic)


def shortcut(arguments: Arguments) -> Shortcut | None:
    """As `Executable.shortcut`, or None if the executable's calls always go through a stream."""
    backend, executable, bound = arguments.backend, arguments.executable, arguments.bound
    program, devices = executable.program, executable.devices
    if not executable.inline or program.custom_calls or backend.max_concurrent_runs:
        return None
    if any(spec.dtype.kind in "OT" for spec in program.inputs):
        return None  # those are converted first
    inputs = [(spec.shape, spec.dtype) for spec in program.inputs]
    outputs = [(spec.shape, spec.dtype) for spec in program.outputs]
    has_open_shapes, cancellable = is_open(program), executable.cancellable
    fit = functools.lru_cache(MAX_KNOWN_TYPES)(functools.partial(_fit, program))
    device, buffer_type = devices[0], backend.buffer_type
    is_idle: Callable[[Any], bool] = STREAMS.is_idle

    # Indices, and no zip or comprehension: at a few microseconds a call, those would show.

    def admit(args: tuple[Any, ...], execution: Any) -> list[Any] | None:
        buffers: list[Any] = []
        types: list[Any] = []
        on_host: tuple[int, ...] = ()
        for arg in (*bound, *args):
            if type(arg) is np.ndarray:
                on_host += (len(buffers),)
                buffer = arg
            elif type(arg) is BufferArray and arg.device is device and (contents := arg.contents):
                buffer = contents.buffer  # None if it is still being computed, or that failed
            else:
                return None
            if buffer is None:
                return None
            buffers.append(buffer)
            types.append((arg.shape, arg.dtype))
        if types != inputs:
            if not (has_open_shapes and fit(*types)):
                return None
            inputs[:] = types  # the next call is likely to have them too
        if not is_idle((threading.get_ident(), 0, devices)):
            return None
        if cancellable and execution.batch is not None:
            return None
        for index in on_host:
            buffers[index] = copy_to(backend, buffers[index], device, backend.to_device)
        return buffers if executable.is_short(buffers) else None

    def run(buffers: list[Any], execution: Any) -> list[Array]:
        if execution.observed:
            execution.started_ns = time.monotonic_ns()
        results = executable.run(buffers, execution)
        if type(results) is not list or len(results) != len(outputs):
            check_outputs(backend, program, results)
        arrays: list[Array] = []
        for result in results:
            shape, dtype = outputs[len(arrays)]
            try:
                found = buffer_type(result)
                shape = tuple(found[0]) if has_open_shapes else shape
            except (AttributeError, TypeError):
                found = None
            if found != (shape, dtype):
                check_outputs(backend, program, results)
            buffer = read_only(result) if isinstance(result, _NUMPY) else result
            arrays.append(BufferArray(backend, device, shape, dtype, Contents(buffer)))
        return arrays

    return Shortcut(admit, run, reads_options=True)


def _fit(program: Program, *types: tuple[tuple[int, ...], Any]) -> bool:
    pairs, shapes = zip(program.inputs, types, strict=True), [shape for shape, _ in types]
    return (
        all(dtype == spec.dtype and dimensions.fits(spec, shape) for spec, (shape, dtype) in pairs)
        and not dimensions.disagreement(program.inputs, shapes)
        and not conditions.violation(program.conditions, shapes)
    )
