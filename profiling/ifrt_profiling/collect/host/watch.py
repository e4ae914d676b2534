"""Joins each ledger to the one watcher, which runs for as long as the process has a ledger."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ifrt_profiling.collect.host.watcher import Watcher
from ifrt_profiling.store.schema import Looks
from ifrt_py import Request, extend
from ifrt_py.extend.helpers import native, once


class HostWatch:
    """Has the watcher's `Looks` go through a ledger's stream. Without the extension, none come.

    `observer` is the stream's own, and takes the last of them once the stream has closed.
    """

    def __init__(self, stream: extend.EventStream, observer: Callable[[Any], object]) -> None:
        self._stream, self._observer = stream, observer
        self._watcher = _watchers().join(self)

    def catch_up(self) -> None:
        """Queues all that has been seen so far."""
        if self._watcher is not None and not self._stream.is_closed:
            self._watcher.catch_up()

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            try:
                watcher.catch_up()
            finally:
                _watchers().leave(self)

    def offer(self, event: Looks, request: Request) -> None:
        if self._stream.covers(request) and self._stream.is_closed:
            self._observer([event])
        elif self._stream.covers(request):
            self._stream.offer(event)


class _Watchers:
    """Starts a watcher for the first ledger of the process, and stops it after the last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: Watcher | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def join(self, member: HostWatch) -> Watcher | None:
        with self._lock:
            extension = native.extension("ifrt_profiling")
            if extension is not None and not _has_green_threads():
                self._running = self._running or Watcher(extension)
                self._running.takers += (member.offer,)
            return self._running

    def leave(self, member: HostWatch) -> None:
        with self._lock:
            if (watcher := self._running) is not None:
                watcher.takers = tuple(each for each in watcher.takers if each != member.offer)
                if not watcher.takers:
                    self._running = None
                    watcher.stop()

    def _after_fork(self) -> None:
        watcher, self._running, self._lock = self._running, None, threading.RLock()
        if watcher is not None:
            watcher.stop()


def _has_green_threads() -> bool:
    """The watcher would be a greenlet too, which runs only when the request lets it."""
    monkey = sys.modules.get("gevent.monkey")
    if has_them := monkey is not None and monkey.is_module_patched("threading"):
        logging.getLogger("ifrt_profiling").warning("under gevent, host time will have no causes")
    return bool(has_them)


@once
def _watchers() -> _Watchers:
    return _Watchers()
