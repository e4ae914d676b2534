"""Where each request's time went: ledgers, traces, samples, exporters and reports.

The exporters that need an extra are the modules `opentelemetry`, `prometheus` and `perfetto`.
"""

from ifrt_profiling.analysis.books import RequestSummary
from ifrt_profiling.analysis.changes.comparison import Diff
from ifrt_profiling.analysis.changes.diff import diff
from ifrt_profiling.analysis.explanation import Explanation
from ifrt_profiling.analysis.op_totals import Comparison
from ifrt_profiling.analysis.stragglers import straggler
from ifrt_profiling.analysis.summary import Summary, summarize
from ifrt_profiling.analysis.trace import Trace, load
from ifrt_profiling.collect.gathering import gather
from ifrt_profiling.collect.ledger import Ledger
from ifrt_profiling.collect.sampler import Sampler
from ifrt_profiling.collect.tracing import trace
from ifrt_profiling.instrumenters.instrumentation import instrument
from ifrt_profiling.report.table import to_table, write_csv
from ifrt_profiling.store.gaps import Gaps
from ifrt_py import ExecutionRecord, Op

__all__ = [
    "Comparison",
    "Diff",
    "ExecutionRecord",
    "Explanation",
    "Gaps",
    "Ledger",
    "Op",
    "RequestSummary",
    "Sampler",
    "Summary",
    "Trace",
    "diff",
    "gather",
    "instrument",
    "load",
    "straggler",
    "summarize",
    "to_table",
    "trace",
    "write_csv",
]
