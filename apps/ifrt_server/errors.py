"""What each error becomes for a caller, over HTTP, gRPC or the socket."""

import logging

import ifrt_py as ifrt
from ifrt_py import extend


class UnauthenticatedError(ifrt.InvalidArgumentError):
    """The request lacks the server's token."""


class BodyTooLargeError(ifrt.InvalidArgumentError):
    """The request is refused before all of it is read."""


class BodyTooSlowError(ifrt.DeadlineExceededError):
    """The client did not send all of it in time."""


# The first class that fits gives the HTTP status, and the name of gRPC's code.
_STATUSES: dict[type[BaseException], tuple[int, str]] = {
    UnauthenticatedError: (401, "UNAUTHENTICATED"),
    BodyTooSlowError: (408, "DEADLINE_EXCEEDED"),
    BodyTooLargeError: (413, "RESOURCE_EXHAUSTED"),
    ifrt.InvalidArgumentError: (400, "INVALID_ARGUMENT"),
    ifrt.NotFoundError: (404, "NOT_FOUND"),
    ifrt.ResourceExhaustedError: (429, "RESOURCE_EXHAUSTED"),
    ifrt.CancelledError: (499, "CANCELLED"),
    ifrt.UnimplementedError: (501, "UNIMPLEMENTED"),
    ifrt.FailedPreconditionError: (503, "UNAVAILABLE"),  # the queue is closed
    ifrt.UnavailableError: (503, "UNAVAILABLE"),
    ifrt.DeadlineExceededError: (504, "DEADLINE_EXCEEDED"),
    BaseException: (500, "INTERNAL"),
}


def http_status(error: BaseException) -> int:
    return _statuses_of(error)[0]


def grpc_code(error: BaseException) -> str:
    return _statuses_of(error)[1]


def message_for_caller(error: Exception) -> str:
    """Any other error than ours is a bug, whose text may say anything, so it goes to the log."""
    if isinstance(error, ifrt.Error):
        return extend.error_text(error).partition(": ")[2]
    logging.getLogger("ifrt_server").error("a request failed", exc_info=error)
    return "the server failed; its log has the cause"


def as_error(error: Exception) -> ifrt.Error:
    """The same as an error, for a worker."""
    if isinstance(error, ifrt.Error):
        return error
    if isinstance(error, MemoryError):
        return ifrt.ResourceExhaustedError("the server has run out of memory")
    return ifrt.ExecutionError(message_for_caller(error))


def _statuses_of(error: BaseException) -> tuple[int, str]:
    return next(statuses for kind, statuses in _STATUSES.items() if isinstance(error, kind))
