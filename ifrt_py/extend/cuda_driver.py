"""The calls of NVIDIA's driver API that timing needs. They need no toolkit."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import POINTER, byref, c_float, c_int, c_uint, c_void_p
from typing import Any

LIBRARY = "libcuda.so.1"

_NOT_READY, _NON_BLOCKING, _DEFAULT_EVENT, _RELAXED = 600, 1, 0, 2
_SIGNATURES: dict[str, list[Any]] = {
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamGetCtx": [c_void_p, POINTER(c_void_p)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
}


class DriverError(Exception):
    """A call did not succeed."""


class Driver:
    """Raises `OSError` or `AttributeError` if the library, or one of its functions, is absent."""

    def __init__(self, library: str = LIBRARY) -> None:
        self._library = ctypes.CDLL(library)
        for name, types in _SIGNATURES.items():
            getattr(self._library, name).argtypes = types

    def context_of(self, stream: int) -> int:
        self._call("cuStreamGetCtx", stream, byref(context := c_void_p()))
        return context.value or 0

    @contextlib.contextmanager
    def current(self, context: int) -> Iterator[None]:
        """All calls below belong in here. It leaves the thread's own context as it was."""
        self._call("cuCtxPushCurrent_v2", context)
        try:
            # Otherwise asking about an event would spoil a graph that another thread is capturing.
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode := c_int(_RELAXED)))
            try:
                yield
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def new_stream(self) -> int:
        """One that waits for no other."""
        self._call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
        return stream.value or 0

    def new_event(self) -> int:
        self._call("cuEventCreate", byref(event := c_void_p()), _DEFAULT_EVENT)
        return event.value or 0

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def has_happened(self, event: int) -> bool:
        if (status := self._library.cuEventQuery(event)) not in (0, _NOT_READY):
            raise DriverError(f"cuEventQuery gave the error {status}")
        return not status

    def elapsed_ns(self, first: int, second: int) -> int:
        """Both must have happened."""
        self._call("cuEventElapsedTime", byref(milliseconds := c_float()), first, second)
        return round(milliseconds.value * 1e6)

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise DriverError(f"{name} gave the error {status}")
