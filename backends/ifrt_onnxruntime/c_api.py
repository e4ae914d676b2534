"""ONNX Runtime's C API, in the library that its wheel ships.

Its Python module can profile only a whole session, once. The C API can profile each run.
"""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ifrt_py import UnavailableError
from ifrt_py.system.once import once

FATAL = 4  # as a level of logging. Errors reach the caller, so they need not be printed too.

_API_VERSION = 25
_ARENA, _DEFAULT_MEMORY = 1, 0

# Each function's place in `struct OrtApi`, which only ever grows; then its result and arguments.
# "!" is a status, "-" nothing, "p" a pointer, "s" a string, "i" an int and "n" a size.
_FUNCTIONS = {
    "GetErrorMessage": (2, "s p"),
    "CreateEnv": (3, "! isp"),
    "CreateSession": (7, "! pspp"),
    "CreateSessionFromArray": (8, "! psnpp"),
    "Run": (9, "! ppppnpnp"),
    "CreateSessionOptions": (10, "! p"),
    "SetOptimizedModelFilePath": (11, "! ps"),
    "DisableCpuMemArena": (19, "! p"),
    "SetSessionLogSeverityLevel": (22, "! pi"),
    "SetSessionGraphOptimizationLevel": (23, "! pi"),
    "SetIntraOpNumThreads": (24, "! pi"),
    "CreateRunOptions": (39, "! p"),
    "RunOptionsSetRunLogSeverityLevel": (41, "! pi"),
    "RunOptionsSetRunTag": (42, "! ps"),
    "RunOptionsGetRunTag": (45, "! pp"),
    "RunOptionsSetTerminate": (46, "! p"),
    "CreateTensorAsOrtValue": (48, "! ppnip"),
    "CreateTensorWithDataAsOrtValue": (49, "! ppnpnip"),
    "GetTensorMutableData": (51, "! pp"),
    "GetStringTensorDataLength": (53, "! pp"),
    "GetStringTensorContent": (54, "! ppnpn"),
    "GetValueType": (67, "! pp"),
    "CreateCpuMemoryInfo": (69, "! iip"),
    "GetAllocatorWithDefaultOptions": (78, "! p"),
    "GetValue": (80, "! pipp"),
    "GetValueCount": (81, "! pp"),
    "CreateValue": (82, "! pnip"),
    "ReleaseStatus": (93, "- p"),
    "ReleaseSession": (95, "- p"),
    "ReleaseValue": (96, "- p"),
    "ReleaseRunOptions": (97, "- p"),
    "ReleaseSessionOptions": (100, "- p"),
    "GetAvailableProviders": (125, "! pp"),
    "ReleaseAvailableProviders": (126, "! pi"),
    "AddSessionConfigEntry": (130, "! pss"),
    "AddRunConfigEntry": (165, "! pss"),
    "HasValue": (192, "! pp"),
    "SessionOptionsAppendExecutionProvider": (216, "! psppn"),
    "GetResizedStringTensorElementBuffer": (252, "! pnnp"),
    "AddExternalInitializersFromFilesInMemory": (279, "! ppppn"),
    "GetRunConfigEntry": (373, "s ps"),
    "GetTensorElementTypeAndShapeDataReference": (414, "! pppp"),
    "RunOptionsEnableProfiling": (415, "! ps"),
}
_TYPES = {"!": c_void_p, "-": None, "p": c_void_p, "s": c_char_p, "i": c_int, "n": c_size_t}
# The others are over so soon that giving up the GIL would only make them wait for it.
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
        self.addresses: dict[str, int] = {name: table[i] for name, (i, _) in _FUNCTIONS.items()}
        for name, (_, types) in _FUNCTIONS.items():
            prototype = ctypes.CFUNCTYPE if name in _SLOW else ctypes.PYFUNCTYPE
            function = prototype(*map(_TYPES.get, types.replace(" ", "")))(self.addresses[name])  # type: ignore[arg-type]
            if types[0] == "!":
                function.errcheck = self.check
            setattr(self, name, function)
        self.env = made(self.CreateEnv, FATAL, b"ifrt")
        self.memory = made(self.CreateCpuMemoryInfo, _ARENA, _DEFAULT_MEMORY)
        self.allocator = made(self.GetAllocatorWithDefaultOptions)

    def __getattr__(self, name: str) -> Any:  # for type checkers: the functions are all set
        raise AttributeError(name)

    def check(self, status: Any, *call: object) -> Any:
        """Raises for a status, and frees it."""
        if status:
            message = self.GetErrorMessage(status).decode(errors="replace")
            self.ReleaseStatus(status)
            raise OnnxRuntimeError(message.strip())


def made(function: Callable[..., object], *args: Any, kind: Any = c_void_p) -> Any:
    """What `function` writes through its last argument."""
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
