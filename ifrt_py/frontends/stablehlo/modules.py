"""Reading and writing StableHLO modules, through JAX's public MLIR bindings."""

import collections
import contextlib
import hashlib
import io
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.mlir import ir, refine_polymorphic_shapes
from jax.extend.mlir.dialects import stablehlo

from ifrt_py.core.errors import CompileError, InvalidArgumentError, UnimplementedError
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.stablehlo import own_options, source_paths

BYTECODE_MAGIC = b"ML\xefR"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_LONGEST_MESSAGE = 2000
_SPECIAL_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_FAMILIES = {"i": "int", "ui": "uint", "f": "float"}


def as_bytes(source: str | bytes) -> bytes:
    """What a caller gave as a module: bytecode, or text in UTF-8."""
    if not isinstance(source, str | bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"expected StableHLO as str or bytes, got {type(source).__name__}; "
            "to read a file, use Program.load"
        )
    if isinstance(source, str) and re.fullmatch(r"[^\n{]+\.(mlir|mlirbc|ifrt)", source):
        raise InvalidArgumentError(f"{source!r} is a file's name; read it with Program.load")
    data = source.encode(errors="replace") if isinstance(source, str) else bytes(source)
    return as_text(data).encode() if data.startswith(_UTF16_MARKS) else data


def as_text(data: bytes) -> str:
    """Outside comments and strings, a byte that is not UTF-8 gets the parser's own error."""
    text = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(data: bytes) -> Any:
    """Parses and verifies text, bytecode or a portable artifact, in a new context."""
    context = jax_internals.new_ir_context()
    with _diagnostics(context) as problems:
        try:
            source = data if data.startswith(BYTECODE_MAGIC) else as_text(data)
            module = ir.Module.parse(source, context)
            if any(op.operation.name.startswith("vhlo.") for op in module.body.operations):
                module = stablehlo.deserialize_portable_artifact(context, to_bytecode(module))
        except (ir.MLIRError, RuntimeError, ValueError) as error:
            diagnosis = ("; ".join(problems) or str(error))[:_LONGEST_MESSAGE]
            raise CompileError(f"not valid StableHLO: {diagnosis}") from error
    return module


def without_weights(module: Any) -> bytes:
    """The module's text with its large constants left out, which is quick to search."""
    text = module.operation.get_asm(binary=True, large_elements_limit=16, large_resource_limit=0)
    return bytes(text)


def fingerprint(module: Any) -> str:
    """A hash of the module's text without source locations, which is never held whole."""
    digest = hashlib.sha256()
    module.operation.print(file=types.SimpleNamespace(write=digest.update), binary=True)
    return digest.hexdigest()


def sources(module: Any) -> str:
    """A hash of what a trace would show of each op: its scope, and its own file and line."""
    digest = hashlib.sha256()
    for op in walk(module.operation):
        if op.name != "func.func":
            own = re.match(r'[^"]*(".*?":\d+|"[^"]*")?', str(op.location))
            digest.update(f"{own and own[1]}\n".encode())
    return digest.hexdigest()


def op_counts(module: Any) -> dict[str, int]:
    """See `Payload.op_counts`."""
    names = (op.name for op in walk(module.operation))
    work = (name for name in names if not name.endswith((".func", ".return")))
    return dict(collections.Counter(work).most_common())


def dtype_of(element_type: Any) -> np.dtype[Any] | None:
    """The dtype of an MLIR element type. Importing JAX has taught NumPy the narrow ones."""
    name = _SPECIAL_DTYPES.get(str(element_type))
    if name is None and (parts := re.fullmatch(r"(i|ui|f)(\d+)(\w*)", str(element_type))):
        family, bits, variant = parts.groups()
        name = _FAMILIES[family] + bits + (f"_{variant.lower()}" if variant else "")
    try:
        return None if name is None else np.dtype(name)
    except TypeError:
        return None


def to_bytecode(module: Any) -> bytes:
    """The module as bytecode that this jaxlib can read."""
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def to_portable(bytecode: bytes) -> bytes:
    """A versioned artifact that newer jaxlibs can read, and older ones too if it has no new op.

    It names no folder of this machine.
    """
    age = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    older = stablehlo.get_version_from_compatibility_requirement(age)
    for version in (older, stablehlo.get_current_version()):
        module = parse(bytecode)  # serializing consumes it
        source_paths.shorten(module)
        own_options.drop_paths(module)
        with _diagnostics(module.context) as problems, contextlib.suppress(ValueError):
            return bytes(stablehlo.serialize_portable_artifact(module, version, True))
    reason = "; ".join(problems)[:_LONGEST_MESSAGE]
    raise UnimplementedError(f"the program has no portable form: {reason}")


def with_static_shapes(module: Any) -> Any:
    """The module with the sizes of `@main`'s arguments carried into its dynamic shapes."""
    try:
        return parse(refine_polymorphic_shapes(to_bytecode(module), enable_shardy=True))
    except (RuntimeError, ValueError) as error:
        raise CompileError(
            f"{place(error)}cannot give every shape a fixed size: {str(error)[:_LONGEST_MESSAGE]}"
        ) from error


def walk(operation: Any) -> Iterator[Any]:
    """Every operation nested in `operation`, outermost first."""
    for region in operation.regions:
        for block in region.blocks:
            for child in block.operations:
                yield child.operation
                yield from walk(child.operation)


@contextlib.contextmanager
def _diagnostics(context: Any) -> Iterator[list[str]]:
    """Gathers MLIR's errors. Its bindings' own way aborts the process on one that is not UTF-8."""
    problems: list[str] = []

    def note(diagnostic: Any) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            try:
                problems.append(f"{place(diagnostic.location)}{diagnostic.message}")
            except (RuntimeError, UnicodeError):
                problems.append("it has a name or a string that is not UTF-8")
        return True

    context.emit_error_diagnostics = True
    with context.attach_diagnostic_handler(note):
        yield problems
    context.emit_error_diagnostics = False


def place(location: Any) -> str:
    """A prefix such as `line 3, column 10: ` for a message, or "" if the location is unknown."""
    found = re.search(r'"?([^"\s(]*)"?:(\d+):(\d+)', str(location))
    if found is None:
        return ""
    file, line, column = found.groups()
    if file == "-":
        return "" if line == "0" else f"line {line}, column {column}: "
    return f"{file}, line {line}: "
