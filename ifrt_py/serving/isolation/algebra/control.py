"""Branches and loops."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ifrt_py.serving.isolation import run, terms
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.values import Value, aligned, known, of_terms, spell

MAX_TURNS = 2**16
"""Of a loop that is followed turn by turn. Past it, a few turns stand for the rest."""

Body = Callable[[Sequence[Value]], list[Value]]


def branch(index: Value, branches: Sequence[Callable[[], list[Value]]]) -> list[Value]:
    """`index` is a scalar. Out of range, it takes the last branch."""
    if (number := known(index)) is not None:
        return branches[int(number) if 0 <= int(number) < len(branches) else -1]()
    results = [each() for each in branches]
    return [_either(index, own) for own in zip(*results, strict=True)]


def _either(index: Value, choices: Sequence[Value]) -> Value:
    if len({choice.shape for choice in choices}) > 1:
        raise run.UndecidedError("gives a shape that depends on the data")
    result = choices[-1]
    for number, choice in enumerate(choices[:-1]):
        result = apply("select", apply(f"is {number}", index, dtype=np.dtype(bool)), choice, result)
    return result


def loop(
    goes_on: Callable[[Sequence[Value]], Value],
    body: Body,
    state: Sequence[Value],
    changing: Collection[int],
) -> list[Value]:
    """A while loop, whose body passes on untouched all of `state` that is not `changing`.

    One that walks along a spelled axis is followed turn by turn. In any other, such as one over
    layers, a few turns with an unknown counter stand for all.
    """
    current = run.current()
    blind_accesses, undo = current.blind_accesses, current.checkpoint()
    # An axis of size 1 is never spelled, so a single turn may be a walk along one.
    last, has_ended = followed(goes_on, body, state, 1)
    if has_ended:
        return last
    if known(goes_on(last)) is None:
        current.may_not_end = True
    elif all(_are_same_numbers(state[index], last[index]) for index in changing):
        raise run.UndecidedError("would never end")
    undo()
    summary = _summary(goes_on, body, state, changing)
    if current.blind_accesses == blind_accesses or known(goes_on(state)) is None:
        return summary
    undo()
    last, has_ended = followed(goes_on, body, state, MAX_TURNS)
    return last if has_ended else _summary(goes_on, body, last, changing)


def _are_same_numbers(first: Value, second: Value) -> bool:
    numbers = known(first)
    return numbers is not None and np.array_equal(numbers, known(second))  # type: ignore[arg-type]


def followed(
    goes_on: Callable[[Sequence[Value]], Value], body: Body, state: Sequence[Value], most: int
) -> tuple[list[Value], bool]:
    """The state after the turns that are known to happen, and whether those were all."""
    while (answer := known(goes_on(state))) is not None and answer and most:
        state, most = body(state), most - 1
    return list(state), answer is not None and not answer


def _summary(
    goes_on: Callable[[Sequence[Value]], Value],
    body: Body,
    state: Sequence[Value],
    changing: Collection[int],
) -> list[Value]:
    state = [_unsettled(i, v) if i in changing else v for i, v in enumerate(state)]
    undo = run.current().checkpoint()
    # A number may be relied on only if the body keeps it.
    while any(spell(state[index]).has_numbers for index in changing):
        after = body(state)
        undo()
        changed = {i: own for i in changing if (own := _widened(i, state[i], after[i])) is not None}
        if not changed:
            break
        state = [changed.get(index, value) for index, value in enumerate(state)]
    # Enough turns for each array to reach each other, in whatever order they feed each other.
    for _ in range(1 + sum(bool(state[index].shape) for index in changing)):
        answer, after = goes_on(state), body(state)
        if any(new.shape != old.shape for new, old in zip(after, state, strict=True)):
            raise run.UndecidedError("changes the shape of what it carries")
        state = [
            apply("select", apply("repeats", answer), new, old) if index in changing else old
            for index, (new, old) in enumerate(zip(after, state, strict=True))
        ]
    run.current().carried.append(run.symbols_of([state[index] for index in changing]))
    return state


def _unsettled(label: int, value: Value) -> Value:
    """A scalar may be the counter, which must not look as if it stayed 0."""
    return aligned([value])[0] if value.shape else apply(f"carried {label}", value)


def _widened(label: int, old: Value, new: Value) -> Value | None:
    """`old` with symbols for the numbers that `new` does not have too. None if it has all."""
    if old.shape != new.shape:
        raise run.UndecidedError("changes the shape of what it carries")
    before, after = aligned([old, new])
    is_lost = ~terms.is_symbol(before.terms) & (before.terms != after.terms)
    if not is_lost.any():
        return None
    is_lost = is_lost if not is_lost.all() else np.True_
    own = np.where(is_lost, terms.symbol(("carried", label), before.terms), before.terms)
    return of_terms(old.shape, old.dtype, own, before.folded)
