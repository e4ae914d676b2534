"""Whether a stream's tokens are the same whoever shares its steps."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ifrt_py.core.program import Program
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.engine.programs import Programs
from ifrt_py.serving.isolation import comparing
from ifrt_py.serving.isolation.rows import Rows
from ifrt_py.serving.isolation.run import UndecidedError
from ifrt_py.serving.isolation.subject import (
    PADDING,
    Case,
    Sizes,
    Subject,
    small_sizes,
)
from ifrt_py.serving.padded import Padded


def why_alone(programs: Programs, before_trace: Callable[[], None] = lambda: None) -> str | None:
    """What keeps a step from being shown to treat its slots apart, if anything.

    Neighbours choose a step's `length` too, so it must not matter either.
    """
    problem = functools.cache(lambda: _problem(programs, before_trace))
    return None if programs.holds("rows", ["step"], lambda: not problem()) else problem()


def _problem(programs: Programs, before_trace: Callable[[], None]) -> str | None:
    sizes, leaves = programs.sizes, jax.tree.leaves(programs.weights)

    @functools.cache
    def traced(rows: int, length: int) -> Program:
        before_trace()
        return programs.model.bare_step(rows, length)

    @functools.cache
    def compiled(rows: int, length: int) -> LoadedExecutable:
        step = programs.client.compile(traced(rows, length), programs.options)
        return step.bind(programs.weights)

    def program(given: Sizes) -> Program:
        return traced(given["rows"], given["length"])

    def execute(given: Sizes, args: list[Any]) -> Sequence[Any]:
        step = compiled(given["rows"], given["length"])
        return step.execute(args[len(leaves) :]).wait()

    state, row = programs.model.state.leaves, Padded(["rows"], np.int32)
    base = {"slots": sizes.slots[-1], "context": sizes.context[-1], "length": sizes.context[0]}
    subject = Subject(
        traced(sizes.slots[0], sizes.context[0]),
        program,
        execute,
        [*[None] * len(leaves), *state, row, row],
    )
    axes = [0, *(leaf.shape.index("slots") for leaf in state)]
    rows = Rows(subject, "rows", sizes.slots, axes, base, beside=["slots"], is_retried=False)
    others = [{**base, "length": length} for length in sizes.context[1:]]
    base = {**base, **small_sizes({"rows": sizes.slots})}
    try:
        problem = rows.problem(dict(enumerate(leaves)), others)
        return problem or _of_lengths(subject, base, sizes.context)
    except UndecidedError as error:
        return str(error)


def _of_lengths(subject: Subject, base: Sizes, lengths: Sequence[int]) -> str | None:
    """A stream at the start, middle or end of each length must get the same at the next."""
    for length, longer in itertools.pairwise(lengths):
        places = {"context": [n if n < length else PADDING for n in range(base["context"])]}
        for position in 1, length // 2, length - 1:
            given = {len(subject.inputs) - 1: position}
            cases = [Case({**base, "length": own}, places, given) for own in (length, longer)]
            if not _agree(subject, cases):
                short, long = subject.outcomes(cases, masks=True, log=True)
                op = comparing.first_to_differ(long.run, short.run) or "it"
                return f"{op} goes by the length, which the longest stream of a step decides"
    return None


def _agree(subject: Subject, cases: Sequence[Case]) -> bool:
    short, long = subject.outcomes(cases, masks=True)
    with long.run.active():
        agree = all(map(comparing.begins_with, long.outputs, short.outputs))
    return agree and comparing.carries_alike(long.run, short.run)
