"""Learns how long each route's requests usually take, and so when one of them is late."""

import collections
import statistics

from ifrt_profiling.text import ROUTE
from ifrt_py import Request

MAX_ROUTES = 1024
SOONEST_NS = 5_000_000
"""No request is late before this."""

_REMEMBERED, _ENOUGH = 128, 16
_UNKNOWN_NS = 10_000_000
_MARGIN, _SLACK_NS = 1.25, 2_000_000


class _Limit:
    """A little more than the median of the latest times."""

    def __init__(self) -> None:
        self.ns = _UNKNOWN_NS
        self._times, self._count = collections.deque[int](maxlen=_REMEMBERED), 0

    def add(self, ns: int) -> None:
        self._times.append(ns)
        self._count += 1
        if self._count % _ENOUGH == 0:
            self.ns = max(int(statistics.median(self._times) * _MARGIN) + _SLACK_NS, SOONEST_NS)


class Usual:
    """Requests without a route count as one route, and so do those of the routes past the bound.

    A route has two limits: for the time until a request's first execution, and for its whole time.
    With only the second, a slow tokenizer would be over before the request was late.
    """

    def __init__(self) -> None:
        self._limits: dict[object, tuple[_Limit, _Limit]] = {None: (_Limit(), _Limit())}

    def learn(self, ended: Request) -> None:
        first, whole = self._limits_of(ended)
        first.add((ended.first_use_ns or ended.ended_ns) - ended.received_ns)
        whole.add(ended.ended_ns - ended.received_ns)

    def late_at(self, request: Request) -> int:
        """When it was late, or will be unless it launches or ends first."""
        first, whole = self._limits_of(request)
        due = request.received_ns + first.ns
        return request.received_ns + whole.ns if 0 < request.first_use_ns <= due else due

    def _limits_of(self, request: Request) -> tuple[_Limit, _Limit]:
        route = request.custom_options.get(ROUTE)
        if route not in self._limits and len(self._limits) <= MAX_ROUTES:
            self._limits[route] = _Limit(), _Limit()
        return self._limits.get(route) or self._limits[None]
