"""The packages of the extra `onnx`, which only some ways of making a program need."""

import importlib
import os
from typing import Any

from ifrt_py.core.errors import UnavailableError

FATAL = 4  # as a level of logging. Errors reach the caller, so they need not be printed too.


def onnx() -> Any:
    return _imported("onnx")


def session(model: bytes | str) -> Any:
    """An `onnxruntime.InferenceSession` that prints nothing."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on in the wheel for Linux
    runtime = _imported("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = FATAL
    wanted = ("CUDAExecutionProvider", "CPUExecutionProvider")
    providers = [name for name in wanted if name in runtime.get_available_providers()]
    return runtime.InferenceSession(model, options, providers, enable_fallback=False)


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UnavailableError(f'this needs the {name} package: pip install ".[onnx]"') from error
