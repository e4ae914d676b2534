"""Every error that the library raises. The names follow XLA's status codes."""

import concurrent.futures
import difflib
from collections.abc import Iterable
from typing import ClassVar, Literal, TypeAlias

Code: TypeAlias = Literal[
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "DEADLINE_EXCEEDED",
    "CANCELLED",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
    "UNIMPLEMENTED",
    "UNAVAILABLE",
    "DATA_LOSS",
    "COMPILE_FAILED",
    "EXECUTION_FAILED",
]


class Error(Exception):
    """The base of all errors of this library.

    Attributes:
        code: Its kind, as a word that can cross a connection. A subclass has its parent's.
    """

    code: ClassVar[Code] = "UNKNOWN"


class InvalidArgumentError(Error, ValueError):
    """The caller passed something that can never work."""

    code = "INVALID_ARGUMENT"


class NotFoundError(Error, LookupError):
    """A backend, option, key or file does not exist."""

    code = "NOT_FOUND"


class DeadlineExceededError(Error, TimeoutError):
    """The time allowed ran out."""

    code = "DEADLINE_EXCEEDED"


class CancelledError(Error):
    """The request was withdrawn before it ran."""

    code = "CANCELLED"


class FailedPreconditionError(Error):
    """The object is in a state in which it cannot do this: closed, deleted, busy or forked."""

    code = "FAILED_PRECONDITION"


class ResourceExhaustedError(Error):
    """Memory or a bounded queue is full."""

    code = "RESOURCE_EXHAUSTED"


class UnimplementedError(Error):
    """The backend cannot do this."""

    code = "UNIMPLEMENTED"


class UnavailableError(Error):
    """A device, package or peer that is needed is not there."""

    code = "UNAVAILABLE"


class DataLossError(Error):
    """A stored file is damaged."""

    code = "DATA_LOSS"


class CompileError(Error):
    """A program cannot be read, traced or compiled."""

    code = "COMPILE_FAILED"


class ExecutionError(Error):
    """An execution failed after it was launched."""

    code = "EXECUTION_FAILED"


def code_of(error: BaseException) -> Code:
    """The code of one of our errors, or the nearest one for anyone else's exception."""
    if isinstance(error, Error):
        return error.code
    if isinstance(error, TimeoutError):
        return "DEADLINE_EXCEEDED"
    # What is no `Exception` is asyncio's cancellation, Ctrl-C, or a generator that is closed.
    if isinstance(error, concurrent.futures.CancelledError) or not isinstance(error, Exception):
        return "CANCELLED"
    return "UNKNOWN"


def error_from_code(code: str, message: str) -> Error:
    """An error of the class that has `code`, or an `ExecutionError` if none has."""
    ours = (kind for kind in Error.__subclasses__() if kind.__module__ == __name__)
    return next((kind for kind in ours if kind.code == code), ExecutionError)(message)


def message_of(error: BaseException) -> str:
    """`str(error)`, which may be anyone's code and may raise."""
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def not_found(what: str, name: object, known: Iterable[str]) -> NotFoundError:
    """The error for an unknown name, with the closest names or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(name).lower(), names):
        hint = f"did you mean {' or '.join(map(repr, close))}?"
    else:
        hint = f"choose from {', '.join(map(repr, names))}" if names else "there are none"
    return NotFoundError(f"no {what} named {name!r}; {hint}")
