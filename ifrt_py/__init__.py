"""Run compiled programs on any backend, with per-execution metadata that changes nothing."""

import importlib
import typing

from ifrt_py import backend
from ifrt_py.backend.registry import register_backend
from ifrt_py.backend.registry.options import (
    describe_options,
    get_options,
    load_options,
    set_options,
)
from ifrt_py.core.ambient import custom_options
from ifrt_py.core.array import Array, ArraySpec
from ifrt_py.core.compile_cache import CompileCache
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.custom_options import PROFILING_KEY, CustomOptions, OptionValue
from ifrt_py.core.device import Device
from ifrt_py.core.errors import (
    CancelledError,
    CompileError,
    DataLossError,
    DeadlineExceededError,
    Error,
    ExecutionError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.core.op import Op
from ifrt_py.core.program import Program
from ifrt_py.core.record import DeviceTime, ExecutionRecord
from ifrt_py.frontends.jax.jit import jit
from ifrt_py.runtime.client import BackendStatus, Client, default_client, get_client, list_backends
from ifrt_py.runtime.events.subscription import Subscription
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.request import Request, request
from ifrt_py.runtime.result import ExecuteResult

if typing.TYPE_CHECKING:
    from ifrt_py import serving
else:

    def __getattr__(name: str) -> object:
        """Imports `serving` when it is first used, which shortens the start of other programs."""
        if name != "serving":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("ifrt_py.serving")


__version__ = "0.1.0"

__all__ = [
    "PROFILING_KEY",
    "Array",
    "ArraySpec",
    "BackendStatus",
    "CancelledError",
    "Client",
    "CompileCache",
    "CompileError",
    "CompileOptions",
    "CustomOptions",
    "DataLossError",
    "DeadlineExceededError",
    "Device",
    "DeviceTime",
    "Error",
    "ExecuteOptions",
    "ExecuteResult",
    "ExecutionError",
    "ExecutionRecord",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "LoadedExecutable",
    "NotFoundError",
    "Op",
    "OptionValue",
    "Program",
    "Request",
    "ResourceExhaustedError",
    "Subscription",
    "UnavailableError",
    "UnimplementedError",
    "backend",
    "custom_options",
    "default_client",
    "describe_options",
    "get_client",
    "get_options",
    "jit",
    "list_backends",
    "load_options",
    "register_backend",
    "request",
    "serving",
    "set_options",
]
