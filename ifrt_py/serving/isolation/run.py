"""The settings of one symbolic run, and what it comes across."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import numpy as np

from ifrt_py.serving.isolation import terms
from ifrt_py.serving.isolation.terms import Terms
from ifrt_py.serving.isolation.values import WIDE, Symbolic, Value

_T = TypeVar("_T")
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
        wide: See `values.WIDE`.
        log: If it is a list, it gets each op's description and its results.
        opaque: An op whose code is out of sight, and was taken to treat elements apart.
        effects: The ops that act on the world, each with what it was given.
        may_not_end: Whether the data decides how long a loop goes on.
        has_masked: Whether a mask has hidden a symbol, which is right only if that is finite.
        has_crossed: Whether an op brought together elements from along a spelled axis.
        has_stride: Whether an op skipped along a spelled axis, so that odd sizes may differ.
        has_threshold: Whether an op would act otherwise at a larger size.
        steps: Those that an open program took. Any that another size changes is a threshold.
        compares_places: Whether known places along a spelled axis were compared with a symbol.
        blind_accesses: How often a spelled axis was indexed with a symbol.
        merged: The sizes of spelled axes that have taken in a folded one, unless it is `exact`.
            Neighbouring elements of those share a symbol.
        needs_exact: Whether elements were picked from such an axis, so that it matters which.
        regrouped: A reshape that cuts elements into other pieces than they came in.
        carried: The symbols that loops carried, where a few turns stood for all.
    """

    masks: bool = False
    exact: bool = False
    wide: Collection[int] = ()
    log: list[tuple[str, list[Value]]] | None = None
    opaque: str | None = None
    effects: list[tuple[str, list[Value]]] = attrs.Factory(list)
    may_not_end: bool = False
    has_masked: bool = False
    has_crossed: bool = False
    has_stride: bool = False
    has_threshold: bool = False
    steps: set[Step] = attrs.Factory(set)
    compares_places: bool = False
    blind_accesses: int = 0
    merged: set[int] = attrs.Factory(set)
    needs_exact: bool = False
    regrouped: str | None = None
    carried: list[Terms] = attrs.Factory(list)

    @property
    def can_be_probed(self) -> bool:
        """Whether executing the program on made-up data can do no harm."""
        return not (self.effects or self.may_not_end)

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that takes back what ops have added since now."""
        lists: list[list[Any]] = [self.carried, self.effects, [] if self.log is None else self.log]
        lengths, blind_accesses = list(map(len, lists)), self.blind_accesses

        def undo() -> None:
            self.blind_accesses = blind_accesses
            for own, length in zip(lists, lengths, strict=True):
                del own[length:]

        return undo

    def note_picking(self, value: Symbolic, axis: int) -> None:
        """That only some of its elements along `axis` are taken or changed."""
        self.needs_exact |= value.terms.shape[axis] in self.merged

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token, wide = _CURRENT.set(self), WIDE.set(self.wide)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            WIDE.reset(wide)
            _CURRENT.reset(token)


class Interpreter(Protocol):
    """A program that has been read, and can be run on symbols any number of times."""

    def __call__(self, inputs: Sequence[Value]) -> list[Value]: ...


def current() -> Run:
    return _CURRENT.get()


def spent_after(ops: Sequence[tuple[Sequence[_T], bool]], results: Sequence[_T]) -> list[set[_T]]:
    """For each op, the values that none after it needs, and whose memory can go.

    Each is given as its operands, and whether it has a body, which may use any value.
    """
    last = {name: index for index, (operands, _) in enumerate(ops) for name in operands}
    earliest = max((index for index, (_, has_body) in enumerate(ops) if has_body), default=0)
    spent: list[set[_T]] = [set() for _ in ops]
    for name in last.keys() - results:
        spent[max(last[name], earliest)].add(name)
    return spent


def symbols_of(values: Sequence[Value]) -> Terms:
    """Those that occur in any of `values`."""
    own = [v.terms[terms.is_symbol(v.terms)] for v in values if isinstance(v, Symbolic)]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *own]))
