"""Traces everything that a client runs inside a `with` block."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.collect.checks import checked_client
from ifrt_profiling.collect.coverage import Coverage
from ifrt_profiling.collect.session import BLANK, is_blank, joined
from ifrt_profiling.feed import Event, counts_as_loss, feed_of
from ifrt_profiling.store.store import Store
from ifrt_profiling.text import foreign_ops_text
from ifrt_py import Client, ExecutionRecord, UnavailableError

MAX_RECORDS = 1_000_000


@contextlib.contextmanager
def trace(client: Client | None = None) -> Iterator[Trace]:
    """Gathers the device ops of each execution launched in the block, from any thread.

    On exit it waits for that work, and the `Trace` can then be read. XLA allows one profiler at a
    time: beside another trace or a `jax.profiler` session this raises `FailedPreconditionError`.
    If the profiler turns out not to have started, the end of the block raises `UnavailableError`.
    """
    found = Trace(store := Store())
    records: list[Any] = []
    others: list[Event] = []

    def keep(batch: Sequence[Event]) -> None:
        kept = records if isinstance(batch[0], ExecutionRecord) else others
        room = MAX_RECORDS - len(kept)
        kept.extend(batch[:room])
        store.dropped += sum(map(counts_as_loss, batch[room:]))

    client = checked_client(client)
    tracer = client.start_trace()
    try:
        with feed_of(client, keep) as subscription:
            try:
                yield found
            except Exception:
                subscription.flush()  # the trace of what went wrong is the one that is wanted
                raise
            subscription.flush()
        store.dropped += subscription.dropped
    finally:
        store.add_live(joined(records, ops := tracer.stop()), others, Coverage().writer()).finish()
        len(ops)  # a tracer may count only as it reads
        store.dropped += tracer.dropped
        store.foreign_ops = getattr(tracer, "foreign_ops", 0)
        if found.foreign_ops:
            logging.getLogger("ifrt_profiling").warning(foreign_ops_text(found.foreign_ops))
    blank = {entry.record.execution_id for entry in found.entries() if is_blank(entry, tracer)}
    if blank and not ops and not found.foreign_ops:
        raise UnavailableError(BLANK)
    store.dropped += len(blank)
