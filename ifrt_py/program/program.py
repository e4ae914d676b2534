"""A computation that any backend can compile."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import attrs

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.conditions import Condition
from ifrt_py.core.events import CompileKind, note_compile
from ifrt_py.program.archive import Archive
from ifrt_py.program.contents import Contents, Trace, host_callbacks
from ifrt_py.program.onnx import model as onnx_model
from ifrt_py.program.onnx import saving as onnx_saving
from ifrt_py.program.structure import Structure
from ifrt_py.system.files import FilePath

if TYPE_CHECKING:
    import jax


@attrs.frozen(repr=False, eq=False, kw_only=True)
class Program:
    """An immutable computation: a flat signature of arrays, a format, and a payload in that format.

    Make one with `load`, or with `from_jax`, `from_onnx` or another method of that kind.

    Attributes:
        name: The function's or module's name, as errors and records show it.
        inputs: The type of each input, in the order that `execute` takes them.
        outputs: The type of each output.
        donated_inputs: The indices of the inputs whose memory the program may reuse.
        device_count: How many devices it is partitioned over.
        custom_calls: The targets of its `stablehlo.custom_call` ops.
        format: The language of the program: `"stablehlo"` or `"onnx"`.
        bytecode: For StableHLO, MLIR bytecode whose entry is `@main`, without tokens or tuples.
            For ONNX, the serialized model.
        external_data: The files in which an ONNX model keeps weights, by their relative paths.
        optional_inputs: The inputs for which an ONNX model has a default. They are not among
            `inputs`, and a call may give them by name.
        conditions: What each call's open sizes must meet, such as `batch <= 8`. Each has a `str`,
            and `holds(shapes)` for the shapes of the inputs.
    """

    name: str
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    donated_inputs: tuple[int, ...]
    device_count: int
    custom_calls: frozenset[str]
    bytecode: bytes
    format: str = "stablehlo"
    external_data: Mapping[str, bytes] = MappingProxyType({})
    optional_inputs: tuple[ArraySpec, ...] = ()
    conditions: tuple[Condition, ...] = ()
    _fingerprint: str
    _parameter_names: tuple[str, ...] = ()
    _parameters: tuple[Structure, ...]
    _result: Structure
    _trace: Trace | None = None
    _lowered: "jax.stages.Lowered | None" = None

    @staticmethod
    def from_jax(
        fn: Callable[..., Any], *examples: Any, donate_argnums: int | Iterable[int] = ()
    ) -> "Program":
        """Traces `fn` on `examples`: pytrees of arrays, or of anything with a shape and a dtype.

        Every argument stays a parameter, used or not, with the dtype of its example. If one is a
        64-bit array, the function is traced as under `jax.enable_x64`, and is refused if that
        changes its random numbers. No argument can be static: fix such a value with a lambda or
        `functools.partial`. Closed-over values are taken as they are now.
        """
        from ifrt_py.program import functions

        return _made("trace", functions.from_jax, fn, examples, donate_argnums)

    @staticmethod
    def from_exported(exported: "jax.export.Exported | bytes", *examples: Any) -> "Program":
        """Takes a `jax.export` artifact, serialized or not.

        `examples` fix symbolic dimensions. Keyword arguments become one last argument, a dict.
        """
        from ifrt_py.program import exporting

        return _made("trace", exporting.from_exported, exported, examples)

    @staticmethod
    def from_stablehlo(source: str | bytes, *examples: Any) -> "Program":
        """Parses StableHLO text, MLIR bytecode or a portable artifact.

        The entry is `@main`, or else the only public function. Tuples in its signature are
        flattened and tokens are dropped. `examples`, one for each input, fix `?` dimensions.
        """
        from ifrt_py.program import signature

        return _made("load", signature.from_stablehlo, source, examples)

    @staticmethod
    def from_onnx(path: Any, dims: onnx_model.Dims | None = None) -> "Program":
        """Reads an ONNX model from `path`, which may also be its bytes or an `onnx.ModelProto`.

        Its inputs keep their names, and its dimensions stay open. `dims` gives a dimension a size
        or another name, as `{"batch_size": 1}`, and an input or an output a whole shape, as
        `{"logits": ("batch", 10)}`. An input with a default that gets a shape loses its default.
        """
        return _made("load", onnx_model.from_onnx, path, dims)

    @staticmethod
    def from_torch(
        module: Any, /, *examples: Any, dynamic_shapes: Any = None, **named_examples: Any
    ) -> "Program":
        """Exports a `torch.nn.Module` to ONNX. The examples are tensors, or pytrees of them.

        `dynamic_shapes` is as for `torch.onnx.export`, such as `{"x": {0: "batch"}}`. The weights
        are taken as they are now. A bool that is given by name, as `use_cache=False`, is fixed.

        The export is run beside the module, on the examples and at other sizes, and is refused if
        it differs. Sizes for which it is not valid are refused on each call: see `conditions`.
        """
        from ifrt_py.program.onnx.torch_export import from_torch

        return _made("trace", from_torch, module, examples, named_examples, dynamic_shapes)

    @staticmethod
    def load(path: FilePath, *examples: Any) -> "Program":
        """Reads a saved program or executable, StableHLO, HLO, a `jax.export` or ONNX.

        The file may be gzipped. `examples`, with an array for each input, fix the dimensions that
        StableHLO leaves open.
        """
        from ifrt_py.program import loading

        return _made("load", loading.load, path, examples)

    def save(self, path: FilePath) -> None:
        """Writes the program, atomically, in a form that later releases can read."""
        to_archive(self).write(path)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the computation. For StableHLO, that leaves out its source locations.

        It cannot see the Python functions behind host callbacks.
        """
        return self._fingerprint or onnx_model.fingerprint(contents_of(self))

    @property
    def text(self) -> str:
        """The module as text, without source locations."""
        return onnx_model.text(self.bytecode) if self.format == "onnx" else str(self.module())

    def module(self) -> Any:
        """A newly parsed `ir.Module`, or `onnx.ModelProto`, which the caller may change."""
        if self.format == "onnx":
            return onnx_model.parse(self.bytecode)
        from ifrt_py.program import stablehlo

        return stablehlo.parse(self.bytecode)

    def for_platform(self, platform: str) -> "Program":
        """The program as JAX lowers it for `platform`, as far as that is known here.

        JAX lowers a few ops, such as linear algebra, differently for each platform.
        """
        own = contents_of(self)
        lowered = own.trace.for_platform(own, platform) if own.trace else own
        return self if lowered is own else _program(lowered)

    @property
    def lowered(self) -> "jax.stages.Lowered | None":
        """JAX's own lowering, which holds the host callbacks, if it was traced in this process."""
        return self._lowered

    @property
    def host_callbacks(self) -> frozenset[str]:
        """The custom calls that call back into the Python process that traced the program."""
        return host_callbacks(self.custom_calls)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return NotImplemented
        # The fingerprint cannot see the Python functions behind callbacks.
        return self is other or (self.fingerprint == other.fingerprint and not self.host_callbacks)

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """For sending to another process: what `save` would keep."""
        return from_archive, (to_archive(self), "a pickled program")

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"<Program {self.name}{signature_text(self.inputs, self.outputs)}>"


def contents_of(program: Program) -> Contents:
    """All of a program's fields, for the rest of the runtime."""
    fields = attrs.asdict(program, recurse=False)
    return Contents(**{name.removeprefix("_"): value for name, value in fields.items()})


def rewritten(program: Program, source: bytes, origins: Iterable[int], fingerprint: str) -> Program:
    """`program` with another module, whose inputs stand for those at the indices `origins`."""
    from ifrt_py.program import signature

    new = signature.from_stablehlo(source, ())
    inputs = tuple(
        attrs.evolve(program.inputs[origin], shape=spec.shape, dtype=spec.dtype)
        for spec, origin in zip(new.inputs, origins, strict=True)
    )
    kept = {"name": program.name, "outputs": program.outputs, "lowered": program.lowered}
    return _program(attrs.evolve(new, inputs=inputs, fingerprint=fingerprint, **kept))  # type: ignore[arg-type]


def to_archive(program: Program) -> Archive:
    """What `Program.save` writes."""
    if program.format == "onnx":
        return onnx_saving.to_archive(contents_of(program))
    from ifrt_py.program import saving

    return saving.to_archive(contents_of(program))


def from_archive(stored: Archive, path: FilePath, section: str = "program") -> Program:
    """The program in an archive that was read from `path`."""
    from ifrt_py.program import loading

    return _program(loading.from_archive(stored, path, section))


def sources_of(program: Program) -> str:
    """A hash of the scopes and lines that a trace would show, which the fingerprint leaves out."""
    if program.format == "onnx":
        return ""  # the names of its nodes are in the fingerprint
    from ifrt_py.program import stablehlo

    return stablehlo.sources(program.module())


def leading_pytrees(program: Program, count: int, leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The first `count` arguments of the original function, from their leaves."""
    rest = iter(leaves)
    parameters = contents_of(program).parameters[:count]
    return tuple(each.unflatten([next(rest) for _ in range(each.size)]) for each in parameters)


def _made(kind: CompileKind, make: Callable[..., Contents], *args: Any) -> Program:
    began, name = time.monotonic_ns(), ""
    try:
        name = (contents := make(*args)).name
        return _program(contents)
    finally:
        note_compile(kind, name, began)


def _program(contents: Contents) -> Program:
    return Program(**attrs.asdict(contents, recurse=False))


def signature_text(inputs: tuple[ArraySpec, ...], outputs: tuple[ArraySpec, ...]) -> str:
    """A signature for a repr, with long lists cut short."""

    def listed(specs: tuple[ArraySpec, ...]) -> str:
        return ", ".join(map(str, specs)) if len(specs) <= 4 else f"{len(specs)} arrays"

    return f"({listed(inputs)}) -> ({listed(outputs)})"
