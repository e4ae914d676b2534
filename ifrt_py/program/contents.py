"""What each source of programs gives."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol

import attrs

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.conditions import Condition
from ifrt_py.core.custom_calls import is_host_callback
from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.program.structure import Structure


class Trace(Protocol):
    """What a program keeps of its function, to be lowered for another platform."""

    @property
    def only(self) -> tuple[str, ...] | None:
        """The platforms that it can run on, or None for any."""

    def for_platform(self, contents: "Contents", platform: str) -> "Contents":
        """See `Program.for_platform`."""

    def variants(self, contents: "Contents") -> Mapping[str, bytes]:
        """The bytecode for each platform on which the function computes something else."""


class NotAProgramError(CompileError, InvalidArgumentError):
    """A file is none of the kinds that hold a program, or is not valid as one."""


class IncompleteError(CompileError):
    """A module can be shown and cannot be run: it lacks sizes or weights.

    Attributes:
        module: The `ir.Module`.
    """

    def __init__(self, message: str, module: Any = None) -> None:
        super().__init__(message)
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return CompileError, self.args


@attrs.frozen(eq=False, kw_only=True)
class Contents:
    """The fields of a `Program`, with those that it keeps from its users.

    Attributes:
        parameters: The structure of each argument of the original function.
        parameter_names: Their names, if callers may use those. As in Python, a "*" stands before
            those that can be given only by name.
        result: The structure of what it returns.
        fingerprint: Empty if it is worked out when it is first needed.
    """

    name: str
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    donated_inputs: tuple[int, ...]
    device_count: int
    custom_calls: frozenset[str]
    fingerprint: str
    bytecode: bytes
    parameters: tuple[Structure, ...]
    result: Structure
    trace: Trace | None = None
    lowered: Any = None
    format: str = "stablehlo"
    external_data: Mapping[str, bytes] = MappingProxyType({})
    parameter_names: tuple[str, ...] = ()
    optional_inputs: tuple[ArraySpec, ...] = ()
    conditions: tuple[Condition, ...] = ()

    def check_structures(self) -> None:
        """Raises `ValueError` or `LookupError` if stored structures do not fit the signature."""
        sizes = sum(parameter.size for parameter in self.parameters), self.result.size
        if sizes != (len(self.inputs), len(self.outputs)):
            raise ValueError("the structure does not fit the signature")
        self.result.unflatten(self.outputs)  # a kind of node that is unknown fails here


def host_callbacks(custom_calls: frozenset[str]) -> frozenset[str]:
    """See `Program.host_callbacks`."""
    return frozenset(filter(is_host_callback, custom_calls))
