"""From a program to XLA's code, refusing first what would crash or hang XLA."""

import contextlib
import functools
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs
import jax
from jax.extend.mlir import ir

from ifrt_py import CompileError, Program
from ifrt_py.extend.helpers import custom_calls, protobuf, reentry
from ifrt_py.extend.jax import source_paths
from ifrt_xla import extrema, jaxlib_api, mlir, probes, run_id, scheduled_probes, shardings
from ifrt_xla.schema import protos
from ifrt_xla.tracing.tracer import MODULE_PREFIX

_LONGEST_MESSAGE = 2000
# The flags of serialized code. Older files lack the second.
_PROBED, _KEEPS_NAN = 1, 2
# XLA's settings that name a folder. It saves them with the code.
_FOLDERS = ("xla_gpu_cuda_data_dir", "xla_dump_to", "xla_gpu_per_fusion_autotune_cache_dir")
_UNUSED_FIELD = 2047  # whose tag is as long as theirs


@attrs.frozen
class Compiled:
    """A `LoadedExecutable` of jaxlib's, and what we added to its program."""

    loaded: Any
    probed: bool
    takes_run_id: bool = False
    serialized: bytes | None = None

    @functools.cached_property
    def probe_count(self) -> int:
        return jaxlib_api.optimized_hlo(self.loaded).count(f'target="{probes.PREFIX}')


class Platform(Protocol):
    """What compilers and executables use of an `XlaBackend`."""

    client: Any
    placement: Any
    timer: Any

    @property
    def has_probes(self) -> bool: ...

    def as_sharding(self, where: Any) -> Any: ...


@attrs.frozen
class Compiler:
    """Makes the code of one program, which is already lowered for the client's platform."""

    backend: Platform
    program: Program
    devices: Sequence[Any]
    overrides: Mapping[str, Any]

    @property
    def has_effects(self) -> bool:
        return bool(custom_calls.others(self.program.custom_calls))

    @property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def defers_probes(self) -> bool:
        """Whether probes go only into a second copy of the code, made if it is observed.

        Never across processes: collectives hang unless all of them run the same code.
        """
        return not self.spans_processes and probes.is_tiny(self.program)

    @property
    def _loses_nan(self) -> bool:
        return extrema.loses_nan(jaxlib_api.raw_platform(self.backend.client))

    @functools.cached_property
    def _options(self) -> Any:
        """Made once, so that the copy with probes has the settings that JAX had for the first."""
        return jaxlib_api.compile_options(self.backend.client, self.devices, self.overrides)

    def compile(self, *, probed: bool) -> Compiled:
        program, module = self.program, self.program.module()
        callbacks = [] if program.lowered is None else jaxlib_api.host_callbacks(program.lowered)
        call_back = functools.partial(
            _call_back, weakref.ref(self.backend), _is_wide(program, module)
        )
        callbacks = [functools.partial(call_back, callback) for callback in callbacks]
        if not callbacks:
            _refuse_calls_to_the_host(program, module)
        _prepare_libraries(program)
        partitioned = program.device_count > 1
        size, donates = len(program.bytecode), bool(program.donated_inputs)
        late = probed and scheduled_probes.can_add(size, donates=donates)

        source_paths.shorten(module)  # XLA keeps the locations in its code, which may be saved
        with module.context, ir.Location.unknown():
            name = MODULE_PREFIX + re.sub(r"\W", "_", program.name, flags=re.ASCII)
            module.operation.attributes["sym_name"] = ir.StringAttr.get(name)
            if self._loses_nan:
                extrema.keep_nan(module)
            takes_run_id = bool(callbacks) and run_id.add_argument(module)
            if probed and not (late or partitioned):
                probes.add(mlir.functions(module)["main"])

        open_ends = shardings.unspecified(mlir.functions(module)["main"]) if partitioned else ()
        try:
            options = jaxlib_api.with_open_shardings(self._options, *open_ends)
            with scheduled_probes.adding(module) if late else contextlib.nullcontext():
                loaded = jaxlib_api.compile_and_load(
                    self.backend.client, module, self.devices, options, callbacks
                )
        except (RuntimeError, TypeError, ValueError) as error:
            raise _explained(program, str(error)) from error
        return Compiled(loaded, late if partitioned else probed, takes_run_id)

    def full_paths(self) -> Mapping[str, str]:
        """The program's source files, by the short names that its code has for them."""
        return source_paths.shorten(self.program.module())

    def serialize(self, code: Compiled) -> bytes:
        """One byte of flags, then XLA's own form."""
        if code.serialized and _names_folders(code):  # as the code in older files does
            code = self.compile(probed=code.probed)
        # Code that was itself deserialized would be written again without its kernels.
        data = code.serialized or bytes([code.probed * _PROBED | _KEEPS_NAN]) + bytes(
            code.loaded.serialize()
        )
        # Elsewhere the form may have checksums.
        return self._without_folders(data) if self.backend.client.platform == "cpu" else data

    def _without_folders(self, data: bytes) -> bytes:
        """Blanks XLA's settings that name one, and keeps the length of all that encloses them."""
        settings = self._options.executable_build_options.debug_options
        for name in _FOLDERS:
            if folder := str(self.overrides.get(name) or getattr(settings, name, "")).encode():
                blank = bytes(len(folder))
                setting = protos().DebugOptions(**{name: folder}).SerializeToString()
                data = data.replace(setting, protobuf.field(_UNUSED_FIELD, blank))
                # An override is also kept by its name. Loading takes our options in its place.
                entry = protos().CompileOptionsProto.EnvOptionOverridesEntry
                old, new = (
                    entry(key=name, value={"string_field": value}).SerializeToString()
                    for value in (folder, blank)
                )
                data = data.replace(old, new)
        return data

    def deserialize(self, serialized: bytes) -> Compiled:
        """Loads what `serialize` wrote."""
        if self.program.host_callbacks:
            _refuse_calls_to_the_host(self.program, self.program.module())
        _prepare_libraries(self.program)
        client, options, probed = self.backend.client, self._options, bool(serialized[0] & _PROBED)
        is_suspect = self._loses_nan and not serialized[0] & _KEEPS_NAN
        if is_suspect and extrema.affected(self.program.module()):
            return self.compile(probed=probed)
        loaded = jaxlib_api.deserialize(client, serialized[1:], self.devices, options)
        return Compiled(loaded, probed=probed, serialized=serialized)


def own_options(program: Program) -> dict[str, Any]:
    """The `compiler_options` of the jitted function that `program` was made from."""
    return program.payload.compiler_options()


def _names_folders(code: Compiled) -> bool:
    table = jaxlib_api.optimized_hlo(code.loaded).partition("\nFileNames\n")[2].partition("\n\n")[0]
    return any(map(source_paths.is_absolute, re.findall(r'^\d+ "(.*)"$', table, re.MULTILINE)))


def _call_back(backend: "weakref.ref[Platform]", x64: bool, callback: Any, *args: Any) -> Any:
    """Marks the thread, so that a callback that waits for its client gets an error and no hang."""
    # JAX narrows a callback's arguments and results by the flag of the thread that runs it.
    with jax.enable_x64(True) if x64 else contextlib.nullcontext():
        # On the launching thread, plain JAX in the callback would get that launch's options.
        return jaxlib_api.with_custom_options(None, reentry.call_for, backend(), callback, *args)


def _is_wide(program: Program, module: Any) -> bool:
    """Whether a host callback takes or gives a 64-bit array."""
    calls = mlir.operations(module) if program.host_callbacks else ()
    return any(
        str(value.type).endswith(("i64>", "f64>", "f64>>"))
        for call in calls
        if _target(call) in program.host_callbacks
        for value in (*call.operands, *call.results)
    )


def _prepare_libraries(program: Program) -> None:
    if any(target.startswith(("lapack_", "blas_")) for target in program.custom_calls):
        jaxlib_api.initialize_lapack()
    if any(target.startswith(("cuhybrid_", "hiphybrid_")) for target in program.custom_calls):
        jaxlib_api.initialize_hybrid_solvers()


def _refuse_calls_to_the_host(program: Program, module: Any) -> None:
    suspects = (b"infeed", b"outfeed", b"send", b"recv")
    if not program.host_callbacks and not any(name in program.bytecode for name in suspects):
        return
    for operation in mlir.operations(module):
        target = _target(operation)
        transfers = (
            "is_host_transfer" in operation.attributes
            and operation.attributes["is_host_transfer"].value
        )
        if (
            target in program.host_callbacks
            or transfers
            or target.endswith((".infeed", ".outfeed"))
        ):
            raise CompileError(
                f"{program.name}: {_place(operation)}{target} needs host callbacks, which exist "
                "only in the process that traced the function; use Program.from_jax there"
            )


def _explained(program: Program, message: str) -> CompileError:
    """XLA seldom says where, so look for the op that its message names."""
    message = message[:_LONGEST_MESSAGE]
    if found := re.search(r'(?:^|[\s("])-"?:(\d+):(\d+)', message):
        return CompileError(f"{program.name}: line {found[1]}, column {found[2]}: {message}")
    module = program.module()
    words = set(re.findall(r"[\w$@]+(?:[.-][a-zA-Z_]\w*)*", message))
    operations = [
        op for op in mlir.operations(module) if op.name.startswith(("stablehlo.", "chlo."))
    ]
    by_name = (op for op in operations if _target(op) in words)
    by_opcode = (op for op in operations if op.name.split(".")[1].replace("_", "-") in words)
    culprit = next(by_name, None) or next(by_opcode, None)
    return CompileError(f"{program.name}: {'' if culprit is None else _place(culprit)}{message}")


def _target(operation: Any) -> str:
    if operation.name.endswith(".custom_call"):
        return str(operation.attributes["call_target_name"].value)
    return str(operation.name)


def _place(operation: Any) -> str:
    found = re.search(r'"([^"]*)":(\d+):\d+', str(operation.location))
    if found is None:
        return ""
    return f"line {found[2]}: " if found[1] == "-" else f"{found[1]}, line {found[2]}: "
