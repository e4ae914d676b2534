"""Calls a front end, and bills the time to the current request."""

import time
from collections.abc import Callable
from typing import Any

from ifrt_py.core.events import CompileKind
from ifrt_py.core.program import Program
from ifrt_py.runtime.compiles import note_compile


def billed(kind: CompileKind, make: Callable[..., Program], *args: Any) -> Program:
    began, name = time.monotonic_ns(), ""
    try:
        name = (program := make(*args)).name
        return program
    finally:
        note_compile(kind, name, began)
