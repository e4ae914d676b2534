"""Finds the `OrtRunOptions` inside a `RunOptions` of ONNX Runtime's Python module.

Only the C API can have one run profiled, and the Python object does not give out its pointer.
pybind11 keeps that right after the object's header. A wrong guess would crash the process, so it is
first tried on an object of our own, with a read that cannot fault.
"""

import ctypes
import os
import struct
from typing import Any

from ifrt_onnxruntime.c_api import api, call_with_out_param
from ifrt_py import UnavailableError

_LEVELS, _TAG = (3, 0x1F27_5EED), "a tag that is too long to be kept inline"


def handle_of(options: Any) -> int:
    """Only for after `obstacle` has found none."""
    return ctypes.c_size_t.from_address(id(options) + object.__basicsize__).value


def obstacle(onnxruntime: Any) -> str | None:
    """Why `handle_of` cannot be trusted with that module's objects, or None if it can."""
    try:
        version = api().version
    except (UnavailableError, OSError) as error:
        return str(error)
    if version != onnxruntime.__version__:
        return f"ONNX Runtime's module is {onnxruntime.__version__}, but its library is {version}"
    probe = onnxruntime.RunOptions()
    probe.log_severity_level, probe.log_verbosity_level = _LEVELS
    probe.logid = _TAG
    is_found = (
        type(probe).__basicsize__ >= object.__basicsize__ + ctypes.sizeof(ctypes.c_size_t)
        and _read_safely(handle_of(probe), 8) == struct.pack("ii", *_LEVELS)
        and _tag_of(handle_of(probe)) == _TAG.encode()
    )
    return None if is_found else "this build of ONNX Runtime cannot profile one run from Python"


def _tag_of(handle: int) -> bytes:
    tag: bytes = call_with_out_param(api().RunOptionsGetRunTag, handle, kind=ctypes.c_char_p)
    return tag


def _read_safely(address: int, size: int) -> bytes | None:
    """Through the kernel, which gives an error for a bad address, and no signal."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return None
