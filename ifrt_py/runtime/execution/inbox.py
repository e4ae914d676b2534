"""Where an observed client's calls leave their executions for the recorder's thread."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.record import ExecutionRecord
from ifrt_py.runtime.execution.producers import Producers
from ifrt_py.runtime.outbox import Outbox
from ifrt_py.runtime.request import Request, Step

LaunchHook: TypeAlias = Callable[[int, CustomOptions, Request | None, Any], object]
"""Takes a record's id, its custom options, its whole request if it has one, and its `Launch`."""
Hooks: TypeAlias = tuple[tuple[LaunchHook, Callable[[BaseException], None]], ...]
"""Each hook, with the function that takes its errors."""


class Unlaunched(NamedTuple):
    """The record of a request that will not be launched. `id` says when that was decided."""

    id: int
    record: ExecutionRecord
    step: Step


class Inbox:
    """A client has one while it has observers.

    Attributes:
        launched: The `Execution`s that have been launched.
        records: The records of what finished inside its call, which the fast path makes itself.
        plain_records: What makes those, from cpp/records.cc; or None.
        producers: Which of the executions in flight makes which arrays.
    """

    __slots__ = ("hooks", "launched", "plain_records", "producers", "records", "unlaunched")

    def __init__(self) -> None:
        self.hooks: Hooks = ()
        self.launched = Outbox[Any]()
        self.unlaunched = Outbox[Unlaunched]()
        self.records = Outbox[ExecutionRecord]()
        self.plain_records: Any = None
        self.producers = Producers()
