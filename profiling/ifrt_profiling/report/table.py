"""Records as columns: for a dataframe or a CSV file."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ifrt_profiling.analysis.stragglers import straggler
from ifrt_profiling.text import option_text
from ifrt_py import PROFILING_KEY, ExecutionRecord
from ifrt_py.system import files

MAX_NAMED_COLUMNS = 256

_FIELDS = (
    *("key", "executable", "id", "execution_id", "launch_id", "process_index", "start_ns"),
    *("dispatch_ns", "queue_ns", "run_ns", "total_ns", "batch_size", "estimated", "error"),
)


def to_table(records: Iterable[ExecutionRecord]) -> dict[str, list[Any]]:
    """Columns of equal length, as `pandas.DataFrame`, `polars.DataFrame` and `pyarrow.table` take.

    Each custom option is a column `option.NAME`, and each counter `counter.NAME`, with None where
    a record lacks it. Past 256 names, the rest are JSON in `other_options` or `other_counters`.
    """
    rows = list(records)
    options = [{k: v for k, v in r.custom_options.items() if k != PROFILING_KEY} for r in rows]
    return {
        **{field: [getattr(record, field) for record in rows] for field in _FIELDS},
        "straggler": [time and time.device for time in map(straggler, rows)],
        **_spread("option", options),
        **_spread("counter", [record.counters for record in rows]),
    }


def write_csv(records: Iterable[ExecutionRecord], path: files.FilePath) -> None:
    """Writes `to_table` as UTF-8. Text that a spreadsheet would run gets a `'` in front."""
    table = to_table(records)
    with files.replacing(path) as raw:
        text = io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(table)
        writer.writerows(map(_cell, row) for row in zip(*table.values(), strict=True))
        text.detach()


def _spread(prefix: str, maps: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = list(dict.fromkeys(name for values in maps for name in values))
    named = names[:MAX_NAMED_COLUMNS]
    columns = {f"{prefix}.{name}": [values.get(name) for values in maps] for name in named}
    if rest := set(names[MAX_NAMED_COLUMNS:]):
        others = ({k: v for k, v in values.items() if k in rest} for values in maps)
        columns[f"other_{prefix}s"] = [json.dumps(values) if values else None for values in others]
    return columns


def _cell(value: Any) -> Any:
    if isinstance(value, tuple):
        return option_text(value)
    if isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r\n'")
    ):
        return "'" + value
    return value
