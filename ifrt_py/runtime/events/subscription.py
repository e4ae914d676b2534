"""An observer's link to a client."""

import abc
from typing import Self


class Subscription(abc.ABC):
    """Delivers records to one observer, on a thread of its own. Made by `Client.observe`.

    An observer that raises or blocks harms no execution and no other observer.

    Attributes:
        errors: How many of the observer's calls raised. The first is logged.
        dropped: How many records it missed by falling `MAX_BACKLOG` behind. The first is logged.
    """

    errors: int
    dropped: int

    @abc.abstractmethod
    def flush(self, timeout: float | None = None) -> None:
        """Waits for the work in flight, then at most `timeout` for the observer to take it all."""

    @abc.abstractmethod
    def close(self) -> None:
        """Delivers the records of what has ended, and detaches. Gives up on a stuck observer."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
