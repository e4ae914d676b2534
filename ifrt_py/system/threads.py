"""The runtime's own threads."""

import _thread
import os
import threading
from collections.abc import Callable

from ifrt_py.system.latch import Latch

_are_listed = True


def stop_listing() -> None:
    """Keeps later ones out of `threading.enumerate`, for a program that does not know of us.

    Such a program may wait for every thread that it can see.
    """
    global _are_listed
    _are_listed = False


class OwnThread:
    """A daemon thread, which starts at once."""

    def __init__(self, work: Callable[[], object], name: str) -> None:
        self._process, self._ended = os.getpid(), Latch()
        self._ident: int | None = None
        if _are_listed:
            threading.Thread(target=self._run, args=(work,), name=name, daemon=True).start()
        else:
            _thread.start_new_thread(self._run, (work,))

    def is_alive(self) -> bool:
        """In a forked child, it is not."""
        return self._process == os.getpid() and not self._ended.is_open

    def is_current(self) -> bool:
        return self._ident == threading.get_ident()

    def join(self, timeout: float) -> None:
        self._ended.wait(timeout)

    def _run(self, work: Callable[[], object]) -> None:
        self._ident = threading.get_ident()
        try:
            work()
        finally:
            self._ident = None
            self._ended.open()
