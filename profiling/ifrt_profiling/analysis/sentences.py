"""An explanation as it prints."""

from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from ifrt_profiling.analysis.books import UNFINISHED, Books
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.analysis.compile_waits import compile_waits
from ifrt_profiling.analysis.explanation import Explanation, Holder, by_option
from ifrt_profiling.analysis.idle import matters
from ifrt_profiling.analysis.wording import (
    IDLE_WAIT,
    LISTED,
    Wording,
    generation_text,
    unnamed_work,
)
from ifrt_profiling.text import clock_text, counted, duration_text

_ENDINGS = {
    "ok": "succeeded after {}",
    "failed": "failed after {}",
    "refused": "was refused after {}",
    "cancelled": "was cancelled after {}",
    "deadline": "missed its deadline after {}",
    "unfinished": "had not ended after {}",
}
_PARTS = {
    "host": "It spent {} on the host, outside any execution.",
    "unrecorded": "It spent {} on the host, or in executions whose records are not here.",
    "nested": "It spent {} in other requests that it made.",
    "waiting": "It waited {} for the device.",
    "wire": "It spent {} on the wire, to its server and back.",
    "compile": "It spent {} on compiling and loading.",
    "running": "It ran for {}.",
}


class Sentences:
    def __init__(
        self, books: Books, causes: Causes, request: int, by: str, why: Explanation
    ) -> None:
        self._books, self._request, self._by, self._why = books, request, by, why
        self._words = Wording(books, causes, by)
        self._rows, _ = books.rows_of(np.array([request]))

    def all(self) -> Iterator[str]:
        summary, parts = self._why.request, self._why.parts
        ending = _ENDINGS[summary.outcome].format(duration_text(summary.latency_ns))
        name = self._words.name(summary.custom_options)
        yield f"Request {name} {ending}. It began at {clock_text(summary.start_ns)}."
        if self._why.process is not None and len(self._books.store.writers) > 1:
            yield f"It was served by {self._why.process}."
        if summary.error is not None:
            yield f"Its caller got {summary.error}"
        yield from self._startup()
        if summary.generation is not None:
            yield generation_text(summary.generation)
        yield from self._holders(
            self._why.stalled_behind, "Its stream stalled behind the prefill of"
        )
        details = {
            "host": self._words.host_time(self._request, self._why.host_causes),
            "waiting": self._waiting(),
            "nested": self._nested(),
            "compile": self._compiles(),
            "running": self._runs(parts["running"]),
        }
        for cause, ns in parts.items():
            if ns:
                yield _PARTS[cause].format(f"{duration_text(ns)} ({ns / summary.latency_ns:.0%})")
                yield from (f"  {line}" for line in details.get(cause, ()))
        if not parts["running"] and summary.device_ns:
            yield f"It used {duration_text(summary.device_ns)} of the device after it had ended."
        if estimated := int(self._books.records.estimated[self._rows].sum()):
            yield f"The times of {counted(estimated, 'execution')} are the host's estimates."

    def _startup(self) -> Iterator[str]:
        books, began = self._books, self._books.start[self._request]
        is_open = (books.state == UNFINISHED) | (books.start + books.latency > began)
        is_here = books.writer == books.writer[self._request]
        beside = np.flatnonzero(books.is_startup & is_here & is_open & (books.start < began))
        if len(beside) and not books.is_startup[self._request]:
            name = self._words.name(books.store.options[books.options[beside[0]]])
            yield f"Its process was still starting up, in {name}, and is slower until that ends."

    def _holders(self, holders: Sequence[Holder], opening: str) -> Iterator[str]:
        if holders:
            yield f"{opening} {_listed([(self._holder_name(h), h.ns) for h in holders])}."
        tenants = by_option(holders, self._by)
        if len(holders) > 1 and any(value is not None for value, _ in tenants):
            named = [(self._words.label(value), ns) for value, ns in tenants]
            yield f"By {self._by}, that is {_listed(named)}."

    def _holder_name(self, holder: Holder) -> str:
        name = self._words.name(holder.custom_options, unnamed_work(holder.executable))
        return name if holder.process is None else f"{name} of {holder.process}"

    def _waiting(self) -> Iterator[str]:
        ahead = (attrs.evolve(each, ns=each.waiting_ns) for each in self._why.waited_behind)
        yield from self._holders(_longest_first(ahead), "It was behind")
        if matters(self._why.idle_ns, self._why.request.latency_ns):
            yield IDLE_WAIT.format(duration_text(self._why.idle_ns))
        if self._why.held_ns:
            yield f"Of that wait, {duration_text(self._why.held_ns)} came before its launch."

    def _nested(self) -> Iterator[str]:
        books = self._books
        inner, _ = books.inside(np.array([self._request]))
        inner = inner[np.argsort(-books.latency[inner])]
        names = [self._words.name(books.store.options[number]) for number in books.options[inner]]
        yield f"That was {_listed(list(zip(names, books.latency[inner].tolist(), strict=True)))}."

    def _compiles(self) -> Iterator[str]:
        if steps := self._words.compile_steps(self._request):
            yield f"That was {_listed(steps)}."
        yield from self._words.compile_waits(compile_waits(self._books, self._request))
        yield from self._words.compile_causes(self._request)

    def _runs(self, ns: int) -> Iterator[str]:
        records, why, summary = self._books.records, self._why, self._why.request
        largest = records.batch_size[self._rows].max(initial=1)
        batches = f", in batches of up to {largest}" if largest > 1 else ""
        if summary.executions > 1 or batches or abs(summary.device_ns - ns) > ns / 100:
            share = f"its share of the device was {duration_text(summary.device_ns)}"
            yield f"It had {counted(summary.executions, 'execution')}{batches}, and {share}."
        yield from self._words.run_time(why.run_causes)
        sharers = (attrs.evolve(each, ns=each.ns - each.waiting_ns) for each in why.waited_behind)
        yield from self._holders(_longest_first(sharers), "It shared the device with")
        yield from self._holders(why.ran_beside, "It ran beside")
        for row in self._rows[records.first_run[self._rows]][:LISTED]:
            took = duration_text(records.run_ns[row] + records.shared_ns[row])
            yield f"The first run of {self._books.codes[records.executable[row]]} took {took}."
        for op in why.slow_ops[:LISTED]:
            place = f" ({op.location})" if op.location else ""
            times = f"{duration_text(op.ns)}, where {duration_text(op.usual_ns or 0)} is usual"
            yield f"The op {op.source}{place} took {times}."


def _longest_first(holders: Iterable[Holder]) -> list[Holder]:
    return sorted((holder for holder in holders if holder.ns), key=lambda holder: -holder.ns)


def _listed(times: Sequence[tuple[str, int]]) -> str:
    items = [f"{name} for {duration_text(ns)}" for name, ns in times[:LISTED]]
    if rest := times[LISTED:]:
        items.append(f"{counted(len(rest), 'other')} for {duration_text(sum(n for _, n in rest))}")
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
