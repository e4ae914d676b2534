"""A computation that any backend can compile."""

import functools
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.conditions import Condition
from ifrt_py.core.custom_calls import is_host_callback
from ifrt_py.core.events import CompileKind
from ifrt_py.core.payload import Payload
from ifrt_py.core.signature import Signature, signature_text

if TYPE_CHECKING:
    import jax

Dims: TypeAlias = Mapping[str, int | str | Sequence[int | str | None]]


@attrs.frozen(repr=False, eq=False)
class Program:
    """An immutable computation: a flat signature of arrays, and a payload in some format.

    Make one with `load`, or with `from_jax`, `from_onnx` or another method of that kind.

    Attributes:
        name: The function's or module's name, as errors and records show it.
        signature: What it takes and returns.
        payload: What it computes.
    """

    name: str
    signature: Signature
    payload: Payload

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
        return _made("trace", "jax.functions:from_jax", fn, examples, donate_argnums)

    @staticmethod
    def from_exported(exported: "jax.export.Exported | bytes", *examples: Any) -> "Program":
        """Takes a `jax.export` artifact, serialized or not.

        `examples` fix symbolic dimensions. Keyword arguments become one last argument, a dict.
        """
        return _made("trace", "jax.exporting:from_exported", exported, examples)

    @staticmethod
    def from_stablehlo(source: str | bytes, *examples: Any) -> "Program":
        """Parses StableHLO text, MLIR bytecode or a portable artifact.

        The entry is `@main`, or else the only public function. Tuples in its signature are
        flattened and tokens are dropped. `examples`, one for each input, fix `?` dimensions.
        """
        return _made("load", "stablehlo.reading:from_stablehlo", source, examples)

    @staticmethod
    def from_onnx(path: Any, dims: Dims | None = None) -> "Program":
        """Reads an ONNX model from `path`, which may also be its bytes or an `onnx.ModelProto`.

        Its inputs keep their names, and its dimensions stay open. `dims` gives a dimension a size
        or another name, as `{"batch_size": 1}`, and an input or an output a whole shape, as
        `{"logits": ("batch", 10)}`. An input with a default that gets a shape loses its default.
        """
        return _made("load", "onnx.reading:from_onnx", path, dims)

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
        return _made(
            "trace", "torch.export:from_torch", module, examples, named_examples, dynamic_shapes
        )

    @staticmethod
    def load(path: str | os.PathLike[str], *examples: Any) -> "Program":
        """Reads a saved program or executable, StableHLO, HLO, a `jax.export` or ONNX.

        The file may be gzipped. `examples`, with an array for each input, fix the dimensions that
        StableHLO leaves open.
        """
        return _made("load", "files:load", path, examples)

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "Program":
        """Reads what `to_bytes` gave, or the contents of a saved program or executable."""
        return _made("load", "files:from_bytes", data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, atomically, in a form that later releases can read."""
        _front_end("files:save")(self, path)

    def to_bytes(self) -> bytes:
        """The bytes that `save` writes."""
        return bytes(_front_end("files:to_bytes")(self))

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        """The type of each input, in the order that `execute` takes them."""
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        """The type of each output."""
        return self.signature.outputs

    @property
    def donated_inputs(self) -> tuple[int, ...]:
        """The indices of the inputs whose memory the program may reuse."""
        return self.signature.donated_inputs

    @property
    def device_count(self) -> int:
        """How many devices it is partitioned over."""
        return self.signature.device_count

    @property
    def optional_inputs(self) -> tuple[ArraySpec, ...]:
        """The inputs that have a default. They are not among `inputs`, and are given by name."""
        return self.signature.optional_inputs

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """What the open sizes of each call must meet, such as `batch <= 8`.

        Each has a `str`, and `holds(shapes)` for the shapes of the inputs.
        """
        return self.signature.conditions

    def with_signature(self, **changes: Any) -> "Program":
        """The same computation, with those fields of its signature changed."""
        return attrs.evolve(self, signature=attrs.evolve(self.signature, **changes))

    @property
    def format(self) -> str:
        """The name of the payload's format, such as `"stablehlo"` or `"onnx"`."""
        return self.payload.format

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the computation. For StableHLO, that leaves out its source locations.

        It cannot see the Python functions behind host callbacks.
        """
        return self.payload.fingerprint(self.signature)

    @property
    def text(self) -> str:
        """The module as text, without source locations."""
        return self.payload.text()

    @property
    def bytecode(self) -> bytes:
        """The serialized ONNX model, or MLIR bytecode whose `@main` has no tokens or tuples."""
        return self.payload.bytecode

    @property
    def external_data(self) -> Mapping[str, bytes]:
        """The files in which an ONNX model keeps weights, by their relative paths."""
        return self.payload.external_data

    def module(self) -> Any:
        """A newly parsed `ir.Module`, or `onnx.ModelProto`, which the caller may change."""
        return self.payload.module()

    def for_platform(self, platform: str) -> "Program":
        """The program as JAX lowers it for `platform`, as far as that is known here.

        JAX lowers a few ops, such as linear algebra, differently for each platform.
        """
        payload = self.payload.for_platform(self.name, platform)
        return self if payload is self.payload else attrs.evolve(self, payload=payload)

    @property
    def lowered(self) -> "jax.stages.Lowered | None":
        """JAX's own lowering, which holds the host callbacks, if it was traced in this process."""
        return self.payload.lowered

    @property
    def custom_calls(self) -> frozenset[str]:
        """The targets of its `stablehlo.custom_call` ops."""
        return self.payload.custom_calls

    @property
    def host_callbacks(self) -> frozenset[str]:
        """The custom calls that call back into the Python process that traced the program."""
        return frozenset(filter(is_host_callback, self.custom_calls))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return NotImplemented
        # The fingerprint cannot see the Python functions behind callbacks.
        return self is other or (self.fingerprint == other.fingerprint and not self.host_callbacks)

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """For sending to another process: what `save` would keep."""
        return Program.from_bytes, (self.to_bytes(),)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"<Program {self.name}{signature_text(self.inputs, self.outputs)}>"


def _front_end(function: str) -> Any:
    """Front ends lie above the core and import large libraries, so they are found by name."""
    return pkgutil.resolve_name(f"ifrt_py.frontends.{function}")


def _made(kind: CompileKind, function: str, *args: Any) -> Program:
    program: Program = _front_end("making:billed")(kind, _front_end(function), *args)
    return program
