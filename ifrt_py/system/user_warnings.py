"""Warnings that name the user's line, however many of our own calls lie in between."""

import sys
import traceback
import warnings


def warn(message: str) -> None:
    """Gives a `RuntimeWarning` at the nearest caller outside `ifrt_py`."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "ifrt_py":
            break
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
