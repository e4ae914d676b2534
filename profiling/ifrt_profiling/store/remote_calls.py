"""A worker and its server each record a remote call. Read together, it must count once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_profiling.store.columns import NONE, Codes, Column, Table, grouped
from ifrt_py.extend import PROMPT_TOKENS_COUNTER, REMOTE_PLATFORM


def copies_of_remote_calls(
    records: Table, codes: Codes, details: Sequence[Any]
) -> tuple[Column, dict[int, int]]:
    """Whether to drop each record, and for each such record with ops, the row that gets them.

    The server's records stay, as they have the batches and all the workers' rivals. Of a generation
    the worker's stay, as only they have its tokens.
    """
    remote = [
        code
        for code in np.unique(records.devices).tolist()
        if any(label.startswith(f"{REMOTE_PLATFORM}:") for label in codes[code] or ())
    ]
    if not remote:
        return np.zeros(records.size, bool), {}
    ids, has_detail = records.request_id, records.detail != NONE
    of_worker = np.isin(records.devices, remote) & (ids != NONE)
    of_server = np.isin(ids, ids[of_worker]) & ~np.isin(records.writer, records.writer[of_worker])
    of_worker &= np.isin(ids, ids[of_server])
    detailed = {
        row: details[records.detail[row]] for row in np.flatnonzero(of_worker & has_detail).tolist()
    }
    prompts = [row for row, detail in detailed.items() if PROMPT_TOKENS_COUNTER in detail.counters]
    dropped: Column = np.where(np.isin(ids, ids[prompts]), of_server, of_worker)

    sampled = [row for row, detail in detailed.items() if detail.samples and dropped[row]]
    rows = np.flatnonzero(of_server & np.isin(ids, ids[sampled]))
    by_request = {number: rows[places] for number, places in grouped(ids[rows]).items()}
    began = records.start_ns + records.dispatch_ns + records.queue_ns

    def same_run(row: int) -> int:
        candidates = by_request[ids[row]]
        return int(candidates[np.argmin(np.abs(began[candidates] - began[row]))])

    return dropped, {row: same_run(row) for row in sampled}
