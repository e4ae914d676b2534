"""The sizes that an engine compiles."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from ifrt_py.core import checks
from ifrt_py.core.errors import InvalidArgumentError

MAX_SIZES = 16  # of each dimension
_CHUNKS = (16, 32, 128)


@attrs.frozen
class Sizes:
    """Each in rising order. The last of `slots` and of `context` are the limits."""

    slots: Sequence[int]
    context: Sequence[int]
    chunk: Sequence[int]

    @classmethod
    def of(cls, given: Mapping[str, int | Iterable[int]]) -> "Sizes":
        """See `Engine`."""
        if not isinstance(given, Mapping) or set(given) - {"chunk"} != {"slots", "context"}:
            raise InvalidArgumentError(
                f'sizes should have "slots", "context" and perhaps "chunk", got {given!r}'
            )
        slots, context = (
            _listed("slots", given["slots"], 1),
            _listed("context", given["context"], 128),
        )
        chunk = _listed("chunk", given.get("chunk", [min(n, context[-1]) for n in _CHUNKS]), 16)
        # Or a prompt's last chunk could reach past the end of its slot.
        if chunk[-1] > context[-1] or any(size % chunk[0] for size in (*chunk, context[-1])):
            raise InvalidArgumentError(
                f"the chunks {chunk} and the longest context, {context[-1]}, should be multiples "
                'of the smallest chunk, and no chunk longer than that context; set sizes["chunk"]'
            )
        return cls(slots, context, chunk)

    @property
    def fewest(self) -> "Sizes":
        """One of each, with which any request can run."""
        return Sizes(self.slots[-1:], self.context[-1:], self.chunk[:1])


def round_up(sizes: Sequence[int], size: int) -> int:
    """The smallest that holds `size`."""
    return sizes[bisect.bisect_left(sizes, size)]


def _listed(name: str, given: int | Iterable[int], first: int) -> list[int]:
    """A number stands for itself, and for `first` and its doublings below it."""
    if not isinstance(given, Iterable):
        most = checks.integer(f"sizes[{name!r}]", given, 1, 2**24)
        return [*(first << n for n in range(24) if first << n < most), most]
    each = list(itertools.islice(given, MAX_SIZES + 1))
    if not 0 < len(each) <= MAX_SIZES:
        raise InvalidArgumentError(f"sizes[{name!r}] should list from 1 to {MAX_SIZES} sizes")
    return sorted({checks.integer(f"each size of {name}", size, 1, 2**24) for size in each})
