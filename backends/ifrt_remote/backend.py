"""The backend: its arrays, and the way of a program to the server."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ifrt_py import (
    Array,
    CompileError,
    CompileOptions,
    Device,
    FailedPreconditionError,
    InvalidArgumentError,
    Program,
    UnavailableError,
    backend,
    extend,
)
from ifrt_remote import messages, served
from ifrt_remote.buffers import Buffer
from ifrt_remote.executable import RemoteExecutable
from ifrt_remote.link import Handle, Link
from ifrt_remote.tracer import RemoteTracer


class RemoteBackend(backend.Backend):
    """The device of `ifrt serve --socket PATH`.

    Args:
        address: That path. By default, `IFRT_ADDRESS`.

    Attributes:
        link: None once it is closed.
    """

    name = "remote"
    formats: Sequence[str] = ("onnx", "stablehlo")
    survives_fork = True

    def __init__(self, address: str | os.PathLike[str] | None = None) -> None:
        if address is None:
            address = os.environ.get("IFRT_ADDRESS", "").strip()
        if not isinstance(address, str | os.PathLike):
            raise InvalidArgumentError(f"address should be the path of a socket, got {address!r}")
        if not address:
            raise UnavailableError(
                "no server is named; start `ifrt serve --socket PATH`, and set IFRT_ADDRESS=PATH"
            )
        link = Link(str(Path(address).expanduser().absolute()))  # a worker may change its folder
        self.link: Link | None = link
        self.formats = (*link.formats, served.ServedPayload.format)
        self._address, self._tracers = link.address, list[RemoteTracer]()
        self.devices = (backend.SimpleDevice(extend.REMOTE_PLATFORM, device_kind="server"),)

    def compile(self, program: Program, options: CompileOptions) -> RemoteExecutable:
        link = self._open_link()
        if isinstance(program.payload, served.ServedPayload):
            handle, opened = served.open_model(link, program.payload.name)
            if opened.fingerprint != program.fingerprint or options.compiler_options:
                raise CompileError(f"{program.name}: take it with ifrt_remote.served_model")
            return RemoteExecutable(program, handle, self._tracers)
        if program.host_callbacks:
            raise CompileError(
                f"{program.name} cannot travel to a server: its host callbacks "
                f"({', '.join(sorted(program.host_callbacks))}) live in this process; "
                "remove its jax.debug.print and callback calls, or run it on a local backend"
            )
        handle, data = Handle(link), memoryview(program.to_bytes())
        link.connection.ask(messages.Compile(handle.number, data, dict(options.compiler_options)))
        return RemoteExecutable(program, handle, self._tracers)

    def to_device(self, host: Any, device: Device) -> Buffer:
        return Buffer.of(self._open_link(), host)

    def to_host(self, buffer: Buffer) -> Any:
        return buffer.values()

    def put(self, value: Any, where: Any) -> Array:
        if isinstance(value, backend.BufferArray) and (buffer := value.live_slot().buffer):
            buffer.is_shared = True  # the copy has the same buffer
        return super().put(value, where)

    def memory_stats(self, device: Device) -> Mapping[str, int]:
        link = self._open_link()
        if link.connection.is_reading_thread:  # it is wording an error, and cannot wait for itself
            return {}
        question = messages.Measure(next(link.numbers), "memory_stats")
        return dict(link.connection.ask(question).figures)

    def device_identity(self, device: Device) -> str:
        return f"server {self._address}"

    def start_trace(self) -> RemoteTracer:
        return RemoteTracer(self._open_link(), self._tracers)

    def close(self) -> None:
        """Arrays stay readable, so the connection closes with the last thing that needs it."""
        self.link = None

    def _open_link(self) -> Link:
        if self.link is None:
            raise FailedPreconditionError("the client is closed; make a new one with get_client")
        return self.link
