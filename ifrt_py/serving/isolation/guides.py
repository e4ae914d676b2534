"""Arguments that say where a request's data ends, such as its lengths.

A model that goes by one is right only if it points inside the request. So the check tries values
for it, all of them at a small size, and each request is held to that range.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.serving.isolation.run import Run
from ifrt_py.serving.isolation.subject import Mask, Subject

_ANY_TOKEN = 99
_ALL_TRIED = 8


class Guide(NamedTuple):
    """A length or an index into `dimension`, or a mask along it.

    Attributes:
        inputs: The indices of the inputs that it is about.
        axis: That of `dimension` in a mask, which must not hide all of it. None for a length.
        least: For a length, the smallest.
        most: For a length, the largest less the size of `dimension`. For a mask, the largest, or
            None if it is really tokens, of which any that is not 0 counts.
    """

    inputs: tuple[int, ...]
    dimension: str
    axis: int | None
    least: int
    most: int | None

    def trials(self, size: int) -> list[dict[int, Any]]:
        """Values to try for its inputs, in a request of this size."""
        if self.axis is not None:
            ends = [(1, 1), (1, 0), (0, 1), *[(_ANY_TOKEN, _ANY_TOKEN)] * (self.most is None)]
            return [{self.inputs[0]: Mask(self.axis, *own)} for own in ends if own[0] or size > 1]
        every = range(self.least, size + (self.most or 0) + 1)
        tried = every if size <= _ALL_TRIED else [*every[:2], every[-1]]
        found = {
            tuple(number if index == own else other for index in self.inputs)
            for own in self.inputs
            for number in tried
            for other in (every[0], every[-1])
        }
        return [dict(zip(self.inputs, numbers, strict=True)) for numbers in sorted(found)]

    def check(self, value: Any, size: int) -> None:
        """Errors are predicates about the argument."""
        if not (value := np.asarray(value)).size:
            return
        if self.axis is None:
            most = size + (self.most or 0)
            if value.min() < self.least or value.max() > most:
                raise InvalidArgumentError(
                    f"points into {self.dimension}, which has the size {size}, so it should be "
                    f"from {self.least} to {most}; otherwise it would reach the padding"
                )
        elif (
            not value.any(self.axis).all()
            or value.min() < 0
            or not (self.most is None or np.isin(value, (0, 1)).all())
        ):
            raise InvalidArgumentError(
                f"says where the data ends along {self.dimension}, so it should be "
                f"{'0 or 1' if self.most else '0 or more'} everywhere, and not 0 all the way; "
                "otherwise it would point into the padding"
            )


def candidates(subject: Subject, dimension: str, run: Run, bound: int) -> Iterator[Guide]:
    """The widest first. `run` is one in which the padding was not hidden without a guide."""
    along = possible_masks(subject, dimension, bound)
    lengths = [
        index
        for index, spec in enumerate(subject.specs[bound:], bound)
        if spec.dtype.kind in "iu" and len(spec.shape) <= 2 and not spec.key_impl
        if dimension not in getattr(subject.inputs[index], "shape", ())
    ]
    for group in [*((index,) for index in lengths), *[tuple(lengths)] * (len(lengths) > 1)]:
        for least, most in (0, 0), (1, 0), (0, -1):
            yield Guide(group, dimension, None, least, most)
    for index, axis in reversed(along.items()):
        if run.blind_accesses and subject.specs[index].dtype.kind in "iu":
            yield Guide((index,), dimension, axis, 0, None)  # tokens
            yield Guide((index,), dimension, None, 0, -1)  # indices
        if run.blind_accesses or run.compares_places:
            yield Guide((index,), dimension, axis, 0, 1)


def possible_masks(subject: Subject, dimension: str, bound: int) -> dict[int, int]:
    """The indices of the inputs that could be one along `dimension`, each with that axis."""
    return {
        index: declared.shape.index(dimension)
        for index, (spec, declared) in enumerate(zip(subject.specs, subject.inputs, strict=True))
        if index >= bound and declared and dimension in declared.shape and declared.fill == 0
        if spec.dtype.kind in "biu" or "mask" in spec.path.lower()
    }
