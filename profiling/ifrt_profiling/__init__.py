"""Where each request's time went: ledgers, traces, samples, exporters and reports.

The exporters that need an extra are the modules `opentelemetry`, `prometheus` and `perfetto`.
"""

from ifrt_profiling.books import RequestSummary
from ifrt_profiling.explanation import Explanation
from ifrt_profiling.file_marks import Gaps
from ifrt_profiling.hosts import gather
from ifrt_profiling.ledger import Ledger
from ifrt_profiling.loading import load
from ifrt_profiling.op_totals import Comparison
from ifrt_profiling.sampler import Sampler
from ifrt_profiling.stragglers import straggler
from ifrt_profiling.summary import Summary, summarize
from ifrt_profiling.table import to_table, write_csv
from ifrt_profiling.traces import Trace
from ifrt_profiling.tracing import trace
from ifrt_py import ExecutionRecord, Op

__all__ = [
    "Comparison",
    "ExecutionRecord",
    "Explanation",
    "Gaps",
    "Ledger",
    "Op",
    "RequestSummary",
    "Sampler",
    "Summary",
    "Trace",
    "gather",
    "load",
    "straggler",
    "summarize",
    "to_table",
    "trace",
    "write_csv",
]
