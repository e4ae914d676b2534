"""Whether a stream's tokens are the same whoever shares its steps."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py.core import custom_calls
from ifrt_py.core.errors import Error
from ifrt_py.core.program import Program
from ifrt_py.runtime.executable import LoadedExecutable, remembered
from ifrt_py.serving.engine.generation import greedy
from ifrt_py.serving.engine.model import Shape
from ifrt_py.serving.engine.programs import Programs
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

_NARROW_ROUNDING = 0.05


def why_alone(programs: Programs, before_trace: Callable[[], None] = lambda: None) -> str | None:
    """What keeps a step from being shown to treat its slots apart, if anything.

    Neighbours choose a step's `length` too, so it must not matter either.
    """
    problem = functools.cache(lambda: _problem(programs, before_trace))
    is_shown = programs.sizes.slots[-1] == 1 or _holds(
        "rows", ["step"], programs, lambda: not problem()
    )
    return None if is_shown else problem()


def reads_alike_in_any_chunks(programs: Programs) -> bool:
    """Whether a made-up prompt gives the same token and state in chunks of each size.

    Only then may the streams that wait for a chunk have a say in its size.
    """
    if len(programs.sizes.chunk) == 1 or programs.sizes.slots[-1] == 1:
        return True
    return _passes(_reads_alike, ["prefill"], programs)


def keeps_its_past(programs: Programs) -> bool:
    """Whether, in a trial, the state up to a position is that of the tokens up to there."""
    return _passes(_keeps_its_past, ["prefill"], programs)


def steps_as_it_reads(programs: Programs) -> bool:
    """Whether, in a trial, steps leave the state that a prefill of the same tokens does."""
    return _passes(_steps_as_it_reads, ["prefill", "step", "keep"], programs)


def _passes(trial: Callable[[Programs], bool], kinds: list[str], programs: Programs) -> bool:
    def check() -> bool:
        try:
            return trial(programs)
        except Error:  # a model may well fail on a made-up prompt, which then shows nothing
            return False

    return _holds(trial.__name__, kinds, programs, check)


def _holds(question: str, kinds: list[str], programs: Programs, check: Callable[[], bool]) -> bool:
    """A cache keeps that the programs of these kinds have passed, which spares the check."""
    own = {shape: exe.program for shape, exe in programs.executables.items() if shape.kind in kinds}
    if any(custom_calls.others(program.custom_calls) for program in own.values()):
        return check()  # as no fingerprint covers a callback's code

    def name() -> str:
        return verdict_name(
            question,
            [(shape, p.fingerprint) for shape, p in own.items()],
            [programs.model.state.leaves, programs.pack.narrow],
        )

    return bool(remembered(programs.options, name, lambda: check() or None))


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


def _reads_alike(programs: Programs) -> bool:
    sizes = programs.sizes
    prompt = _made_up(programs, sizes.chunk[-1] - 1)  # so that the last chunk has padding

    def read(size: int) -> list[Any]:
        token, state = _read(programs, prompt, size)
        # Narrow arithmetic may well choose another of a made-up prompt's unlikely tokens.
        return [
            *[np.asarray(token)] * (not _is_narrow(programs)),
            *_cut(programs, state, len(prompt)),
        ]

    first = read(sizes.chunk[0])
    return all(_are_alike(programs, first, read(size)) for size in sizes.chunk[1:])


def _keeps_its_past(programs: Programs) -> bool:
    """A chunk of a prompt is read by itself, and with what follows it."""
    prompt, count, alone = _first_chunk(programs)
    for size in {programs.sizes.chunk[0], programs.sizes.chunk[-1]}:
        whole = _read(programs, prompt[: (end := len(prompt) // size * size)], size)[1]
        is_alike = _are_alike(programs, alone, _cut(programs, whole, count))
        if not is_alike or not _is_unwritten(programs, whole, end):
            return False
    return True


def _steps_as_it_reads(programs: Programs) -> bool:
    sizes, run = programs.sizes, programs.executables
    prompt, count, alone = _first_chunk(programs)
    first, every = (
        _read(programs, prompt[:1], sizes.chunk[0])[1],
        programs.new_state(of_prompt=False).arrays,
    )
    every = run[Shape("insert")].execute([sizes.context[-1], 0, 0, *first, *every]).wait()
    rows, latest = sizes.slots[0], np.zeros(sizes.slots[-1], np.int32)
    for position in range(1, len(prompt[: count + 1])):
        step = run[Shape("step", round_up(sizes.context, position + 1), rows)]
        latest[0], positions = prompt[position], np.array([position, *[0] * (rows - 1)], np.int32)
        _, *every = step.execute([positions, *greedy(rows), latest, *every[1:]]).wait()
    stepped = run[Shape("keep", sizes.context[-1])].execute([0, *every]).wait()
    is_alike = _are_alike(programs, alone, _cut(programs, stepped, count))
    return is_alike and _is_unwritten(programs, stepped, max(count + 1, sizes.chunk[0]))


def _is_unwritten(programs: Programs, one: Sequence[Any], start: int) -> bool:
    now, at_first = (_cut(programs, state, None, start) for state in (one, _marked(programs)))
    return all(a.tobytes() == b.tobytes() for a, b in zip(now, at_first, strict=True))


def _marked(programs: Programs) -> list[Any]:
    """A prompt's first state, with -0.0 for 0.0, which adding a masked term turns into 0.0.

    A model that writes in that way spreads a NaN to all positions.
    """
    return [
        np.broadcast_to(-array.flat[0], array.shape)
        if jnp.issubdtype(array.dtype, jnp.floating) and array.flat[0] == 0
        else array
        for array in programs.model.initial(of_prompt=True)
    ]


def _first_chunk(programs: Programs) -> tuple[Any, int, list[Any]]:
    """A prompt, how many of its tokens make a smallest chunk, and the state of only those."""
    sizes = programs.sizes
    count = min(sizes.chunk[0], sizes.context[-1] - 1)
    prompt = _made_up(programs, min(max(2 * count, sizes.chunk[-1]), sizes.context[-1]))
    return prompt, count, _cut(programs, _read(programs, prompt[:count], sizes.chunk[0])[1], count)


def _made_up(programs: Programs, count: int) -> Any:
    return np.random.default_rng(0).integers(programs.model.vocabulary, size=count, dtype=np.int32)


def _read(programs: Programs, prompt: Any, size: int) -> tuple[Any, list[Any]]:
    """The token and the state after a prompt, in chunks of one size."""
    sizes, state = programs.sizes, _marked(programs)
    for start in range(0, len(prompt), size):
        real, end = prompt[start : start + size], min(start + size, sizes.context[-1])
        prefill = programs.executables[Shape("prefill", round_up(sizes.context, end), size)]
        tokens = np.pad(real, (0, size - len(real)), "edge")
        token, *state = prefill.execute([tokens, start, len(real), *greedy(1), *state]).wait()
    return token, state


def _cut(programs: Programs, state: Sequence[Any], end: int | None, start: int = 0) -> list[Any]:
    in_use = (
        tuple(slice(start, end) if name == "context" else slice(None) for name in leaf.shape)
        for leaf in programs.model.state.leaves
    )
    return [part.copy() for part in map(cut_out, map(np.asarray, state), in_use)]


def _are_alike(programs: Programs, first: Sequence[Any], second: Sequence[Any]) -> bool:
    """A narrow packing turns a difference in the last bit into one of its own last bit."""
    if not programs.pack.narrow:
        return all(map(probes.are_close, first, second))
    pairs = ((np.float64(a), np.float64(b)) for a, b in zip(first, second, strict=True))
    return all(np.linalg.norm(a - b) <= _NARROW_ROUNDING * np.linalg.norm(a) for a, b in pairs)


def _is_narrow(programs: Programs) -> bool:
    dtypes = (leaf.dtype for leaf in programs.model.state.leaves)
    is_half = any(jnp.issubdtype(d, jnp.floating) and np.dtype(d).itemsize < 4 for d in dtypes)
    return is_half or programs.pack.narrow is not None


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
