"""The error for a module that can only be inspected. Catching it needs no jax."""

from typing import Any

from ifrt_py.core.errors import CompileError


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
