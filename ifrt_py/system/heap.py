"""The process's own memory."""

import contextlib


def release_free_memory() -> None:
    """Gives the system back what the C library has kept of freed memory, where it can."""
    import ctypes

    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
