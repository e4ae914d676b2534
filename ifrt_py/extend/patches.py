"""Changes to another library that can be taken back."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    """What an instrumenter has changed. `close` puts it back, the latest change first.

    Attributes:
        is_on: False once it is closed. A wrapper that someone still holds should then do nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_on = True

    def replace(self, owner: Any, name: str, new: Any) -> None:
        """Sets an attribute of a class or a module. A later patch by someone else is not undone."""
        old = vars(owner)[name]
        setattr(owner, name, new)

        @self.callback
        def put_back() -> None:
            if vars(owner).get(name) is new:
                setattr(owner, name, old)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replaces a function with `make(function)`, which gets its name and its signature."""
        original = vars(owner)[name]
        self.replace(owner, name, functools.wraps(original)(make(original)))

    def close(self) -> None:
        self.is_on = False
        super().close()
