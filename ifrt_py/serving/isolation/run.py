"""The settings of one symbolic run, and what it comes across."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from ifrt_py.serving.isolation import terms
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import Symbolic, Value

_CURRENT: contextvars.ContextVar["Run"] = contextvars.ContextVar("ifrt symbolic run")


class UndecidedError(Exception):
    """The run cannot go on. The text names the op, and says why."""


class MisfitError(UndecidedError):
    """The program does not take inputs of these sizes."""


class Step(NamedTuple):
    """A comparison, a rounding or the like, of numbers that may be sizes.

    One that `is_monotone` and gives the same for two sizes gives that for all between them.
    """

    numbers: tuple[float, ...]
    is_monotone: bool


@attrs.define
class Run:
    """Within `with run.active()`, the operations of `algebra` read and write this.

    Attributes:
        masks: Whether a factor of 0, or a very low score, hides what it meets. That holds for a
            request's own padding, but not for a neighbour, which could send NaN.
        exact: Whether every element that is moved keeps a symbol of its own, so that it can be
            found again. That costs more.
        log: If it is a list, it gets each op's description and its results.
        opaque: An op whose code is out of sight, and was taken to treat elements apart.
        effects: The ops that act on the world, each with what it was given.
        has_masked: Whether a mask has hidden a symbol, which is right only if that is finite.
        has_crossed: Whether an op brought together elements from along a spelled axis.
        has_stride: Whether an op skipped along a spelled axis, so that odd sizes may differ.
        has_threshold: Whether an op would act otherwise at a larger size.
        steps: Those that an open program took. Any that another size changes is a threshold.
        compares_places: Whether known places along a spelled axis were compared with a symbol.
        blind_accesses: How often a spelled axis was indexed with a symbol.
        carried: The symbols that loops carried, where a few turns stood for all.
    """

    masks: bool = False
    exact: bool = False
    log: list[tuple[str, list[Value]]] | None = None
    opaque: str | None = None
    effects: list[tuple[str, list[Value]]] = attrs.Factory(list)
    has_masked: bool = False
    has_crossed: bool = False
    has_stride: bool = False
    has_threshold: bool = False
    steps: set[Step] = attrs.Factory(set)
    compares_places: bool = False
    blind_accesses: int = 0
    carried: list[Terms] = attrs.Factory(list)

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that takes back what ops have added since now."""
        lists: list[list[Any]] = [self.carried, self.effects, [] if self.log is None else self.log]
        lengths, blind_accesses = list(map(len, lists)), self.blind_accesses

        def undo() -> None:
            self.blind_accesses = blind_accesses
            for own, length in zip(lists, lengths, strict=True):
                del own[length:]

        return undo

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            _CURRENT.reset(token)


class Interpreter(Protocol):
    """A program that has been read, and can be run on symbols any number of times."""

    def __call__(self, inputs: Sequence[Value]) -> list[Value]: ...


def current() -> Run:
    return _CURRENT.get()


def symbols_of(values: Sequence[Value]) -> Terms:
    """Those that occur in any of `values`."""
    own = [v.terms[terms.is_symbol(v.terms)] for v in values if isinstance(v, Symbolic)]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *own]))
