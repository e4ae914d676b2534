"""What one connection holds, by the numbers that its worker has chosen."""

from typing import TypeAlias, TypeVar

import ifrt_py as ifrt
from ifrt_remote.messages import MAX_HANDLES
from ifrt_server.remote.runners import Runner
from ifrt_server.remote.values import Value

MAX_EXECUTABLES = 4096

_Held = TypeVar("_Held", Value, Runner)
Held: TypeAlias = Value | Runner | None
"""None stands for an executable that is being made."""


class Handles:
    """The session's lock guards it.

    Attributes:
        bytes: Of its arrays, also of those that it shares.
    """

    def __init__(self) -> None:
        self._held: dict[int, Held] = {}
        self._sizes: dict[int, int] = {}
        self.bytes = 0

    def add(self, handle: int, held: Held) -> None:
        if handle in self._held:
            raise ifrt.InvalidArgumentError(f"the handle {handle} is in use")
        if len(self._held) >= MAX_HANDLES:
            raise _too_many(MAX_HANDLES, "arrays and executables")
        if not isinstance(held, Value) and len(self._held) - len(self._sizes) >= MAX_EXECUTABLES:
            raise _too_many(MAX_EXECUTABLES, "executables")
        self._held[handle] = None
        self.replace(handle, None, held)

    def replace(self, handle: int, old: Held, new: Held) -> None:
        """It also measures `new` afresh. It does nothing if the handle has been released."""
        if handle in self._held and self._held[handle] is old:
            self._held[handle] = new
            if isinstance(new, Value):
                self.bytes += new.size - self._sizes.get(handle, 0)
                self._sizes[handle] = new.size

    def get(self, handle: int, kind: type[_Held]) -> _Held:
        if not isinstance(held := self._held.get(handle), kind):
            what = "array" if kind is Value else "executable"
            raise ifrt.NotFoundError(f"this connection has no {what} with the handle {handle}")
        return held

    def release(self, handle: int) -> None:
        self._held.pop(handle, None)
        self.bytes -= self._sizes.pop(handle, 0)

    def copy(self) -> "Handles":
        """For a forked child."""
        copy = Handles()
        for handle, held in self._held.items():
            if isinstance(held, Value):
                held.is_shared = True
            if held is not None:
                copy.add(handle, held)
        return copy


def _too_many(limit: int, what: str) -> ifrt.ResourceExhaustedError:
    return ifrt.ResourceExhaustedError(
        f"the server holds {limit:,} {what} for this client; delete those that it no longer needs"
    )
