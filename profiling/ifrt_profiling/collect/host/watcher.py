"""The thread that looks at late requests: when it wakes, and how much CPU time it may take."""

import asyncio
import contextlib
import gc
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ifrt_profiling.collect.host.open_requests import CALM_PERIOD_NS, PERIOD_NS, OpenRequests
from ifrt_profiling.store.schema import Looks
from ifrt_py import Request, extend
from ifrt_py.extend.helpers import OwnThread

MAX_LOAD, _AVERAGED_NS = 0.02, 2 * 10**9  # of a core
_LONGEST_PAUSE_NS = 10**9


class Watcher:
    """It runs until `stop`.

    Attributes:
        takers: Each gets every event, with the request that it is about.
    """

    def __init__(self, extension: Any) -> None:
        self.takers: tuple[Callable[[Looks, Request], object], ...] = ()
        self._native, self._peeker = extension, extension.Peeker(extend.REQUEST)
        self._open = OpenRequests(extension, self._peeker.take, self._publish)
        self._planned_ns: float = math.inf
        self._is_asleep = self._is_stopped = self._has_failed = False
        self._alarm, self._lock = queue.SimpleQueue[None](), threading.RLock()
        self._thread = OwnThread(self._serve, "ifrt-watch")
        gc.callbacks.append(extension.on_collection)
        self._stop_hearing = extend.watch_blocks(self._note)

    def stop(self) -> None:
        self._is_stopped = True
        self._stop_hearing()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._native.on_collection)
        if self._thread.is_alive():
            self._peeker.stop()
            self._alarm.put(None)
            self._thread.join(1.0)

    def catch_up(self) -> None:
        """Takes a round on this thread, and hands on all that has been seen."""
        with self._lock:
            due_ns = self._round()
            self._open.publish_all()
            if due_ns < math.inf:  # it may have taken the request that was to wake the watcher
                self._alarm.put(None)

    def _note(self, request: Request) -> None:
        loop = asyncio._get_running_loop()
        task = loop and asyncio.current_task(loop)
        self._open.entered.append((request, threading.get_ident(), task))
        if self._is_asleep:
            self._is_asleep, self._planned_ns = False, min(self._planned_ns, request.received_ns)
            self._peeker.expect_watcher(request.received_ns)
            self._alarm.put(None)

    def _serve(self) -> None:
        self._open.watcher_id = threading.get_native_id()
        used_ns, earned_ns = 0, 0.0  # its CPU time so far, and by when that is within its share
        while not self._is_stopped:
            has_traffic = bool(self._open.entered)
            with self._lock:
                due_ns = self._round()
            now, spent_ns = time.monotonic_ns(), time.thread_time_ns() - used_ns
            used_ns += spent_ns
            earned_ns = max(earned_ns, now - _AVERAGED_NS) + spent_ns / MAX_LOAD
            period_ns = PERIOD_NS if self._open.has_late else CALM_PERIOD_NS
            earned_ns = min(earned_ns, now + _LONGEST_PAUSE_NS)
            self._planned_ns = soonest = max(now + period_ns, earned_ns)
            if not has_traffic:  # then the next request has to wake it
                self._planned_ns, self._is_asleep = max(due_ns, now + PERIOD_NS, earned_ns), True
                if self._open.entered:  # one came before it could know that
                    self._planned_ns = soonest
            self._sleep()
            self._is_asleep = False

    def _sleep(self) -> None:
        self._peeker.expect_watcher(self._planned_ns)
        seconds = (self._planned_ns - time.monotonic_ns()) / 1e9
        if seconds > 0 and not self._is_stopped:
            with contextlib.suppress(queue.Empty):
                self._alarm.get(timeout=None if seconds == math.inf else seconds)

    def _round(self) -> float:
        try:
            return self._open.round(self._planned_ns)
        except Exception:
            self._open.forget_all()
            has_failed, self._has_failed = self._has_failed, True
            if not has_failed:
                logging.getLogger("ifrt_profiling").exception("some host time will have no cause")
            return math.inf

    def _publish(self, event: Looks, request: Request) -> None:
        for take in self.takers:
            take(event, request)
