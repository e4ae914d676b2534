"""Turns a model's two functions into the programs that an engine runs."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends.jax import tracing
from ifrt_py.serving.engine.generation import greedy
from ifrt_py.serving.engine.sampling import next_tokens
from ifrt_py.serving.engine.sizes import Sizes
from ifrt_py.serving.engine.state import StateShape

_NUMBER = np.zeros((), np.int32)


class Shape(NamedTuple):
    """Names a program. `size` counts the tokens of a chunk, or the rows of a step.

    Those that copy whole slots have no `length`.
    """

    kind: Literal["prefill", "step", "clear", "insert", "move", "wipe", "keep", "reuse"]
    length: int = 0
    size: int = 1

    @property
    def takes_weights(self) -> bool:
        return self.kind in ("prefill", "step")

    @property
    def is_of_prompt(self) -> bool:
        """Whether the state that it changes is the prompt's, and not that of all slots."""
        return self.kind in ("prefill", "clear", "reuse")


class Model:
    """A prompt is read into a state of one slot, which is cleared first, and then inserted into the
    state of all slots. A move fills the gap that a request leaves there. A slot that is left empty
    is wiped before a step has it as a row of padding. With a cache of prefixes, a slot is
    kept when its request ends, and a later prompt's state may reuse it in place of being cleared.

    That state comes with each slot's latest token, so a step needs nothing from the one before,
    and with the tokens that the slot has generated, for the penalties.
    Each program takes its state last, donated, and gives it back last. `keep` only reads it.
    Those that overwrite a slot take first the position up to which they must.

    Attributes:
        vocabulary: The number of logits.
    """

    def __init__(
        self,
        weights: Any,
        prefill: Callable[..., Any],
        step: Callable[..., Any],
        state: Any,
        sizes: Sizes,
        *,
        in_blocks: bool,
    ) -> None:
        """It keeps only the types of `weights`. If `in_blocks`, a slot can be written in part."""
        (self._weights,) = tracing.abstract("step", [weights])
        self._prefill, self._step, self.vocabulary = prefill, step, 0
        self._slots, self._context = sizes.slots[-1], sizes.context[-1]
        self.state = StateShape(state, self._context, sizes.context[0 if in_blocks else -1])

    def for_one_slot(self) -> "Model":
        model = copy.copy(self)
        model._slots = 1
        return model

    def initial(self, *, of_prompt: bool) -> list[Any]:
        """The flat state for a prompt, or that of all slots."""
        if of_prompt:
            return self.state.initial(1)
        return [*self._no_tokens(), *self.state.initial(self._slots)]

    def _no_tokens(self) -> tuple[Any, Any]:
        """Each slot's latest token; and by position those that it has generated, or else -1."""
        shape = self._slots, self._context
        return np.zeros(self._slots, np.int32), np.full(shape, -1, np.int32)

    def program(self, shape: Shape) -> Program:
        weights, slots, ints = self._weights, self._slots, np.zeros(shape.size, np.int32)
        one, every = self.state.example(1), (*self._no_tokens(), self.state.example(slots))
        rows = shape.size if shape.kind == "step" else 1
        sampling = greedy(rows)
        kinds: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
            "prefill": (self._prefilled, (weights, ints, _NUMBER, _NUMBER, *sampling, one)),
            "step": (self._stepped, (weights, ints, *sampling, every)),
            "clear": (lambda end, state: self.state.cleared(state, 0, end), (_NUMBER, one)),
            "insert": (self._inserted, (_NUMBER, _NUMBER, _NUMBER, one, every)),
            "move": (self._moved, (_NUMBER, _NUMBER, _NUMBER, every)),
            "wipe": (self._wiped, (_NUMBER, _NUMBER, every)),
            "keep": (self._kept, (_NUMBER, every)),
            "reuse": (self._reused, (_NUMBER, _NUMBER, self.state.specs(1, shape.length), one)),
        }
        method, examples = kinds[shape.kind]

        def named(*args: Any) -> Any:
            return method(*args, length=shape.length) if shape.length else method(*args)

        named.__name__ = shape.kind
        donated = () if shape.kind == "keep" else len(examples) - 1
        return Program.from_jax(named, *examples, donate_argnums=donated)

    def bare_step(self, rows: int, length: int) -> Program:
        """The model's own step, from its weights, state, tokens and positions."""
        state, ints = self.state.example(self._slots), np.zeros(rows, np.int32)

        def step(*args: Any) -> Any:
            return self._step(*args, length)

        return Program.from_jax(step, self._weights, state, ints, ints)

    def _prefilled(self, weights: Any, tokens: Any, *rest: Any, length: int) -> Any:
        start, count, seeds, settings, state = rest
        answer = self._prefill(weights, state, tokens, start, count, length)
        logits, state = self._checked("prefill", answer, state, ())
        return next_tokens(logits[None], (start + count)[None], seeds, settings), state

    def _stepped(self, weights: Any, positions: Any, *rest: Any, length: int) -> Any:
        seeds, settings, (latest, made, state) = rest
        rows = len(positions)
        answer = self._step(weights, state, latest[:rows], positions, length)
        logits, state = self._checked("step", answer, state, positions.shape)
        made = made.at[jnp.arange(rows), positions].set(latest[:rows])
        tokens = next_tokens(logits, positions + 1, seeds, settings, made[:rows, :length])
        fed_back = jnp.where(positions > 0, jnp.maximum(tokens, 0), 0)  # only padding is at 0
        return tokens, (latest.at[:rows].set(fed_back), made, state)

    def _inserted(self, end: Any, slot: Any, token: Any, one: Any, every: Any) -> Any:
        latest, made, state = every
        state = self.state.inserted(state, slot, end, one)
        return latest.at[slot].set(token), made.at[slot].set(-1), state

    def _moved(self, end: Any, slot: Any, source: Any, every: Any) -> Any:
        latest, made, state = every
        state = self.state.moved(state, slot, end, source)
        return latest.at[slot].set(latest[source]), made.at[slot].set(made[source]), state

    def _wiped(self, end: Any, slot: Any, every: Any) -> Any:
        latest, made, state = every
        return latest.at[slot].set(0), made.at[slot].set(-1), self.state.cleared(state, slot, end)

    def _kept(self, slot: Any, every: Any, *, length: int) -> Any:
        return self.state.read(every[-1], slot, length)

    def _reused(self, end: Any, count: Any, parts: Any, one: Any, *, length: int) -> Any:
        return self.state.begun_with(one, end, parts, count)

    def _checked(self, name: str, answer: Any, state: Any, rows: tuple[int, ...]) -> Any:
        def types(tree: Any) -> Any:
            return jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", tree)

        is_pair = isinstance(answer, tuple) and len(answer) == 2 and hasattr(answer[0], "shape")
        if is_pair and answer[0].ndim == len(rows) + 1:
            self.vocabulary = self.vocabulary or answer[0].shape[-1]
            if answer[0].shape == (*rows, self.vocabulary) and types(answer[1]) == types(state):
                return answer
        logits = [*rows, self.vocabulary or "vocabulary"]
        raise InvalidArgumentError(
            f"{name} should return logits of the shape {logits} and the state {types(state)}, "
            f"got {types(answer)}"
        )
