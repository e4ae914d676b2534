"""Checks of the arguments that callers pass."""

from collections.abc import Iterable

from ifrt_py import Client, InvalidArgumentError


def check_client(client: object) -> None:
    """None stands for the whole process. It is easy to pass an executable instead."""
    if client is not None and not isinstance(client, Client):
        raise InvalidArgumentError(
            f"expected a Client from get_client, got {type(client).__name__}"
        )


def option_names(parameter: str, names: Iterable[str]) -> tuple[str, ...]:
    """A list of custom options' names, checked."""
    listed = () if isinstance(names, str) else tuple(names)
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in listed):
        raise InvalidArgumentError(f"{parameter} should be a list of option names, got {names!r}")
    return tuple(dict.fromkeys(listed))
