"""Why one request took as long as it did."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_profiling.analysis.books import Books, RequestSummary
from ifrt_profiling.analysis.causes import CAUSES, Causes, Holders, Rivalry
from ifrt_profiling.analysis.generation import Generation
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.request_ops import OpTotal, RequestOps, slower_than_usual
from ifrt_profiling.text import clock_text, counted, duration_text, identity
from ifrt_py import PROFILING_KEY, CustomOptions, OptionValue
from ifrt_py.extend.helpers import printable

_LISTED = 3
_LONGEST_LABEL = 70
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
    "compile": "It spent {} on compiling and loading.",
    "running": "It ran for {}.",
}
_STEPS = {
    "trace": "tracing",
    "compile": "compiling",
    "load": "loading",
    "warm-up": "warming up",
    "wait": "waiting for the compile of",
}


@attrs.frozen
class Holder:
    """Another request, or all with its key, that had the device for `ns` meanwhile.

    Work without a key is added up by its `executable`. `waiting_ns` is the part of `ns` in which
    the request waited; for the rest, the two ran side by side. `process` names another process.
    """

    custom_options: CustomOptions
    ns: int
    executable: str
    waiting_ns: int = 0
    process: str | None = None

    @property
    def key(self) -> OptionValue | None:
        return self.custom_options.get(PROFILING_KEY)


@attrs.frozen(repr=False)
class Explanation:
    """Where one request's time went. It prints as a few sentences.

    Attributes:
        request: Its summary.
        parts: Nanoseconds by cause, the longest first, which add up to its latency: `"host"`,
            `"compile"`, `"waiting"`, `"running"`, `"nested"` for blocks inside it, and
            `"unrecorded"` if records are missing.
        waited_behind: What in its process had its device while it waited or ran, the longest
            first. Each has `key`, `custom_options`, `ns` and `waiting_ns`.
        slow_ops: If it was sampled, its ops that were slower than in other samples of their
            executable. Each has `source`, `location`, `ns` and `usual_ns`.
        compile_causes: For each jitted function that it made compile, what was new about the call.
        stalled_behind: The requests whose prompts were read while its stream waited for a token.
        ran_beside: What other processes ran on the same physical device while it ran.
        held_ns: The part of its waiting that came before a launch, as in a queue.
    """

    request: RequestSummary
    parts: Mapping[str, int]
    waited_behind: Sequence[Holder]
    slow_ops: Sequence[OpTotal]
    compile_causes: Sequence[str]
    stalled_behind: Sequence[Holder]
    ran_beside: Sequence[Holder]
    held_ns: int
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(books: Books, request: int, by: str) -> Explanation:
    """`by` is the option that names tenants."""
    causes, asked, summary = Causes(books), np.array([request]), books.summary(request)
    times = sorted(zip(CAUSES, causes.parts(asked)[0].tolist(), strict=True), key=lambda p: -p[1])
    parts = {cause: ns for cause, ns in times if ns or cause not in ("unrecorded", "nested")}
    events = books.compiles.get(request, ())
    causes_of = dict.fromkeys(f"{each.executable}: {each.cause}" for each in events if each.cause)

    def holders(rivalry: Rivalry) -> list[Holder]:
        return _holders(books, causes.holders(asked, by, rivalry), rivalry)

    why = Explanation(
        request=summary,
        parts=parts,
        waited_behind=holders("same process"),
        slow_ops=slower_than_usual(RequestOps(books).totals(request)),
        compile_causes=list(causes_of),
        stalled_behind=holders("prefills"),
        ran_beside=holders("other processes"),
        held_ns=int(causes.held(asked)[0]),
        text="",
    )
    lines = _Sentences(books, request, by, why).all()
    return attrs.evolve(why, text="\n".join(printable(line, 600) for line in lines))


def _holders(books: Books, found: Holders, rivalry: Rivalry) -> list[Holder]:
    return [
        Holder(
            custom_options=books.store.options[books.options[other]],
            ns=int(ns),
            executable=books.codes[books.executable[other]],
            waiting_ns=int(waiting_ns),
            process=_process_text(books, other) if rivalry == "other processes" else None,
        )
        for _, other, ns, waiting_ns in zip(*found, strict=True)
    ]


def _process_text(books: Books, request: int) -> str:
    if (writer := books.store.writers.get(books.writer[request])) is None:
        return "another process"
    return f"process {writer.pid} on {writer.host[:_LONGEST_LABEL]}"


def generation_text(made: Generation) -> str:
    """The sentences about a stream, in `explain` and in the report."""
    text = f"It waited {duration_text(made.slot_wait_ns)} for a slot"
    if made.first_token_ns is not None:
        text += f", and its first token was computed after {duration_text(made.first_token_ns)}"
    text += f". It read {counted(made.prompt_tokens, 'token')} and computed {made.tokens:,}"
    return text + ("." if made.token_ns is None else f", one every {duration_text(made.token_ns)}.")


def unnamed_work(executable: str) -> str:
    return f"work outside any request ({executable[:_LONGEST_LABEL]})"


def by_option(holders: Iterable[Holder], by: str) -> list[tuple[OptionValue | None, int]]:
    """Their nanoseconds for each value of the option `by`, the longest first."""
    values, sums = {}, collections.Counter[str]()
    for holder in holders:
        value = holder.custom_options.get(by)
        values[identity(value)] = value
        sums[identity(value)] += holder.ns
    return [(values[name], ns) for name, ns in sums.most_common()]


def to_json(why: Explanation, by: str) -> dict[str, Any]:
    """What `ifrt explain --json` prints."""
    return {
        "key": why.request.key,
        **attrs.asdict(why.request),
        "parts": dict(why.parts),
        "waited_behind": [{"key": each.key, **attrs.asdict(each)} for each in why.waited_behind],
        "waited_behind_by": {
            by: [{"value": value, "ns": ns} for value, ns in by_option(why.waited_behind, by)]
        },
        "stalled_behind": [{"key": each.key, **attrs.asdict(each)} for each in why.stalled_behind],
        "ran_beside": [{"key": each.key, **attrs.asdict(each)} for each in why.ran_beside],
        "held_ns": why.held_ns,
        "compile_causes": why.compile_causes,
        "slow_ops": list(map(attrs.asdict, why.slow_ops)),
    }


class _Sentences:
    def __init__(self, books: Books, request: int, by: str, why: Explanation) -> None:
        self._books, self._request, self._by, self._why = books, request, by, why
        self._labels = Labels(books.codes)
        self._rows, _ = books.rows_of(np.array([request]))

    def all(self) -> Iterator[str]:
        summary, parts = self._why.request, self._why.parts
        ending = _ENDINGS[summary.outcome].format(duration_text(summary.latency_ns))
        name = self._name(summary.custom_options)
        yield f"Request {name} {ending}. It began at {clock_text(summary.start_ns)}."
        if summary.error is not None:
            yield f"Its caller got {summary.error}"
        if summary.generation is not None:
            yield generation_text(summary.generation)
        yield from self._holders(
            self._why.stalled_behind, "Its stream stalled behind the prefill of"
        )
        details = {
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

    def _name(self, options: CustomOptions, keyless: str = "(no key)") -> str:
        key, tenant = options.get(PROFILING_KEY), options.get(self._by)
        name = keyless if key is None else self._label(key)
        return name if tenant is None else f"{name} ({self._by} {self._label(tenant)})"

    def _label(self, value: OptionValue | None) -> str:
        label = self._labels.of(value)
        return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."

    def _holders(self, holders: Sequence[Holder], opening: str) -> Iterator[str]:
        if holders:
            yield f"{opening} {_listed([(self._holder_name(h), h.ns) for h in holders])}."
        tenants = by_option(holders, self._by)
        if len(holders) > 1 and any(value is not None for value, _ in tenants):
            named = [(self._label(value), ns) for value, ns in tenants]
            yield f"By {self._by}, that is {_listed(named)}."

    def _holder_name(self, holder: Holder) -> str:
        name = self._name(holder.custom_options, unnamed_work(holder.executable))
        return name if holder.process is None else f"{name} of {holder.process}"

    def _waiting(self) -> Iterator[str]:
        ahead = (attrs.evolve(each, ns=each.waiting_ns) for each in self._why.waited_behind)
        yield from self._holders(_longest_first(ahead), "It was behind")
        if self._why.held_ns:
            yield f"Of that wait, {duration_text(self._why.held_ns)} came before its launch."

    def _nested(self) -> Iterator[str]:
        books = self._books
        inner, _ = books.inside(np.array([self._request]))
        inner = inner[np.argsort(-books.latency[inner])]
        names = [self._name(books.store.options[number]) for number in books.options[inner]]
        yield f"That was {_listed(list(zip(names, books.latency[inner].tolist(), strict=True)))}."

    def _compiles(self) -> Iterator[str]:
        steps = collections.Counter[str]()
        events = self._books.compiles.get(self._request, [])
        for event in [event for event in events if event.kind != "wait"] or events:
            steps[f"{_STEPS[event.kind]} {event.executable[:100] or 'its program'}"] += (
                event.duration_ns
            )
        yield f"That was {_listed(steps.most_common())}."
        longest = sorted(events, key=lambda event: -event.duration_ns)
        causes = dict.fromkeys((e.executable[:100], e.cause) for e in longest if e.cause)
        for name, cause in list(causes)[:_LISTED]:
            yield f"{name} was compiled because {cause}."

    def _runs(self, ns: int) -> Iterator[str]:
        records, why, summary = self._books.records, self._why, self._why.request
        largest = records.batch_size[self._rows].max(initial=1)
        batches = f", in batches of up to {largest}" if largest > 1 else ""
        if summary.executions > 1 or batches or abs(summary.device_ns - ns) > ns / 100:
            share = f"its share of the device was {duration_text(summary.device_ns)}"
            yield f"It had {counted(summary.executions, 'execution')}{batches}, and {share}."
        sharers = (attrs.evolve(each, ns=each.ns - each.waiting_ns) for each in why.waited_behind)
        yield from self._holders(_longest_first(sharers), "It shared the device with")
        yield from self._holders(why.ran_beside, "It ran beside")
        for row in self._rows[records.first_run[self._rows]][:_LISTED]:
            took = duration_text(records.run_ns[row] + records.shared_ns[row])
            yield f"The first run of {self._books.codes[records.executable[row]]} took {took}."
        for op in why.slow_ops[:_LISTED]:
            place = f" ({op.location})" if op.location else ""
            times = f"{duration_text(op.ns)}, where {duration_text(op.usual_ns or 0)} is usual"
            yield f"The op {op.source}{place} took {times}."


def _longest_first(holders: Iterable[Holder]) -> list[Holder]:
    return sorted((holder for holder in holders if holder.ns), key=lambda holder: -holder.ns)


def _listed(times: Sequence[tuple[str, int]]) -> str:
    items = [f"{name} for {duration_text(ns)}" for name, ns in times[:_LISTED]]
    if rest := times[_LISTED:]:
        items.append(f"{counted(len(rest), 'other')} for {duration_text(sum(n for _, n in rest))}")
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
