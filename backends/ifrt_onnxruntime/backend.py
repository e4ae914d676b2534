"""The backend: its options, and the way from a program to a session."""

import re
from collections.abc import Mapping

import attrs

from ifrt_onnxruntime import providers
from ifrt_onnxruntime.c_api import OnnxRuntimeError, api
from ifrt_onnxruntime.executable import SessionExecutable
from ifrt_onnxruntime.session import OPTIMIZATION_LEVELS, Session, Settings
from ifrt_onnxruntime.tracer import Tracer
from ifrt_py import CompileError, CompileOptions, Error, Program, ResourceExhaustedError, backend
from ifrt_py.extend.onnx import onnx_weights

MAX_THREADS = 1024


class OnnxRuntimeBackend(backend.Backend):
    """Its arrays are in the host's memory, whichever providers compute them.

    The library is loaded when a client is made, so the options can be read and set without it.
    """

    name = "onnxruntime"
    formats = ("onnx",)
    options = (
        backend.Option(
            "threads",
            int,
            default=0,
            minimum=0,
            maximum=MAX_THREADS,
            applies_to="compile",
            help="How many threads share the work of an op. With 0, one for each core.",
        ),
        backend.Option(
            "optimization_level",
            str,
            default="all",
            choices=tuple(OPTIMIZATION_LEVELS),
            applies_to="compile",
            help="Which of ONNX Runtime's graph optimizations to apply.",
        ),
        backend.Option(
            "providers",
            str,
            default="cpu",
            applies_to="compile",
            help="Execution providers in order of preference, such as 'cuda,cpu'. "
            "Without 'cpu', an op that the others lack is an error.",
        ),
    )

    def __init__(self) -> None:
        self._tracers: list[Tracer] = []
        self._settings()  # so that a missing library or provider shows at once

    def compile(self, program: Program, options: CompileOptions) -> SessionExecutable:
        if options.compiler_options:
            raise CompileError(
                f"{program.name}: backend {self.name!r} takes no compiler options; "
                "see ifrt.describe_options for its settings"
            )
        settings, model = self._settings(), program.bytecode
        # ONNX Runtime uses the weights where they are, if they happen to be aligned.
        light = model if program.external_data else onnx_weights.without_weights(model)
        try:
            session = Session(
                light, program.external_data, settings, whole=None if light is model else model
            )
        except OnnxRuntimeError as error:
            raise CompileError(f"{program.name}: {_explained(str(error))}") from error
        return SessionExecutable(program, session, settings, self._tracers)

    def deserialize(
        self, native: bytes, program: Program, options: CompileOptions
    ) -> SessionExecutable:
        settings = self._settings()
        session = Session(native, {}, attrs.evolve(settings, optimization_level="disabled"))
        return SessionExecutable(program, session, settings, self._tracers)

    def target(self) -> Mapping[str, str]:
        return {"onnxruntime": api().version, "processor": backend.host_processor()}

    def start_trace(self) -> Tracer:
        return Tracer(self._tracers, backend.device_label(self.devices[0]))

    @staticmethod
    def error_class(error: BaseException) -> type[Error]:
        if re.search("Failed to allocate|bad_alloc|out of memory", str(error)):
            return ResourceExhaustedError
        return backend.Backend.error_class(error)

    def _settings(self) -> Settings:
        chosen = providers.named(self.option("providers"))
        return Settings(self.option("threads"), self.option("optimization_level"), chosen)


def _explained(message: str) -> str:
    remedy = "upgrade onnxruntime, or export the model for an older opset"
    runtime = f"ONNX Runtime {api().version}"
    if found := re.search(r"Opset (\d+) is under .* domain (\S*) is till opset (\d+)", message):
        wanted, domain, known = found.groups()
        return f"its opset {wanted} of {domain} is too new: {runtime} has up to {known}; {remedy}"
    if found := re.search(r"model IR version: (\d+), max supported IR version: (\d+)", message):
        return f"its IR version {found[1]} is too new: {runtime} has up to {found[2]}; {remedy}"
    return f"{runtime} refused it: {message}"
