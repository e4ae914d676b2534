"""Custom options that apply to every execution of a thread or task."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from ifrt_py.core.custom_options import NO_OPTIONS, CustomOptions

AMBIENT: ContextVar[CustomOptions] = ContextVar("ifrt_custom_options", default=NO_OPTIONS)


@contextlib.contextmanager
def custom_options(options: Mapping[str, object]) -> Iterator[CustomOptions]:
    """Adds `options` to every execution of this thread or task, and yields all that now apply.

    Scopes nest. An inner scope's keys win over an outer one's, and a call's own keys over both.
    """
    merged = with_ambient(CustomOptions(options))
    token = AMBIENT.set(merged)
    try:
        yield merged
    finally:
        AMBIENT.reset(token)


def with_ambient(own: CustomOptions | None) -> CustomOptions:
    """The ambient options, overridden by `own`."""
    ambient = AMBIENT.get()
    if not own:
        return ambient
    return ambient | own if ambient else own
