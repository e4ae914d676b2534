"""Times the modules inside one execution, as its ops.

PyTorch's own profiler would give finer ops, but two threads that each start one crash the process.
"""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ifrt_py.backend import Launch
from ifrt_py.extend import CURRENT_CALL

_NOT_CALLERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


class Timing:
    """Names each module by its attributes from the outermost one: `encoder/0/query/Linear`."""

    def __init__(self, launch: Launch, outermost: Any) -> None:
        self._launch = launch
        named = outermost.named_modules() if isinstance(outermost, torch.nn.Module) else ()
        self._scopes = {id(module): path.replace(".", "/") for path, module in named}

    def call(
        self, call: Callable[..., Any], module: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        kind, scope = type(module).__name__, self._scopes.get(id(module), "")
        source = f"{scope}/{kind}" if scope else kind
        with self._launch.op(kind, source=source, location=_calling_line(), kind="module"):
            return call(module, *args, **kwargs)


TIMED: dict[int, Timing] = {}
"""By their ids, the executions in flight whose ops are wanted."""


def call_outermost(name: str, outermost: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """If its ops are wanted, what its modules do not cover is an op of its own."""
    launch: Any = CURRENT_CALL.launch
    tracers = launch and launch.backend.default_tracers
    if not tracers or not any(tracer.wants(launch.id) for tracer in tuple(tracers)):
        return function(*args, **kwargs)
    TIMED[launch.id] = Timing(launch, outermost)
    try:
        with launch.op(name, kind="module"):
            return function(*args, **kwargs)
    finally:
        del TIMED[launch.id]


def _calling_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    is_known = frame is not None and not frame.f_globals.get("__name__", "").startswith("ifrt_py.")
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame and is_known else ""
