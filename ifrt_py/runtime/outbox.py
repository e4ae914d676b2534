"""Where callers leave news for the recorder's thread, with no lock and no call into it."""

import threading
from typing import Generic, TypeVar

MAX_PENDING = 262_144

_Item = TypeVar("_Item")


class Outbox(Generic[_Item]):
    """A bounded list. Any thread adds to it, and only the recorder's takes from it.

    Attributes:
        is_read: Whether anyone wants its items. While nobody does, callers need not make them.
    """

    __slots__ = ("_dropped", "_lock", "is_read", "items")

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self.reset()

    def reset(self) -> None:
        """Empties it, and has nobody read it."""
        self.is_read, self._dropped = False, 0
        self._lock = threading.RLock()  # a signal handler may add while its thread holds this
        self.items.clear()

    def has_room(self, loss: int = 1) -> bool:
        """Whether an item fits. If not, `loss` is counted as dropped."""
        if len(self.items) < MAX_PENDING:
            return True
        with self._lock:
            self._dropped += loss
        return False

    def add(self, item: _Item, loss: int = 1) -> None:
        if self.has_room(loss):
            self.items.append(item)

    def take(self) -> list[_Item]:
        """Removes what it holds now, while other threads go on adding."""
        taken = self.items[:]
        del self.items[: len(taken)]
        return taken

    def take_dropped(self) -> int:
        """How much has been dropped since the last call."""
        with self._lock:
            dropped, self._dropped = self._dropped, 0
        return dropped
