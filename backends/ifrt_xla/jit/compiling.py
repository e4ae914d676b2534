"""Compiles what JAX has lowered, with probes, and keeps it as long as JAX keeps the lowering."""

import contextlib
import io
import logging
import math
import os
import re
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir

from ifrt_py import UnimplementedError, extend
from ifrt_xla import jaxlib_api, mlir, native, probes, run_id, scheduled_probes
from ifrt_xla.jit import jax_internals
from ifrt_xla.jit.code import JittedCode

_TINY_OPS = 32
# A memory other than the device's, or a layout that has axes to order.
_PLACEMENT = re.compile(r'memory_kind = "(?!device")|layout_mode = "(auto|\{\d+,)')


class Codes:
    """One client's. Code with probes stays out of JAX's caches, from which it could be saved.

    `inherited` gives the executable that a computation had in the parent process, or None.
    """

    def __init__(self, inherited: Callable[[Any], Any]) -> None:
        self._inherited, self._process = inherited, os.getpid()
        self._own = weakref.WeakKeyDictionary[Any, tuple[Any, JittedCode]]()
        self._adopted = weakref.WeakKeyDictionary[Any, JittedCode]()
        self._locks = weakref.WeakKeyDictionary[Any, threading.RLock]()

    def from_before_fork(self, computation: Any) -> Any:
        found = self._own.get(computation) if self._process != os.getpid() else None
        return found and found[0]

    def of_executor(self, client: extend.ClientState, executor: Any) -> JittedCode:
        """For what JAX has compiled itself. Its times are estimates."""
        if (code := self._adopted.get(executor)) is None:
            code = self._adopted[executor] = JittedCode(client, executor, has_run=True)
        return code

    def of_computation(
        self,
        client: extend.ClientState,
        computation: Any,
        note: Callable[[Any, int], None],
        *,
        reuse_jax_executable: bool,
    ) -> tuple[Any, JittedCode]:
        """A `MeshExecutable` and its code. `note(kind, began)` hears of a compile or of a wait."""
        if (found := self._own.get(computation)) is not None:
            return found
        if (executable := self._inherited(computation)) is not None:
            code = self.of_executor(client, executable.unsafe_call)
            return self._own.setdefault(computation, (executable, code))
        if (
            reuse_jax_executable
            and (executable := jax_internals.compiled_by_jax(computation)) is not None
        ):
            return executable, self.of_executor(client, executable.unsafe_call)
        began, kind = time.monotonic_ns(), "wait"
        with self._locks.setdefault(computation, threading.RLock()):
            try:
                if computation not in self._own:
                    kind = "compile"
                    self._own[computation] = _compiled(client, computation, reuse_jax_executable)
            finally:
                note(kind, began)  # under the lock, so that no waiter's call is seen first
        return self._own[computation]


def _compiled(
    client: extend.ClientState, computation: Any, is_instrument: bool
) -> tuple[Any, JittedCode]:
    """Probes would show in a tiny call, so there they wait for an observer."""
    if not _can_have_probes(computation) and run_id.is_asked_for(_bytecode(computation)):
        problem = (
            "in a jitted function, host_callback gets options only on a CPU, in one process and "
            "with the C++ extension; use client.compile"
        )
        if not is_instrument:
            raise UnimplementedError(problem)
        logging.getLogger("ifrt_xla").warning(problem)  # it then does just what plain JAX does
    defers = client.inbox is None and _is_tiny(computation.stablehlo())
    executable = (jax_internals.plain_compile if defers else _with_probes)(computation)
    code = JittedCode(client, executable.unsafe_call, has_run=False)
    if defers and not is_instrument:  # or one ledger would have every eager op compiled again
        lowered = weakref.ref(computation)
        code.add_probes = lambda: lowered() and _with_probes(lowered(), otherwise=lambda _: None)
        client.tell_of_observers(code)
    return executable, code


def _is_tiny(module: Any) -> bool:
    main = mlir.functions(module)["main"].type
    types = [
        each for each in (*main.inputs, *main.results) if isinstance(each, ir.RankedTensorType)
    ]
    if sum(math.prod(each.shape) for each in types) > probes.TINY_ELEMENTS:
        return False
    names = [operation.name for operation in mlir.operations(module)]
    return len(names) <= _TINY_OPS and not {"stablehlo.custom_call", "stablehlo.while"} & {*names}


def _chooses_placement(module: Any) -> bool:
    main = mlir.functions(module)["main"].attributes
    return any(
        _PLACEMENT.search(str(main[name])) for name in ("arg_attrs", "res_attrs") if name in main
    )


def _can_have_probes(computation: Any) -> bool:
    """Across processes, collectives hang unless all of them run the same code."""
    devices = jax_internals.device_list(computation)
    is_local = len({device.process_index for device in devices}) == 1
    return is_local and devices[0].platform == "cpu" and native.has_probes()


def _bytecode(computation: Any) -> bytes:
    computation.stablehlo().operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


def _with_probes(
    computation: Any, otherwise: Callable[[Any], Any] = jax_internals.plain_compile
) -> Any:
    if not _can_have_probes(computation):
        return otherwise(computation)

    devices, bytecode = jax_internals.device_list(computation), _bytecode(computation)
    donates = b"tf.aliasing_output" in bytecode or b"jax.buffer_donor" in bytecode
    late = scheduled_probes.can_add(len(bytecode), donates=donates)
    with jaxlib_api.new_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(bytecode)
        if run_id.is_asked_for(bytecode):
            run_id.read_from_xla(module)
        if _chooses_placement(module):  # which XLA would forget with probes
            late = False
        elif not late and len(devices) == 1:
            probes.add(mlir.functions(module)["main"])
    with scheduled_probes.adding(module) if late else contextlib.nullcontext():
        return jax_internals.compile_copy(computation, module)
