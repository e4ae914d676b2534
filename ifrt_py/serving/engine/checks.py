"""Whether a stream's tokens are the same whoever shares its steps, and whatever is reused."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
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
from ifrt_py.serving.engine.sizes import Sizes, round_up
from ifrt_py.serving.isolation import comparing, probes
from ifrt_py.serving.isolation.cuts import cut_out
from ifrt_py.serving.isolation.rows import Rows
from ifrt_py.serving.isolation.run import UndecidedError
from ifrt_py.serving.isolation.subject import (
    PADDING,
    Case,
    Subject,
    small_sizes,
    verdict_name,
)
from ifrt_py.serving.padded import Padded

_NARROW_ROUNDING, _TRIES = 0.05, 3


def why_alone(programs: Programs, before_trace: Callable[[], None] = lambda: None) -> str | None:
    """What keeps a step from being shown to treat its slots apart, if anything.

    Neighbours choose a step's `length` too, so it must not matter either.
    """
    problem = functools.cache(lambda: _problem(programs, before_trace))
    return None if _holds("rows", ["step"], programs, lambda: not problem()) else problem()


def reads_alike_in_any_chunks(programs: Programs) -> bool:
    """Whether a made-up prompt gives the same token and state in chunks of each size.

    Only then may the streams that wait for a chunk have a say in its size.
    """
    sizes = programs.sizes
    return len(sizes.chunk) == 1 or reads_as_with(
        attrs.evolve(sizes, chunk=sizes.chunk[:1]), programs
    )


def reads_as_with(fewer: Sizes, programs: Programs) -> bool:
    """Whether chunks of each size give what they do with `fewer` sizes, which have one chunk."""
    trial = functools.partial(_reads_alike, attrs.evolve(programs, sizes=fewer))
    return _passes(f"chunks {fewer}", ["prefill"], programs, trial)


def keeps_its_past(programs: Programs) -> bool:
    """Whether, in a trial, the state up to a position is that of the tokens up to there."""
    return _passes("past", ["prefill"], programs, _keeps_its_past)


def steps_as_it_reads(programs: Programs) -> bool:
    """Whether, in a trial, steps leave the state that a prefill of the same tokens does."""
    return _passes("steps", ["prefill", "step", "keep"], programs, _steps_as_it_reads)


def prefill_only_appends(programs: Programs) -> bool:
    """Whether, in a trial, it writes no later position than those of its tokens."""
    return _can_be_marked(programs) and _passes(
        "prefill appends", ["prefill"], programs, _prefill_appends
    )


def step_only_appends(programs: Programs) -> bool:
    """The same for a step."""
    kinds = ["prefill", "step", "keep"]
    return _can_be_marked(programs) and _passes("step appends", kinds, programs, _step_appends)


def _passes(
    question: str, kinds: list[str], programs: Programs, trial: Callable[[Programs], bool]
) -> bool:
    def check() -> bool:
        try:
            return trial(programs)
        except Error:  # a model may well fail on a made-up prompt, which then shows nothing
            return False

    return _holds(question, kinds, programs, check)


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

    def program(given: Mapping[str, int]) -> Program:
        return traced(given["rows"], given["length"])

    def execute(given: Mapping[str, int], args: list[Any]) -> Sequence[Any]:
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


def _reads_alike(fewer: Programs, programs: Programs) -> bool:
    def agree(seed: int) -> bool:
        prompt = _made_up(
            programs, programs.sizes.chunk[-1] - 1, seed
        )  # the last chunk has padding

        def read(own: Programs, size: int) -> tuple[int, list[Any]]:
            token, state = _read(own, prompt, size)
            return np.asarray(token).item(), _cut(own, state, len(prompt))

        token, state = read(fewer, fewer.sizes.chunk[0])
        others = (read(programs, size) for size in programs.sizes.chunk)
        return all(own == token and _are_alike(programs, state, rest) for own, rest in others)

    # With numbers of few bits, rounding may well choose another of a made-up prompt's tokens.
    sizes = (np.dtype(leaf.dtype).itemsize for leaf in programs.model.state.leaves)
    return any(map(agree, range(_TRIES if programs.pack.narrow or min(sizes) < 4 else 1)))


def _keeps_its_past(programs: Programs) -> bool:
    """A chunk of a prompt is read by itself, and with what follows it."""
    prompt, count, alone = _first_chunk(programs)
    wholes = (state for state, _ in _in_whole_chunks(programs, prompt))
    return all(_are_alike(programs, alone, _cut(programs, whole, count)) for whole in wholes)


def _prefill_appends(programs: Programs) -> bool:
    prompt, _, _ = _first_chunk(programs)
    return all(_is_unwritten(programs, *each) for each in _in_whole_chunks(programs, prompt))


def _steps_as_it_reads(programs: Programs) -> bool:
    prompt, count, alone = _first_chunk(programs)
    stepped = _stepped(programs, prompt[: count + 1])
    return _are_alike(programs, alone, _cut(programs, stepped, count))


def _step_appends(programs: Programs) -> bool:
    prompt = _made_up(programs, min(programs.sizes.chunk[0] + 1, programs.sizes.context[-1]))
    return _is_unwritten(programs, _stepped(programs, prompt), len(prompt))


def _in_whole_chunks(programs: Programs, prompt: Any) -> Iterator[tuple[list[Any], int]]:
    """For the smallest and the largest: the state after as much as they take, and how much."""
    for size in {programs.sizes.chunk[0], programs.sizes.chunk[-1]}:
        count = len(prompt) // size * size
        yield _read(programs, prompt[:count], size)[1], count


def _stepped(programs: Programs, prompt: Any) -> list[Any]:
    """The state of a slot into which steps have read all but the first token."""
    sizes, run = programs.sizes, programs.executables
    _, first = _read(programs, prompt[:1], sizes.chunk[0])
    every = programs.new_state(of_prompt=False).arrays
    every = run[Shape("insert")].execute([sizes.context[-1], 0, 0, *first, *every]).wait()
    rows, latest = sizes.slots[0], np.zeros(sizes.slots[-1], np.int32)
    for position in range(1, len(prompt)):
        step = run[Shape("step", round_up(sizes.context, position + 1), rows)]
        latest[0], positions = prompt[position], np.array([position, *[0] * (rows - 1)], np.int32)
        _, *every = step.execute([positions, *greedy(rows), latest, *every[1:]]).wait()
    return run[Shape("keep", sizes.context[-1])].execute([0, *every]).wait()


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


def _can_be_marked(programs: Programs) -> bool:
    """Whether `_marked` changes each array that could hold a NaN."""
    inexact = (a for a in programs.model.state.leaves if jnp.issubdtype(a.dtype, jnp.inexact))
    return all(jnp.issubdtype(a.dtype, jnp.floating) and a.fill == 0 for a in inexact)


def _first_chunk(programs: Programs) -> tuple[Any, int, list[Any]]:
    """A prompt, how many of its tokens make a smallest chunk, and the state of only those."""
    sizes = programs.sizes
    count = min(sizes.chunk[0], sizes.context[-1] - 1)
    prompt = _made_up(programs, min(max(2 * count, sizes.chunk[-1]), sizes.context[-1]))
    return prompt, count, _cut(programs, _read(programs, prompt[:count], sizes.chunk[0])[1], count)


def _made_up(programs: Programs, count: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).integers(
        programs.model.vocabulary, size=count, dtype=np.int32
    )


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


def _of_lengths(subject: Subject, base: Mapping[str, int], lengths: Sequence[int]) -> str | None:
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
