"""The sentences that `explain` and the report's page have in common."""

import collections
from collections.abc import Iterator, Sequence

import attrs

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.analysis.compile_waits import CompileWait, compile_waits
from ifrt_profiling.analysis.generation import Generation
from ifrt_profiling.analysis.host_causes import UNSEEN, HostCause, usual_cause
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.run_causes import RunCause
from ifrt_profiling.store.columns import NONE
from ifrt_profiling.store.schema import Writer
from ifrt_profiling.text import counted, duration_text
from ifrt_py import PROFILING_KEY, CustomOptions, OptionValue

LISTED, LONGEST_LABEL = 3, 70
IDLE_WAIT = (
    "For {} of that wait, nothing that was recorded ran on its device. "
    "A request waits so for a batch to fill, for its inputs, or for work that was not recorded."
)

_LEAST_SHARE, _LEAST_NS = 0.05, 2_000_000
_STEPS = {
    "trace": "tracing",
    "compile": "compiling",
    "load": "loading",
    "warm-up": "warming up",
    "wait": "waiting for the compile of",
}
# For each cause of host time: what the request did, and what to try.
_HOST = {
    "computing": ("It computed for {ns}{at}", "Make that line cheaper, or keep its result."),
    "blocked": (
        "It was blocked for {ns}{at}",
        "That is a sleep, or a wait for a lock, a file, the network or another thread. "
        "Shorten it, or take it out of the request.",
    ),
    "awaiting": (
        "It awaited something for {ns}{at}",
        "Look at what that line waits for, such as another service or a free thread of a pool.",
    ),
    "garbage collection": (
        "Garbage collection paused it for {ns}{at}",
        "Call gc.freeze() once the model is loaded, or keep fewer Python objects alive.",
    ),
    "waiting for a core": (
        "It waited {ns} for a core{at}",
        "Run fewer processes or threads on this host, or raise its limit on CPU.",
    ),
    "waiting for the GIL": (
        "It waited {ns} for the GIL{at}",
        "Move that Python work to another process, or serve with more processes and fewer threads.",
    ),
    "blocked event loop": (
        "It waited {ns} for its event loop{at}",
        "Run that line in a thread: use asyncio.to_thread, or a handler with a plain def.",
    ),
}


class Wording:
    """`by` is the option that names tenants."""

    def __init__(self, books: Books, causes: Causes, by: str) -> None:
        self._books, self._causes, self._by = books, causes, by
        self._labels = Labels(books.codes)

    def name(self, options: CustomOptions, keyless: str = "(no key)") -> str:
        key, tenant = options.get(PROFILING_KEY), options.get(self._by)
        name = keyless if key is None else self.label(key)
        return name if tenant is None else f"{name} ({self._by} {self.label(tenant)})"

    def label(self, value: OptionValue | None) -> str:
        return shortened(self._labels.of(value))

    def host_time(self, request: int, found: Sequence[HostCause]) -> Iterator[str]:
        """The causes that matter to the request's latency, and what to try about the first."""
        least = max(_LEAST_SHARE * self._books.latency[request], _LEAST_NS)
        seen = [each for each in found if each.ns >= least and each.cause != UNSEEN][:LISTED]
        yield from map(self._host_cause, seen)
        if found and found[0].cause == UNSEEN and found[0].ns >= 5 * least:
            yield (
                f"{duration_text(found[0].ns)} has no known cause. A ledger looks at a request "
                "only once it is slower than is usual for its route."
            )
            is_late = request in self._books.looks  # then what is usual is not what was wrong
            if not is_late and (usual := usual_cause(self._books, self._causes, request)):
                place = f" at {usual.location}" if usual.location else ""
                yield f"In others that it did look at, the main cause was {usual.cause}{place}."
        if seen and seen[0] is found[0]:
            yield f"What to try: {_HOST[seen[0].cause][1]}"

    def run_time(self, found: Sequence[RunCause]) -> Iterator[str]:
        for each in found[:LISTED]:
            name, took = each.executable[:100], duration_text(each.run_ns)
            times = f"took {took}, where {duration_text(each.usual_ns or 0)} is usual"
            if each.cores is not None:
                yield (
                    f"The process was starved of CPU: it got {each.cores:g} cores, and waiting for "
                    f"more added about {duration_text(each.ns)}."
                )
            elif each.wait is not None:
                yield self._host_cause(attrs.evolve(each.wait, ns=each.ns))
            elif each.cause == "longer output" and each.shape and each.usual_shape:
                made = f"{counted(each.shape[0], 'token')}, not {each.usual_shape[0]:,}"
                yield f"Its output was longer than usual: {name} made {made}, and {times}."
            elif each.shape is not None:
                shapes = f"{list(each.shape)}, not {list(each.usual_shape or ())}"
                yield f"Its inputs were larger than usual: {name} got {shapes}, and {times}."
            else:
                yield f"{name} {times} for the same shapes."
        if found and (found[0].wait or found[0].cores is not None):
            cause = "waiting for the GIL" if found[0].wait else "waiting for a core"
            yield f"What to try: {_HOST[cause][1]}"

    def compile_steps(self, request: int) -> list[tuple[str, int]]:
        """Its own steps by name, the longest first; or else its waits for a compile of nobody's."""
        events, steps = self._books.compiles.get(request, []), collections.Counter[str]()
        own = [event for event in events if event.kind != "wait"]
        for event in own or ([] if compile_waits(self._books, request) else events):
            name = event.executable[:100] or "its program"
            steps[f"{_STEPS[event.kind]} {name}"] += event.duration_ns
        return steps.most_common()

    def compile_causes(self, request: int) -> Iterator[str]:
        longest = sorted(self._books.compiles.get(request, []), key=lambda e: -e.duration_ns)
        causes = list(dict.fromkeys((e.executable[:100], e.cause) for e in longest if e.cause))
        for name, cause in causes[:LISTED]:
            yield f"{name} was compiled because {cause}."
        if rest := causes[LISTED:]:
            yield f"It had {counted(len(rest), 'more such cause')}."

    def compile_waits(self, waits: Sequence[CompileWait]) -> Iterator[str]:
        books = self._books
        for request, executable, cause, ns in waits[:LISTED]:
            who = "work outside any request"
            if request != NONE:
                who = self.name(books.store.options[books.options[request]], who)
            because = f", because {cause}" if cause else ""
            name = executable[:100] or "a program"
            yield f"It waited {duration_text(ns)} while {who} compiled {name}{because}."
        if rest := waits[LISTED:]:
            took = duration_text(sum(wait.ns for wait in rest))
            yield f"It waited {took} for {counted(len(rest), 'other compile')}."

    def _host_cause(self, found: HostCause) -> str:
        is_others = found.cause in ("waiting for the GIL", "blocked event loop")
        own = found.waited_at if is_others else found.location
        text = _HOST[found.cause][0].format(ns=duration_text(found.ns), at=own and f" at {own}")
        if found.inside and not is_others:
            text += f", in {found.inside}"
        if found.after or found.before:
            sides = [f"after {found.after}"] * bool(found.after)
            text += ", " + " and ".join(sides + [f"before {found.before}"] * bool(found.before))
        if not is_others or not (found.location or found.blocker):
            return f"{text}."
        who = "Other work" if found.blocker is None else f"Request {self.name(found.blocker)}"
        verb = "blocked the loop" if found.cause == "blocked event loop" else "held the GIL"
        return f"{text}. {who} {verb}{found.location and f' at {found.location}'}."


def generation_text(made: Generation) -> str:
    """The sentences about a stream, in `explain` and in the report."""
    text = f"It waited {duration_text(made.slot_wait_ns)} for a slot"
    if made.first_token_ns is not None:
        text += f", and its first token was computed after {duration_text(made.first_token_ns)}"
    reused = f"reused {counted(made.reused_tokens, 'token')}, " * (made.reused_tokens > 0)
    text += f". It {reused}read {counted(made.prompt_tokens, 'token')} and computed {made.tokens:,}"
    if made.token_ns is None or made.longest_gap_ns is None:
        return f"{text}."
    gap = f"{'about ' * made.is_gap_merged}{duration_text(made.longest_gap_ns)}"
    return (
        f"{text}, one every {duration_text(made.token_ns)}. It had {counted(made.steps, 'step')}, "
        f"and the longest gap between two tokens was {gap}."
    )


def shortened(label: str) -> str:
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 3]}..."


def process_text(writer: Writer | None) -> str:
    if writer is None:
        return "another process"
    return f"process {writer.pid} on {writer.host[:LONGEST_LABEL]}"


def unnamed_work(executable: str) -> str:
    return f"work outside any request ({executable[:LONGEST_LABEL]})"
