"""Whether a stream's tokens are the same whoever shares its steps."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ifrt_py.core import custom_calls
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.errors import Error
from ifrt_py.core.program import Program
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.executable import LoadedExecutable, remembered
from ifrt_py.serving.engine.generation import greedy
from ifrt_py.serving.engine.programs import Programs, Shape
from ifrt_py.serving.engine.sizes import round_up
from ifrt_py.serving.isolation import comparing, probes
from ifrt_py.serving.isolation.cuts import cut_out
from ifrt_py.serving.isolation.rows import Rows
from ifrt_py.serving.isolation.run import UndecidedError
from ifrt_py.serving.isolation.subject import (
    PADDING,
    Case,
    Sizes,
    Subject,
    small_sizes,
    verdict_name,
)
from ifrt_py.serving.padded import Padded


def why_alone(
    programs: Programs, client: Client, weights: Any, options: CompileOptions | None
) -> str | None:
    """What keeps a step from being shown to treat its slots apart, if anything.

    Neighbours choose a step's `length` too, so it must not matter either.
    """
    problem = functools.cache(lambda: _problem(programs, client, weights, options))
    is_shown = programs.sizes.slots[-1] == 1 or _holds(
        "step", programs, options, lambda: not problem()
    )
    return None if is_shown else problem()


def reads_alike_in_any_chunks(programs: Programs, options: CompileOptions | None) -> bool:
    """Whether a made-up prompt gives the same token and state in chunks of each size.

    Only then may the streams that wait for a chunk have a say in its size.
    """
    if len(programs.sizes.chunk) == 1 or programs.sizes.slots[-1] == 1:
        return True
    return _holds("prefill", programs, options, functools.partial(_reads_alike, programs))


def _holds(
    kind: str, programs: Programs, options: CompileOptions | None, check: Callable[[], bool]
) -> bool:
    """A cache keeps that the programs of this kind have passed, which spares tracing them anew."""
    own = {shape: exe.program for shape, exe in programs.executables.items() if shape.kind == kind}
    if any(custom_calls.others(program.custom_calls) for program in own.values()):
        return check()  # as no fingerprint covers a callback's code

    def name() -> str:
        return verdict_name(
            [(shape, p.fingerprint) for shape, p in own.items()], programs.state.leaves
        )

    return bool(remembered(options, name, lambda: check() or None))


def _problem(
    programs: Programs, client: Client, weights: Any, options: CompileOptions | None
) -> str | None:
    sizes, leaves = programs.sizes, jax.tree.leaves(weights)
    traced = functools.cache(functools.partial(programs.bare_step, weights))
    compiled = functools.cache(lambda *shape: client.compile(traced(*shape), options).bind(weights))

    def program(given: Sizes) -> Program:
        return traced(given["rows"], given["length"])

    def execute(given: Sizes, args: list[Any]) -> Sequence[Any]:
        step: LoadedExecutable = compiled(given["rows"], given["length"])
        return step.execute(args[len(leaves) :]).wait()

    state, row = programs.state.leaves, Padded(["rows"], np.int32)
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


def _reads_alike(programs: Programs) -> bool:
    sizes = programs.sizes
    count = sizes.chunk[-1] - 1  # so that the last chunk has padding
    prompt = np.random.default_rng(0).integers(programs.vocabulary, size=count, dtype=np.int32)

    def read(size: int) -> list[Any]:
        state = programs.initial(of_prompt=True)
        for start in range(0, count, size):
            real, end = prompt[start : start + size], min(start + size, sizes.context[-1])
            prefill = programs.executables[Shape("prefill", round_up(sizes.context, end), size)]
            tokens = np.pad(real, (0, size - len(real)), "edge")
            token, *state = prefill.execute([tokens, start, len(real), *greedy(1), *state]).wait()
        in_use = (
            tuple(slice(count if name == "context" else None) for name in leaf.shape)
            for leaf in programs.state.leaves
        )
        return [np.asarray(token), *map(cut_out, map(np.asarray, state), in_use)]

    try:
        first = read(sizes.chunk[0])
        return all(all(map(probes.are_close, first, read(size))) for size in sizes.chunk[1:])
    except Error:  # a model may well fail on a made-up prompt, which then shows nothing
        return False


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
