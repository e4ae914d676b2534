"""The computation inside a program. Each format is a subclass of `Payload`."""

import abc
import pkgutil
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

from ifrt_py.core.errors import UnimplementedError
from ifrt_py.core.signature import Signature

# The formats that a saved file may hold. They lie above the core, and some of them import jax.
FORMATS = {
    "onnx": "ifrt_py.frontends.onnx.payload:OnnxPayload",
    "stablehlo": "ifrt_py.frontends.stablehlo.payload:StableHloPayload",
}


class Sections(NamedTuple):
    """A program as it is saved: a description in JSON's types, and named pieces of bytes."""

    description: Mapping[str, Any]
    data: Mapping[str, bytes]


class Payload(abc.ABC):
    """An immutable computation in one format.

    A subclass needs `format`, `fingerprint` and `text`. With those alone it can stand for a model
    that lives elsewhere, which a backend runs by its name and which cannot be saved.

    Attributes:
        format: The name that `Backend.formats` lists.
        default_backend: The backend for the command line to use, if the default client cannot.
        has_strings: Whether programs of this format can take arrays of strings.
        checks_indices: Whether an index that is out of bounds fails a run, and is not clamped.
    """

    __slots__ = ()

    format: ClassVar[str]
    default_backend: ClassVar[str | None] = None
    has_strings: ClassVar[bool] = False
    checks_indices: ClassVar[bool] = False

    @abc.abstractmethod
    def fingerprint(self, signature: Signature) -> str:
        """A hash of the computation, which is the same in every process."""

    @abc.abstractmethod
    def text(self) -> str:
        """The computation for people to read."""

    @property
    def bytecode(self) -> bytes:
        """See `Program.bytecode`."""
        return b""

    @property
    def external_data(self) -> Mapping[str, bytes]:
        """See `Program.external_data`."""
        return MappingProxyType({})

    @property
    def custom_calls(self) -> frozenset[str]:
        """See `Program.custom_calls`."""
        return frozenset()

    @property
    def lowered(self) -> Any:
        """See `Program.lowered`."""
        return None

    def module(self) -> Any:
        """See `Program.module`."""
        raise self._cannot("be parsed")

    def op_counts(self) -> dict[str, int]:
        """How many ops of each kind it has, the commonest first."""
        return {}

    def compiler_options(self) -> dict[str, Any]:
        """The compiler options that came with it, such as those of a jitted function."""
        return {}

    def sources(self) -> str:
        """A hash of the scopes and lines that a trace shows, if the fingerprint leaves them out."""
        return ""

    def for_platform(self, name: str, platform: str) -> "Payload":
        """See `Program.for_platform`. `name` is the program's name, for errors."""
        return self

    def rewritten(self, source: bytes, fingerprint: str) -> tuple[Signature, Self]:
        """Reads `source`, which a backend has made of this payload, and gives it `fingerprint`."""
        raise self._cannot("be rewritten")

    def to_sections(self, name: str, signature: Signature) -> Sections:
        """Everything that `from_sections` needs. The code is in the section "program"."""
        raise self._cannot("be saved")

    @classmethod
    def from_sections(cls, stored: Sections, entry: str, origin: str) -> tuple[Signature, Self]:
        """Reads what `to_sections` gave, with the code in the section `entry`.

        `origin` names the file in errors. A description that is malformed may raise any of
        Python's errors about keys, types and values, which the caller reports as damage.
        """
        raise cls._cannot("be loaded")

    @classmethod
    def _cannot(cls, action: str) -> UnimplementedError:
        return UnimplementedError(f"a program in the format {cls.format!r} cannot {action}")


def payload_type(format: str) -> type[Payload] | None:
    """The class of a format that files may hold, or None for any other name."""
    return pkgutil.resolve_name(FORMATS[format]) if format in FORMATS else None
