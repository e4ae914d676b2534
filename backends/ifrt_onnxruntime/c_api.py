"""ONNX Runtime's C API, in the library that its wheel ships.

Its Python module can profile only a whole session, once. The C API can profile each run.
"""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

from ifrt_onnxruntime.c_api_table import FUNCTIONS, Status
from ifrt_py import UnavailableError
from ifrt_py.extend.helpers import once

FATAL = 4  # as a level of logging. Errors reach the caller, so they need not be printed too.

_API_VERSION = 25
_ARENA, _DEFAULT_MEMORY = 1, 0

# Only these release the GIL. The others end so soon that they would just wait to get it back.
_SLOW = ("CreateSession", "CreateSessionFromArray", "ReleaseSession", "Run")


class OnnxRuntimeError(Exception):
    """A status that is not OK."""


class Api:
    """The functions, as attributes that raise for a status, and what the process needs one of."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.library.OrtGetApiBase.restype = ctypes.POINTER(c_void_p)
        get_api, get_version = self.library.OrtGetApiBase()[:2]
        self.version: str = ctypes.CFUNCTYPE(c_char_p)(get_version)().decode()
        if tuple(map(int, self.version.split(".")[:2])) < (1, _API_VERSION):
            raise UnavailableError(
                f"ONNX Runtime {self.version} cannot profile single runs: "
                f'pip install "onnxruntime>=1.{_API_VERSION}"'
            )
        table = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_int)(get_api)(_API_VERSION)
        self.addresses: dict[str, int] = {name: table[f.place] for name, f in FUNCTIONS.items()}
        for name, (_, result, arguments) in FUNCTIONS.items():
            prototype = ctypes.CFUNCTYPE if name in _SLOW else ctypes.PYFUNCTYPE
            returned = c_void_p if result is Status else result
            function = prototype(returned, *arguments)(self.addresses[name])
            if result is Status:
                function.errcheck = self.check
            setattr(self, name, function)
        self.env = call_with_out_param(self.CreateEnv, FATAL, b"ifrt")
        self.memory = call_with_out_param(self.CreateCpuMemoryInfo, _ARENA, _DEFAULT_MEMORY)
        self.allocator = call_with_out_param(self.GetAllocatorWithDefaultOptions)

    def __getattr__(self, name: str) -> Any:  # for type checkers: the functions are all set
        raise AttributeError(name)

    def check(self, status: Any, *call: object) -> Any:
        """Raises for a status, and frees it."""
        if status:
            message = self.GetErrorMessage(status).decode(errors="replace")
            self.ReleaseStatus(status)
            raise OnnxRuntimeError(message.strip())


def call_with_out_param(function: Callable[..., object], *args: Any, kind: Any = c_void_p) -> Any:
    """Calls `function` with a pointer to a `kind` as its last argument, and gives what it wrote."""
    result = kind()
    function(*args, ctypes.byref(result))
    return result.value


@once
def api() -> Api:
    """The library, which is loaded on the first call."""
    package = importlib.util.find_spec("onnxruntime")
    folders = (package and package.submodule_search_locations) or ()
    found = [path for folder in folders for path in Path(folder, "capi").glob("libonnxruntime.*")]
    if not found:
        raise UnavailableError('ONNX Runtime is not installed: pip install ".[onnx]"')
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on in the wheel for Linux
    return Api(found[0])
