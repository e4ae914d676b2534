"""A model's running totals, as Triton's statistics extension has them."""

import collections
import time
from typing import Any

from ifrt_py import serving

_STAGES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output")


class Statistics:
    """Only the event loop's thread uses it."""

    def __init__(self) -> None:
        self._counts, self._ns = collections.Counter[str](), collections.Counter[str]()
        self._rows = self._last_ms = 0
        self._executions = 0.0

    def add_success(self, ns: int, rows: int, times: serving.Times) -> None:
        """As in Triton, each member of a batch counts the whole batch's run time."""
        self._rows += rows
        self._executions += 1 / times.batch_size
        self._add(success=ns, queue=times.queue_ns, compute_infer=times.run_ns)
        self._add(compute_input=0, compute_output=0)  # copies are part of the run

    def add_failure(self, ns: int) -> None:
        self._add(fail=ns)

    def to_json(self) -> dict[str, Any]:
        stages = {each: {"count": self._counts[each], "ns": self._ns[each]} for each in _STAGES}
        return {
            "last_inference": self._last_ms,
            "inference_count": self._rows,
            "execution_count": round(self._executions),
            "inference_stats": stages,
        }

    def _add(self, **times: int) -> None:
        self._last_ms = time.time_ns() // 10**6
        self._counts.update(times.keys())
        self._ns.update(times)
