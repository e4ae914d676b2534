"""How a request ended, worked out from the code of the error that its caller got."""

from typing import Literal, TypeAlias, get_args

from ifrt_py.core.errors import Code, Error, code_of, message_of

Outcome: TypeAlias = Literal["ok", "failed", "refused", "cancelled", "deadline"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
LONGEST_ERROR = 2000

_BY_CODE: dict[Code, Outcome] = {"DEADLINE_EXCEEDED": "deadline", "CANCELLED": "cancelled"}
_WAS_ACCEPTED = "ifrt_was_accepted"


def note_acceptance(error: BaseException, *, was_accepted: bool) -> bool:
    """Says whether the work had been accepted when `error` came. False if that was said before.

    A code cannot say this: a full queue and a device without memory have the same one. The fact
    travels with the exception, as the request that it ends may be far up the caller's stack.
    """
    is_first = _WAS_ACCEPTED not in vars(error)
    vars(error).setdefault(_WAS_ACCEPTED, was_accepted)
    return is_first


def reworded(error: Error, message: str) -> Error:
    """A copy of `error` with another message, for which acceptance has not been noted."""
    copy = type(error).__new__(type(error))  # a subclass's constructor may take anything
    vars(copy).update(vars(error))
    vars(copy).pop(_WAS_ACCEPTED, None)
    copy.args = (message,)
    return copy


def outcome_of(error: BaseException | None) -> Outcome:
    """The outcome of a request whose caller got `error`. No other code decides this."""
    if error is None:
        return "ok"
    if isinstance(error, BaseExceptionGroup):
        return outcome_of(error.exceptions[0])
    code = code_of(error)
    was_accepted = vars(error).get(_WAS_ACCEPTED, code != "INVALID_ARGUMENT")
    return _BY_CODE.get(code, "failed") if was_accepted else "refused"


def error_text(error: BaseException) -> str:
    """An error as a record keeps it. A long one keeps its head and its tail, where the cause is."""
    text, half = f"{type(error).__name__}: {message_of(error)}", LONGEST_ERROR // 2
    return text if len(text) <= LONGEST_ERROR else f"{text[:half]} [...] {text[-half:]}"
