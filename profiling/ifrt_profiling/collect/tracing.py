"""Traces everything that runs inside a `with` block."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.collect.checks import check_client
from ifrt_profiling.collect.coverage import Coverage, watch
from ifrt_profiling.collect.session import BLANK, Session
from ifrt_profiling.store.store import Store
from ifrt_profiling.text import foreign_ops_text
from ifrt_py import Client, Error, ExecutionRecord, UnavailableError, extend

MAX_RECORDS = 1_000_000


@contextlib.contextmanager
def trace(client: Client | None = None) -> Iterator[Trace]:
    """Gathers the device ops of each execution launched in the block, from any thread.

    With no `client`, it covers every client of the process, also one that the block makes.
    On exit it waits for that work, and the `Trace` can then be read. XLA allows one profiler at a
    time: beside another trace or a `jax.profiler` session this raises `FailedPreconditionError`.
    If the profiler turns out not to have started, the end of the block raises `UnavailableError`.
    """
    check_client(client)
    session, store = Session(), Store()
    records: list[Any] = []
    others: list[extend.Event] = []
    refusals: list[Error] = []

    def keep(batch: Sequence[extend.Event]) -> None:
        kept = records if isinstance(batch[0], ExecutionRecord) else others
        room = MAX_RECORDS - len(kept)
        kept.extend(batch[:room])
        store.dropped += sum(map(extend.counts_as_loss, batch[room:]))

    def cover(each: extend.ClientState) -> None:
        try:
            session.cover(each)
        except Error as error:  # it must not stop the making of a client
            if client is not None or each.refusal is None:
                refusals.append(error)

    coverage = Coverage(client)
    try:
        with contextlib.ExitStack() as running:
            running.callback(session.stop)
            running.callback(coverage.close)
            running.callback(watch(client, cover))
            if refusals:
                raise refusals[0]
            stream = running.enter_context(extend.subscribe(keep, client))
            try:
                yield Trace(store)
            except Exception:
                stream.flush()  # the trace of what went wrong is the one that is wanted
                raise
            stream.flush()
        store.dropped += stream.dropped
    finally:
        entries = session.take(records)
        store.dropped += sum(tracer.dropped for tracer in session.tracers)
        store.foreign_ops = sum(tracer.foreign_ops for tracer in session.tracers)
        store.add_live(entries, others, coverage.writer()).finish()
    if refusals:
        raise refusals[0]
    _warn_of_plain_jax(store.foreign_ops, has_traced=bool(session.tracers))
    blank = {e.record.execution_id: why for e in entries if (why := session.why_blank(e))}
    if BLANK in blank.values() and not store.foreign_ops and not any(e.ops for e in entries):
        raise UnavailableError(BLANK)
    for obstacle in set(blank.values()) - {BLANK}:
        logging.getLogger("ifrt_profiling").warning("some executions have no ops: %s", obstacle)
    store.dropped += len(blank)


def _warn_of_plain_jax(foreign_ops: int, *, has_traced: bool) -> None:
    log = logging.getLogger("ifrt_profiling")
    if foreign_ops:
        log.warning(foreign_ops_text(foreign_ops))
    elif not has_traced and "jax" in sys.modules:
        log.warning(
            "the process has no client, so nothing was traced; "
            "for plain JAX, call ifrt_xla.instrument() first, or use ifrt.jit"
        )
