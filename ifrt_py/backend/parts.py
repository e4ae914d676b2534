"""The optional parts of a backend. Each has defaults, so override only what the device has."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar

from ifrt_py.backend.executable import BaseExecutable
from ifrt_py.backend.packing import Packing
from ifrt_py.backend.tracer import ReportedOps, Tracer
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.errors import UnimplementedError
from ifrt_py.core.program import Program


class Serializer:
    """Saving. With these and `BaseExecutable.serialize`, loading needs no compile."""

    def target(self) -> Mapping[str, str]:
        """What native code depends on, such as versions and the processor's features."""
        return {}

    def lower(self, program: Program) -> Program:
        """The program that `compile` really compiles, if that is `Program.for_platform`."""
        return program

    def deserialize(
        self, native: bytes, program: Program, options: CompileOptions
    ) -> BaseExecutable:
        """Loads what `Executable.serialize` gave, under the same `target` and compile options."""
        raise UnimplementedError(f"{self!r} cannot load native code")


class Packer:
    """Packed weights.

    Attributes:
        narrow_packings: The values of `pack` besides True that it takes.
    """

    narrow_packings: ClassVar[Sequence[str]] = ()

    def packing(self, program: Program, bound: int, narrow: str | None = None) -> Packing | None:
        """For `bind(..., pack=...)` of the first `bound` inputs. None leaves them as they are.

        `narrow` is given only if it is one of `narrow_packings`.
        """
        return None


class Profiler:
    """Tracing the ops of executions."""

    def start_trace(self) -> Tracer:
        """Starts to gather ops. By default, those that `run` reports through `Launch.op`."""
        return ReportedOps(self.default_tracers)

    @property
    def trace_scope(self) -> Hashable:
        """Equal for the backends of a process that one tracer covers together."""
        return self

    def obstacle_to_sampling(self) -> str | None:
        """Why a trace must not be stopped while other threads launch, if it must not."""
        return None

    @functools.cached_property
    def default_tracers(self) -> list[ReportedOps]:
        """For the runtime: the running tracers that `Launch.op` reports to."""
        return []
