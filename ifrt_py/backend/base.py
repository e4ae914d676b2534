"""A kind of device, with its compiler and its memory."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

from ifrt_py.backend.conformance import Conformance
from ifrt_py.backend.executable import BaseExecutable
from ifrt_py.backend.memory import Memory
from ifrt_py.backend.option import Option
from ifrt_py.backend.parts import Packer, Profiler, Serializer
from ifrt_py.core.compile_options import CompileOptions, Setting
from ifrt_py.core.errors import (
    Error,
    not_found,
)
from ifrt_py.core.program import Program

# The one set of option values that a constructor or a compile sees, whatever is set meanwhile.
_PINNED_OPTIONS: ContextVar[Mapping[str, Setting] | None] = ContextVar("pinned", default=None)


class Backend(Memory, Serializer, Packer, Profiler, abc.ABC):
    """One client's backend. A subclass needs a `name` and `compile`; the rest has defaults.

    The constructor takes the creation options of `get_client`, and raises `UnavailableError` if
    the device is absent. The optional parts are in its base classes: `Devices`, `Memory`,
    `Serializer`, `Packer` and `Profiler`.

    Attributes:
        formats: The values of `Program.format` that it compiles. An instance may set its own.
        options: The backend options that users may set.
        conformance: Its gaps in the conformance suite, and the optional parts that it takes.
        survives_fork: Whether its clients stay open in a forked child. It must then see to its own
            threads and connections, with `os.register_at_fork`.
    """

    formats: Sequence[str] = ("stablehlo",)
    options: ClassVar[Sequence[Option]] = ()
    conformance: ClassVar[Conformance] = Conformance()
    survives_fork: ClassVar[bool] = False
    # The client sets this to its view of the options. A subclass need not call `__init__`.
    _option_values: Callable[[], Mapping[str, Setting]] | None = None

    @abc.abstractmethod
    def compile(self, program: Program, options: CompileOptions) -> BaseExecutable:
        """Compiles `program` for `options.devices`, which the runtime has filled in."""

    def option(self, name: str) -> Any:
        """A backend option's value, for the constructor and `compile`. `run` asks its `Launch`."""
        if (values := _PINNED_OPTIONS.get()) is None:
            attached = self._option_values
            values = attached() if attached else {o.name: o.default for o in self.options}
        if name not in values:
            raise not_found(f"option of backend {self.name!r}", name, values)
        return values[name]

    def close(self) -> None:
        """Releases the device. The work in flight has ended."""

    def adopt(self, jitted: Any, client: Any) -> Callable[..., Any] | None:
        """For `ifrt.jit`: a function that runs the code that JAX itself compiles for `jitted`.

        With None, each of its traces becomes a `Program` for `compile`.
        """
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


@contextlib.contextmanager
def calling_backend(
    values: Mapping[str, Setting], kind: type[Error], failure: str
) -> Iterator[None]:
    """Has a backend's code see one set of option values, and turns its exceptions into `kind`."""
    token = _PINNED_OPTIONS.set(values)
    try:
        yield
    except Error:
        raise
    except Exception as cause:
        raise kind(f"{failure}: {type(cause).__name__}: {cause}") from cause
    finally:
        _PINNED_OPTIONS.reset(token)
