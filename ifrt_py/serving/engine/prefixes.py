"""The states of ended requests, from which a prompt that begins alike can go on."""

import math
from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from ifrt_py.core import checks
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import InvalidArgumentError

MAX_ENTRIES = 1024

Tokens = npt.NDArray[np.int32]


def _max_bytes(value: int) -> int:
    return checks.integer("max_bytes", value, 1)


def _by(name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name):
        raise InvalidArgumentError(
            f"by should be the name of a custom option, or None, got {name!r}"
        )
    return name


@attrs.frozen
class PrefixCache:
    """Has an `Engine` reuse what it has read, as for a system prompt or a chat's earlier turns.

    Attributes:
        max_bytes: Of the device's memory. What was used longest ago goes first.
        by: The custom option that names a request's tenant. Only a tenant's own requests reuse its
            tokens, as the time saved would tell others what it has sent. Requests without the
            option are one tenant. With None, all share.
    """

    max_bytes: int = attrs.field(default=256 * 2**20, converter=_max_bytes)
    by: str | None = attrs.field(default="tenant", converter=_by, kw_only=True)


@attrs.frozen(eq=False)
class Prefix:
    """One slot's state after `tokens`, cut to a compiled `length` that holds them."""

    tenant: Hashable
    tokens: Tokens
    length: int
    arrays: list[Any]

    @property
    def size(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self.arrays)


class Prefixes:
    """One engine's cache. Only its runner's thread uses it."""

    def __init__(self, settings: PrefixCache) -> None:
        self.max_bytes, self._by = settings.max_bytes, settings.by
        self._sizes: dict[Prefix, int] = {}  # the one used longest ago first

    def tenant_of(self, options: CustomOptions) -> Hashable:
        return None if self._by is None else repr(options.get(self._by))

    def find(self, tenant: Hashable, tokens: Tokens) -> tuple[Prefix | None, int]:
        """The entry that has the most of the first `tokens`, and how many."""
        own = ((p, _in_common(p.tokens, tokens)) for p in self._sizes if p.tenant == tenant)
        return max(own, key=lambda found: found[1], default=(None, 0))

    def note_used(self, prefix: Prefix) -> None:
        self._sizes[prefix] = self._sizes.pop(prefix)

    def add(self, new: Prefix) -> None:
        """It takes the place of those that it goes on from."""
        for old in list(self._sizes):
            if old.tenant == new.tenant and _in_common(old.tokens, new.tokens) == len(old.tokens):
                del self._sizes[old]
        self._sizes[new] = new.size
        while len(self._sizes) > MAX_ENTRIES or sum(self._sizes.values()) > self.max_bytes:
            del self._sizes[next(iter(self._sizes))]


def _in_common(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count
