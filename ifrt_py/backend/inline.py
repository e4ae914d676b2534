"""The shortcut of a synchronous executable that runs on its caller's thread."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifrt_py.backend.buffer_array import BufferArray, BufferSlot
from ifrt_py.backend.executable import Shortcut
from ifrt_py.backend.launch import Launch
from ifrt_py.backend.memory import copy_to
from ifrt_py.backend.outputs import check_outputs, read_only
from ifrt_py.backend.streams import STREAMS, Synchronous
from ifrt_py.core import conditions, dimensions
from ifrt_py.core.array import Array
from ifrt_py.core.program import Program

MAX_KNOWN_TYPES = 4096

_NUMPY = (np.ndarray, np.generic)


def shortcut(executable: Synchronous, bound: Sequence[Array]) -> Shortcut | None:
    """As `BaseExecutable.shortcut`, or None if the calls always go through a stream."""
    program, devices = executable.program, executable.devices
    if program.custom_calls:
        return None
    if any(spec.dtype.kind in "OT" for spec in program.inputs):
        return None  # those are converted first
    inputs = [(spec.shape, spec.dtype) for spec in program.inputs]
    outputs = [(spec.shape, spec.dtype) for spec in program.outputs]
    has_open_shapes, cancellable = program.signature.has_open_shapes, executable.cancellable
    fit = functools.lru_cache(MAX_KNOWN_TYPES)(functools.partial(_fit, program))
    device = devices[0]
    is_idle: Callable[[Any], bool] = STREAMS.is_idle

    # Indices, and no zip or comprehension: at a few microseconds a call, those would show.

    def admit(args: tuple[Any, ...], launch: Launch) -> list[Any] | None:
        backend = launch.backend
        if backend.max_concurrent_runs:
            return None  # a stream takes the turn
        buffers: list[Any] = []
        types: list[Any] = []
        on_host: tuple[int, ...] = ()
        for arg in (*bound, *args):
            if type(arg) is np.ndarray:
                on_host += (len(buffers),)
                buffer = arg
            elif type(arg) is BufferArray and arg.device is device and (slot := arg.slot):
                buffer = slot.buffer if slot.producer is None else slot.get_if_computed()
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
        if cancellable and launch.is_scheduled:
            return None
        for index in on_host:
            buffers[index] = copy_to(backend, buffers[index], device, backend.to_device)
        return buffers if executable.is_short(buffers) else None

    def run(buffers: list[Any], launch: Launch) -> list[Array]:
        if launch.observed:
            launch.start()
        results, backend = executable.run(buffers, launch), launch.backend
        if type(results) is not list or len(results) != len(outputs):
            check_outputs(backend.name, program, results, backend.buffer_type)
        arrays: list[Array] = []
        for result in results:
            shape, dtype = outputs[len(arrays)]
            try:
                found = backend.buffer_type(result)
                shape = tuple(found[0]) if has_open_shapes else shape
            except (AttributeError, TypeError):
                found = None
            if found != (shape, dtype):
                check_outputs(backend.name, program, results, backend.buffer_type)
            buffer = read_only(result) if isinstance(result, _NUMPY) else result
            arrays.append(BufferArray(backend, device, shape, dtype, BufferSlot(buffer)))
        return arrays

    return Shortcut(admit, run, reads_options=True)


def _fit(program: Program, *types: tuple[tuple[int, ...], Any]) -> bool:
    pairs, shapes = zip(program.inputs, types, strict=True), [shape for shape, _ in types]
    return (
        all(dtype == spec.dtype and dimensions.fits(spec, shape) for spec, (shape, dtype) in pairs)
        and not dimensions.disagreement(program.inputs, shapes)
        and not conditions.violation(program.conditions, shapes)
    )
