"""How a backend lays bound weights out for its kernels."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import attrs
import numpy as np

from ifrt_py.core.array import Array, HostArray
from ifrt_py.core.errors import InvalidArgumentError

NARROW = ("bfloat16", "int8")


class Pack(NamedTuple):
    """What a caller has asked for: how many bound inputs may be packed, and which of `NARROW`."""

    inputs: int = 0
    narrow: str | None = None

    @property
    def argument(self) -> bool | str:
        """As `bind` takes it."""
        return self.narrow or self.inputs > 0

    def extended(self, inputs: int, pack: bool | str) -> "Pack":
        """After a `bind` with `pack`, which makes that many in all."""
        if isinstance(pack, bool | np.bool_ | int | None) and not pack:
            return self
        if not isinstance(pack, bool | np.bool_ | int) and not (
            type(pack) is str and pack in NARROW
        ):
            raise InvalidArgumentError(
                f'pack should be True, False, "bfloat16" or "int8", got {pack!r:.100}'
            )
        new = Pack(inputs, pack if isinstance(pack, str) else None)
        if self.inputs and self.narrow != new.narrow:
            raise InvalidArgumentError(
                f"earlier arguments are bound with pack={self.argument!r}, and pack={pack!r} would "
                "cover them too; give the same, or bind these without pack"
            )
        return new if inputs else self


class Layout(Protocol):
    """One arrangement of a weight. It is hashable, and equal ones can share a packed array."""

    def pack(self, array: HostArray | Array, where: Any) -> Array:
        """A rearranged copy at `where`, of a NumPy array or of an array that the backend owns."""

    def unpack(self, packed: Array) -> HostArray:
        """The values that `pack` was given, as a narrow packing has rounded them."""


@attrs.frozen
class Packing:
    """What `Backend.packing` returns.

    Attributes:
        source: StableHLO that computes what the program does, from packed weights. It takes
            `inputs`, and then the inputs that are not bound. `Backend.compile` will get it.
        inputs: For each, the index of a bound input, and its layout or None for the array as it
            is. A weight may come more than once.
        key: Changes whenever the same program is rewritten in another way. Saved and cached code
            is found by it, as `source` differs in trifles once a program has been saved.
        unpacked: Why a bound input is not packed, by its index.
    """

    source: bytes = attrs.field(repr=False)
    inputs: tuple[tuple[int, Layout | None], ...]
    key: str = attrs.field(repr=False)
    unpacked: Mapping[int, str] = attrs.field(factory=dict, repr=False, hash=False)

    @classmethod
    def nothing(cls, unpacked: Mapping[int, str]) -> Self:
        """Leaves the program as it is, and says why."""
        return cls(b"", (), "", unpacked)
