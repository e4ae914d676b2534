"""What all executions of one executable have in common."""

import contextlib
import logging
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from ifrt_py.backend import Backend, Option
from ifrt_py.backend.tracer import ReportedOps
from ifrt_py.core import memory, outcomes
from ifrt_py.core.compile_options import Setting
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.device import Device, device_label
from ifrt_py.core.errors import (
    CancelledError,
    Error,
    InvalidArgumentError,
    code_of,
    error_from_code,
    message_of,
    not_found,
)
from ifrt_py.core.op import Op

_open_ops = threading.local()


@attrs.define(eq=False)
class ExecutableInfo:
    """The facts that an `Execution` refers to. It keeps no device memory alive.

    Attributes:
        client: A weak reference to the `ClientState`.
        first_id: The id of its first execution, or 0 if that was a warm-up.
    """

    name: str
    backend: Backend
    devices: tuple[str, ...]
    process_index: int
    declared: Mapping[str, Option]
    fixed: Mapping[str, Setting]
    tracers: list[ReportedOps]
    warned: set[str]
    client: Callable[[], Any]
    first_id: int | None = None
    cancellable: bool = False

    @classmethod
    def of(
        cls, name: str, devices: Sequence[Device], client: Any, values: Mapping[str, Setting]
    ) -> "ExecutableInfo":
        """`values` are the backend's options as they stood when it was compiled."""
        backend, settings = client.backend, client.settings
        here = backend.process_index
        return cls(
            name=name,
            backend=backend,
            devices=tuple(device_label(d) for d in devices if d.process_index == here),
            process_index=here,
            declared=settings.declared,
            fixed=settings.only(values, "compile", "client"),
            tracers=backend.default_tracers,
            warned=settings.warned,
            client=weakref.ref(client),
        )

    @contextlib.contextmanager
    def traced(
        self, launch_id: int, name: str, source: str, location: str, kind: str
    ) -> Iterator[None]:
        """See `Launch.op`."""
        inner_ns: list[int] = _open_ops.__dict__.setdefault("inner_ns", [])
        inner_ns.append(0)
        start, began = time.time_ns(), time.monotonic_ns()
        try:
            yield
        finally:
            duration = time.monotonic_ns() - began
            own = duration - inner_ns.pop()
            if inner_ns:
                inner_ns[-1] += duration
            op = Op(name, source, self.devices[0], start, duration, own, location, kind)
            for tracer in tuple(self.tracers):
                tracer.add(launch_id, op)

    def failure(self, subject: str, cause: BaseException) -> Error:
        """The error that callers get when the execution called `subject` fails. Never raises."""
        try:
            error = self._error_for(subject, cause)
        except Exception:  # from a backend's `error_class`, or its own class of error
            error = error_from_code(
                code_of(cause), f"{subject} failed: {outcomes.error_text(cause)}"
            )
        error.__cause__ = cause
        outcomes.note_acceptance(error, was_accepted=True)
        return error

    def _error_for(self, subject: str, cause: BaseException) -> Error:
        if isinstance(cause, Error):
            error = outcomes.reworded(cause, f"{subject} failed: {message_of(cause)}")
        elif isinstance(cause, KeyboardInterrupt):
            error = CancelledError(f"{subject} was stopped by KeyboardInterrupt")
        else:
            # A callback's failure has the whole stack in its message. `__cause__` keeps that.
            head, _, stack = message_of(cause).partition("Traceback (most recent call last):")
            gist = head + "\n".join(line for line in stack.splitlines() if line[:1].strip())
            error = self.backend.error_class(cause)(
                f"{subject} failed: {type(cause).__name__}: {gist}"
            )
        own = [d for d in self.backend.devices if device_label(d) in self.devices]
        return memory.append_memory_stats(error, own, self.backend.memory_stats)

    def option(self, name: str, settings: Mapping[str, Setting], custom: CustomOptions) -> Setting:
        """See `Launch.option`."""
        if (option := self.declared.get(name)) is None:
            raise not_found(f"option of backend {self.backend.name!r}", name, self.declared)
        override = f"{self.backend.name}.{name}"
        if option.per_call and override in custom:
            try:
                return option.check(custom[override], f"custom option {override!r}")
            except InvalidArgumentError as error:
                self._warn_once(name, f"{error}; ignoring it")
        return self.fixed.get(name, settings[name])

    def _warn_once(self, name: str, message: str) -> None:
        if name not in self.warned:
            self.warned.add(name)
            # Even where warnings are errors, a custom option must not fail an execution.
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            except RuntimeWarning:
                logging.getLogger("ifrt_py").warning(message)
