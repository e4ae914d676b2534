"""Runs an engine's programs on made-up prompts, to see which shortcuts the model allows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np

from ifrt_py.core.errors import Error
from ifrt_py.serving.engine.generation import greedy
from ifrt_py.serving.engine.model import Shape
from ifrt_py.serving.engine.programs import Programs
from ifrt_py.serving.engine.sizes import Sizes, round_up
from ifrt_py.serving.isolation import probes
from ifrt_py.serving.isolation.cuts import cut_out

_NARROW_ROUNDING, _TRIES = 0.05, 3


def reads_alike_in_any_chunks(programs: Programs) -> bool:
    """Whether a made-up prompt gives the same token and state in chunks of each size.

    Only then may the streams that wait for a chunk have a say in its size.
    """
    smallest = attrs.evolve(programs.sizes, chunk=programs.sizes.chunk[:1])
    return smallest == programs.sizes or reads_as_with(smallest, programs)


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
    kinds = ["prefill"]
    return _can_be_marked(programs) and _passes("appends", kinds, programs, _prefill_appends)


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

    return programs.holds(question, kinds, check)


def _reads_alike(fewer: Programs, programs: Programs) -> bool:
    def agree(seed: int) -> bool:
        # So that the last chunk has padding.
        prompt = _made_up(programs, programs.sizes.chunk[-1] - 1, seed)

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
    _, count, alone = _first_chunk(programs)
    wholes = (state for state, _ in _in_whole_chunks(programs))
    return all(_are_alike(programs, alone, _cut(programs, whole, count)) for whole in wholes)


def _prefill_appends(programs: Programs) -> bool:
    return all(_is_unwritten(programs, *each) for each in _in_whole_chunks(programs))


def _steps_as_it_reads(programs: Programs) -> bool:
    prompt, count, alone = _first_chunk(programs)
    stepped = _stepped(programs, prompt[: count + 1])
    return _are_alike(programs, alone, _cut(programs, stepped, count))


def _step_appends(programs: Programs) -> bool:
    prompt = _made_up(programs, min(programs.sizes.chunk[0] + 1, programs.sizes.context[-1]))
    return _is_unwritten(programs, _stepped(programs, prompt), len(prompt))


def _in_whole_chunks(programs: Programs) -> Iterator[tuple[list[Any], int]]:
    """For the smallest and the largest: the state after as much as they take, and how much."""
    prompt, _ = _long_prompt(programs)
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


def _long_prompt(programs: Programs) -> tuple[Any, int]:
    """One that fills the largest chunk, and how many of its tokens make a smallest chunk."""
    sizes = programs.sizes
    count = min(sizes.chunk[0], sizes.context[-1] - 1)
    return _made_up(programs, min(max(2 * count, sizes.chunk[-1]), sizes.context[-1])), count


def _first_chunk(programs: Programs) -> tuple[Any, int, list[Any]]:
    """What `_long_prompt` gives, and the state after only that chunk."""
    prompt, count = _long_prompt(programs)
    _, state = _read(programs, prompt[:count], programs.sizes.chunk[0])
    return prompt, count, _cut(programs, state, count)


def _made_up(programs: Programs, count: int, seed: int = 0) -> Any:
    chance = np.random.default_rng(seed)
    return chance.integers(programs.model.vocabulary, size=count, dtype=np.int32)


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
