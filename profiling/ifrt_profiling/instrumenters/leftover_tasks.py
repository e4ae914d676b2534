"""Takes a request away from the tasks that are still running when its application has returned.

Services often start a worker, such as a batcher, in their first request. Its task inherits that
request, whose tenant would then pay for everyone's work for as long as the process lives.
"""

import asyncio
import contextlib
import threading
import time

from ifrt_profiling.collect import http, tasks
from ifrt_py import Request

_MAX_LOAD = 0.005  # of the event loop's time, as each search goes through all its tasks


class LeftoverTasks(threading.local):
    """Each thread has its own event loop."""

    def __init__(self) -> None:
        self._returned: set[int] = set()
        self._next_search = 0.0

    def release(self, request: Request) -> None:
        """Does so now, or under heavy traffic when a later request returns."""
        self._returned.add(request.id)
        if (began := time.perf_counter()) < self._next_search:
            return
        with contextlib.suppress(RuntimeError):  # the server runs on another library, as trio
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                own = tasks.request_of(task)
                if own and own.id in self._returned and (context := tasks.context_of(task)):
                    context.run(http.inherit_nothing)
        self._returned.clear()
        self._next_search = began + (time.perf_counter() - began) / _MAX_LOAD
