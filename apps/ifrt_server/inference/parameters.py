"""A request's `parameters`: Triton's own, and the rest as custom options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ifrt_py as ifrt
from ifrt_profiling.collect.http import bounded
from ifrt_profiling.text import ROUTE

_LOWEST = 2**63 - 1
_TRITONS = ("priority", "timeout", "headers", "binary_data_output")
_SEQUENCES = ("sequence_id", "sequence_start", "sequence_end")


class Parameters(NamedTuple):
    """What they mean for the queue.

    Attributes:
        priority: As `Queue.submit` takes it.
        patience: The seconds for which it may wait for its launch, or None.
    """

    custom_options: ifrt.CustomOptions
    priority: int
    patience: float | None


def read(given: Mapping[str, Any], backend: str) -> Parameters:
    """`backend` is the name of the model's."""
    if any(given.get(name) for name in _SEQUENCES):
        raise ifrt.InvalidArgumentError("this server's models keep no state; send no sequence_id")
    options = {
        name: bounded(value) if name == "tenant" else value
        for name, value in given.items()
        if name not in _TRITONS + _SEQUENCES and not name.startswith("triton_")
    }
    # With these a caller could hide from the books, or change how the device works for everyone.
    for name in options:
        if name in (ifrt.PROFILING_KEY, ROUTE) or name.lower().startswith(("ifrt.", f"{backend}.")):
            raise ifrt.InvalidArgumentError(f"the parameter {name:.100} is the server's; rename it")
    level, microseconds = (_count(given, name) for name in ("priority", "timeout"))
    # For Triton, 1 goes first. Its default, 0, goes after all that name a level.
    priority = _LOWEST - min(level, _LOWEST - 1) if level else 0
    return Parameters(ifrt.CustomOptions(options), priority, microseconds / 1e6 or None)


def _count(given: Mapping[str, Any], name: str) -> int:
    if type(value := given.get(name, 0)) is not int or not 0 <= value < 2**64:
        raise ifrt.InvalidArgumentError(f"the parameter {name} should be a whole number, 0 or more")
    return value


def check_of_tensor(name: str, given: Mapping[str, Any]) -> None:
    """Refuses what Triton's other extensions put on a tensor. Ignoring it would be wrong."""
    for extension in ("shared_memory_region", "classification"):
        if extension in given:
            raise ifrt.InvalidArgumentError(
                f"{name:.100} asks for {extension}, which this server lacks; send plain tensors"
            )
