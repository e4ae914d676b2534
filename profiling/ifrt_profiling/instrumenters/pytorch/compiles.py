"""Bills and explains torch.compile's compiles, and the waits for them.

Dynamo compiles under one lock, so a stand-in for that lock sees both. Its own callbacks tell of
neither a wait nor a reason, and `torch.compiler.reset` drops them.
"""

import contextlib
import re
import sys
import time
from typing import Any

import torch

from ifrt_profiling.instrumenters.pytorch import calls
from ifrt_profiling.instrumenters.pytorch.backend import LIBRARY
from ifrt_py import extend
from ifrt_py.extend import CURRENT_CALL

_LONGEST_REASON = 300


def patch(patches: extend.Patches) -> None:
    convert_frame = sys.modules["torch._dynamo.convert_frame"]
    patches.replace(convert_frame, "compile_lock", _NotingLock(convert_frame.compile_lock))
    _follow_module_call(patches)
    calls.patch_compiled_functions(patches)


def _follow_module_call(patches: extend.Patches) -> None:
    """Dynamo goes straight to `forward` only if `__call__` is the one that it saw at its import.

    That may have been with our wrapper or without it, and graphs must be the same either way.
    """
    ours, name = torch.nn.Module.__call__, "unpatched_nn_module_call"
    for module in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        names = getattr(sys.modules.get(module), "__dict__", {})
        if (plain := getattr(ours, "__wrapped__", None)) and names.get(name) in (ours, plain):
            names[name] = plain
            patches.replace(sys.modules[module], name, ours)


class _NotingLock:
    """Only the thread that holds the lock touches its state."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._depth = lock, 0
        self._began, self._last_before = 0, None
        self._op = contextlib.ExitStack()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        began = time.monotonic_ns()
        has_waited = not self._lock.acquire(blocking=False) and self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            if has_waited:
                LIBRARY.note_compile("wait", "", began)
            self._began, self._last_before = time.monotonic_ns(), _last_metrics()
            if (launch := CURRENT_CALL.launch) is not None:
                self._op.enter_context(launch.op("torch.compile", kind="compile"))
            else:  # the modules that a compiler calls are no executions
                CURRENT_CALL.is_compiling = True

    def __exit__(self, *exception: object) -> None:
        try:
            self._depth -= 1
            if not self._depth:
                self._op.close()
                CURRENT_CALL.is_compiling = False
                if (metrics := _last_metrics()) is not self._last_before:  # or it skipped the frame
                    name = str(metrics.co_name or "a function").strip("<>")
                    LIBRARY.note_compile("compile", name, self._began, _cause(metrics))
        finally:
            self._lock.release()


def _last_metrics() -> Any:
    """Those of the last frame that Dynamo compiled. A backward pass has some of its own."""
    kept = sys.modules["torch._dynamo.utils"].get_compilation_metrics()
    return next(
        (metrics for metrics in reversed(kept) if metrics.co_name or metrics.recompile_reason), None
    )


def _cause(metrics: Any) -> str:
    if not metrics.recompile_reason:
        is_resumed = str(metrics.co_name).startswith("torch_dynamo_resume_in")
        return "it is the code after a graph break" if is_resumed else "it was the first call seen"
    # As "0/1: tensor 'x' size mismatch at index 0. expected 2, actual 3  # the guard's source".
    reason = re.sub(r"^[\d/!]+: |\s+# .*|\n.*", "", metrics.recompile_reason, flags=re.S)
    cause = f"a guard failed: {reason[:_LONGEST_REASON]}"
    if not metrics.co_name:  # Dynamo gave up before it began
        return f"{cause}; that was once too often, so such calls now run uncompiled"
    return cause
