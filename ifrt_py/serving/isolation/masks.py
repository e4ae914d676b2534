"""Requests whose own mask may hide a whole row of scores, as that of left-padded text does.

A softmax spreads evenly over such a row, padding included. Few requests begin with a hidden
element, so what follows from that is tried only when the first one comes.
"""

import functools
from collections.abc import Callable
from typing import Any

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.serving.isolation.subject import Mask


class PossibleMask:
    """An input along `dimension`, which is its `axis`.

    Args:
        hides_padding: Whether the padding stays hidden if the input is such a `Mask`.
    """

    def __init__(
        self, index: int, dimension: str, axis: int, hides_padding: Callable[[Mask], bool]
    ) -> None:
        self.index, self.dimension, self._axis = index, dimension, axis
        self._hides_padding = functools.cache(hides_padding)
        self._is_harmless = False

    def check(self, value: Any) -> None:
        """Errors are predicates about the argument."""
        if self._is_harmless or not value.size or value.take(0, self._axis).all():
            return
        all_hidden, first_hidden = (self._hides_padding(Mask(self._axis, 0, n)) for n in (0, 1))
        self._is_harmless = all_hidden and first_hidden
        if not first_hidden or not (all_hidden or value.any(self._axis).all()):
            raise InvalidArgumentError(
                f"hides {'all' if first_hidden else 'the start'} of {self.dimension}, which would "
                "let the padding into a softmax; leave out of the request what it hides"
            )
