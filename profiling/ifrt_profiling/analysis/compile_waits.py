"""Finds whose compile a request waited for."""

import collections
from typing import NamedTuple

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.store.columns import NONE
from ifrt_profiling.store.schema import Compile


class CompileWait(NamedTuple):
    """`request` caused the compile, or is `NONE` if none did. `cause` is that compile's."""

    request: int
    executable: str
    cause: str
    ns: int


def compile_waits(books: Books, request: int) -> list[CompileWait]:
    """The steps of its own process that went on while it waited, the longest first."""
    sums, causes = collections.Counter[tuple[int, str]](), dict[tuple[int, str], str]()
    for wait in (event for event in books.compiles.get(request, ()) if event.kind == "wait"):
        steps = [
            (other, step, ns)
            for other, events in books.compiles.items()
            if other != request and (other == NONE or books.writer[other] == books.writer[request])
            for step in events
            if step.kind != "wait" and (ns := _overlap(wait, step)) > 0
        ]
        named = [each for each in steps if each[1].executable == wait.executable]
        # A step outside any request does not say which process took it, so only its name can.
        for other, step, ns in named or [each for each in steps if each[0] != NONE]:
            sums[other, step.executable] += ns
            causes[other, step.executable] = causes.get((other, step.executable)) or step.cause
    return [CompileWait(*key, causes[key], ns) for key, ns in sums.most_common()]


def _overlap(first: Compile, second: Compile) -> int:
    end = min(first.start_ns + first.duration_ns, second.start_ns + second.duration_ns)
    return end - max(first.start_ns, second.start_ns)
