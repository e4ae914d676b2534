"""What the leader knows about its followers."""

import json
import time
from typing import Any

from ifrt_xla.store import Store


class Followers:
    """Reads the status that each follower renews five times a second."""

    def __init__(self, store: Store, process_count: int, patience: float, stall: float) -> None:
        self._store = store
        self._patience = patience
        self._stall = stall
        self.indices = list(range(1, process_count))
        self._status: dict[int, dict[str, Any]] = {i: {"beat": -1, "done": 0} for i in self.indices}
        self._polled = time.monotonic()
        self._heard = dict.fromkeys(self.indices, self._polled)
        self._moved = dict.fromkeys(self.indices, self._polled)

    def poll(self, sent: int) -> str | None:
        """What is wrong with a follower, if anything, now that `sent` messages are out."""
        listing = self._store.listing("status")
        now, earlier = time.monotonic(), self._polled
        self._polled = now
        for index in self.indices:
            old = self._status[index]
            new = self._status[index] = json.loads(listing.get(str(index), "null")) or old
            # If this process was itself held up, the silence proves nothing.
            if new["beat"] != old["beat"] or now - earlier > self._patience / 2:
                self._heard[index] = now
            if new["done"] != old["done"] or new["done"] >= sent:
                self._moved[index] = now
            if new.get("failure"):
                return f"process {index} failed: {new['failure']}"
            if now - self._heard[index] > self._patience and not new.get("left"):
                return f"process {index} has not answered for {self._patience:g} s"
            if now - self._moved[index] > self._stall:
                return f"process {index} has been stuck for {self._stall:g} s"
        return None

    def done(self, sent: int) -> int:
        """How many messages all followers have done."""
        return min((status["done"] for status in self._status.values()), default=sent)

    def all_heard_since(self, moment: float) -> bool:
        return all(heard > moment for heard in self._heard.values())

    def all_left(self) -> bool:
        return all(status.get("left") for status in self._status.values())
