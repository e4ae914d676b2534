"""Gathers every cause of one request's time into an `Explanation`."""

import attrs
import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.causes import Causes, Holders, Rivalry
from ifrt_profiling.analysis.compile_waits import CompileWait, compile_waits
from ifrt_profiling.analysis.explanation import Explanation, Holder
from ifrt_profiling.analysis.host_causes import host_causes
from ifrt_profiling.analysis.idle import idle_waits
from ifrt_profiling.analysis.request_ops import RequestOps, slower_than_usual
from ifrt_profiling.analysis.run_causes import RunCauses
from ifrt_profiling.analysis.sentences import Sentences
from ifrt_profiling.analysis.wording import process_text
from ifrt_profiling.store.columns import NONE
from ifrt_py import CustomOptions
from ifrt_py.extend.helpers import printable


def explain(books: Books, request: int, by: str) -> Explanation:
    """`by` is the option that names tenants."""
    causes, asked = Causes(books), np.array([request])
    (summary,) = causes.summaries(asked)
    writer = books.store.writers.get(books.writer[request])
    waits = compile_waits(books, request)
    events = [*books.compiles.get(request, ()), *waits]
    causes_of = dict.fromkeys(f"{each.executable}: {each.cause}" for each in events if each.cause)

    def holders(rivalry: Rivalry) -> list[Holder]:
        return _holders(books, causes.holders(asked, by, rivalry), rivalry)

    why = Explanation(
        request=summary,
        parts=summary.parts,
        waited_behind=holders("same process"),
        slow_ops=slower_than_usual(RequestOps(books).totals(request)),
        compile_causes=list(causes_of),
        stalled_behind=holders("prefills"),
        ran_beside=holders("other processes"),
        held_ns=int(causes.held(asked)[0]),
        idle_ns=int(idle_waits(books, causes, asked)[0]),
        process=None if writer is None else process_text(writer),
        host_causes=host_causes(books, causes, request),
        run_causes=RunCauses(books, causes).of(request),
        compiled_by=[_compiler(books, wait) for wait in waits],
        text="",
    )
    lines = Sentences(books, causes, request, by, why).all()
    return attrs.evolve(why, text="\n".join(printable(line, 600) for line in lines))


def _holders(books: Books, found: Holders, rivalry: Rivalry) -> list[Holder]:
    writers, is_elsewhere = books.store.writers, rivalry == "other processes"
    return [
        Holder(
            custom_options=books.store.options[books.options[other]],
            ns=int(ns),
            executable=books.codes[books.executable[other]],
            waiting_ns=int(waiting_ns),
            process=process_text(writers.get(books.writer[other])) if is_elsewhere else None,
        )
        for _, other, ns, waiting_ns in zip(*found, strict=True)
    ]


def _compiler(books: Books, wait: CompileWait) -> Holder:
    is_known = wait.request != NONE
    options = books.store.options[books.options[wait.request]] if is_known else CustomOptions()
    return Holder(options, wait.ns, wait.executable, wait.ns)
