"""The shapes of an open program's outputs, for a model that does not declare them."""

from collections.abc import Sequence
from typing import Any

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.program import Program
from ifrt_py.serving.isolation.run import UndecidedError
from ifrt_py.serving.isolation.subject import OPEN_SIZES, Case, Subject
from ifrt_py.serving.padded import Padded


def of_outputs(program: Program, inputs: Sequence[ArraySpec]) -> list[Any] | None:
    """Each size is a number, a name in `inputs`, or None. All is None if it cannot be followed."""
    names = sorted({size for spec in inputs for size in spec.shape if isinstance(size, str)})
    declared = [
        None if ... in spec.shape else Padded(["" if n is None else n for n in spec.shape], "f", 0)
        for spec in inputs
    ]
    subject = Subject(program, lambda _: program, lambda *_: (), declared)
    # Each dimension grows once while the others stay, so that no two look alike.
    for size in OPEN_SIZES:
        trials = [{"": size}, *({"": size, name: 2 * size} for name in names)]
        trials.append({**dict.fromkeys(names, size), "": 2 * size})
        try:
            found = [own.outputs for own in subject.outcomes([Case(s, {}) for s in trials])]
        except UndecidedError:
            continue
        follows = {tuple(sizes.get(name, sizes[""]) for sizes in trials): name for name in names}
        return [
            tuple(
                seen[0] if len(set(seen)) == 1 else follows.get(seen)
                for seen in zip(*(value.shape for value in output), strict=False)
            )
            for output in zip(*found, strict=True)
        ]
    return None
