"""Threads that start when there is work and leave when there is none."""

import collections
import heapq
import itertools
import logging
import threading
from collections.abc import Callable, Hashable

from ifrt_py.system.threads import OwnThread

IDLE_SECONDS = 5.0


class Workers:
    """Runs tasks: those of one lane in order, and different lanes side by side.

    The oldest task that can run goes first, so a task may wait for any older one without
    deadlock, however few threads there are. A lane holds `max_depth` tasks; then `submit` blocks.
    """

    def __init__(self, name: str, max_threads: int = 256, max_depth: int = 1024) -> None:
        self._name = name
        self._max_threads = max_threads
        self._max_depth = max_depth
        self.reset()

    def reset(self) -> None:
        """Forgets all threads and tasks, as a forked child must."""
        # Entered as the lock itself: Ctrl-C inside a condition's `__enter__` would leave it held.
        self._lock = lock = threading.RLock()
        self._work, self._room = threading.Condition(lock), threading.Condition(lock)
        self._lanes: dict[Hashable, collections.deque[tuple[int, Callable[[], None]]]] = {}
        self._runnable: list[tuple[int, Hashable]] = []
        self._ages = itertools.count()
        self._threads = self._free = 0

    def submit(self, lane: Hashable, task: Callable[[], None]) -> None:
        """Runs `task` after all earlier tasks of `lane`: here, if there can be no thread."""
        with self._lock:
            while len(self._lanes.get(lane, ())) >= self._max_depth:
                self._room.wait()
            age = next(self._ages)
            if lane in self._lanes:
                self._lanes[lane].append((age, task))
                return
            # A thread first, and then two steps that Ctrl-C cannot part: no task is left stranded.
            if self._find_a_thread():
                self._lanes[lane] = collections.deque([(age, task)])
                heapq.heappush(self._runnable, (age, lane))
                return
        task()

    def is_idle(self, lane: Hashable) -> bool:
        """Whether `lane` has no task, running or waiting."""
        return lane not in self._lanes

    def drain(self, timeout: float | None = None) -> None:
        """Waits until there is no task."""
        with self._lock:
            self._room.wait_for(lambda: not self._lanes, timeout)

    def _find_a_thread(self) -> bool:
        """Wakes or starts one for a new lane. False if there is none, and none can be started."""
        if len(self._runnable) >= self._free and self._threads < self._max_threads:
            try:
                OwnThread(self._serve, self._name)
            except RuntimeError:  # the system's limit, or Python 3.12 once it has begun to exit
                return self._threads > 0
            self._threads += 1
            self._free += 1
        try:
            self._work.notify()
        except BaseException:  # Ctrl-C has left a dead waiter, which would swallow the next call
            self._work.notify_all()
            raise
        return True

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._work.wait_for(lambda: self._runnable, IDLE_SECONDS):
                self._threads -= 1
                self._free -= 1
                return False
            self._free -= 1
            _, lane = heapq.heappop(self._runnable)
            tasks = self._lanes[lane]
        try:
            tasks[0][1]()
        except BaseException:
            logging.getLogger("ifrt_py").exception("a task of %s failed", self._name)
        with self._lock:
            tasks.popleft()
            self._free += 1
            if tasks:
                heapq.heappush(self._runnable, (tasks[0][0], lane))
            else:
                del self._lanes[lane]
            self._room.notify_all()
        return True
