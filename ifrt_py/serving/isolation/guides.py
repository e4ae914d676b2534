"""Arguments that say where a request's data ends, such as its lengths.

A model that goes by one is right only if it points inside the request. So the check tries values
for it, and each request is held to the range that was tried.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.serving.isolation.run import Run
from ifrt_py.serving.isolation.subject import Subject

_ANY_TOKEN = 99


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

    def values(self, size: int) -> set[int]:
        """Those to try, for a request of this size."""
        if self.axis is not None:
            return {1, self.most or _ANY_TOKEN}
        return {self.least, size + (self.most or 0)}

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
    if not (run.blind_accesses or run.compares_places):
        return
    lengths, masks = [], []
    for index in range(bound, len(subject.specs)):
        spec, declared = subject.specs[index], subject.inputs[index]
        if declared is not None and dimension in declared.shape:
            may_be_mask = spec.dtype.kind in "biu" or "mask" in spec.path.lower()
            if run.blind_accesses and declared.fill == 0 and may_be_mask:
                masks.append((index, declared.shape.index(dimension), spec.dtype.kind in "iu"))
        elif spec.dtype.kind in "iu" and len(spec.shape) <= 2 and not spec.key_impl:
            lengths.append(index)
    for group in [*((index,) for index in lengths), *[tuple(lengths)] * (len(lengths) > 1)]:
        for least, most in (0, 0), (1, 0), (0, -1):
            yield Guide(group, dimension, None, least, most)
    for index, axis, may_be_tokens in reversed(masks):
        for largest in (None, 1) if may_be_tokens else (1,):
            yield Guide((index,), dimension, axis, 0, largest)
