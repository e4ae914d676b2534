"""Where a remote array's values are."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ifrt_remote import messages, tensors
from ifrt_remote.link import Handle, Link


class Buffer:
    """Small values are kept here, and sent with each call. Large ones stay on the server.

    Attributes:
        place: The values, or their handle. An output has a handle at least until it is computed.
        is_shared: Whether several arrays have had it, so that the server must not reuse its memory.
    """

    __slots__ = ("dtype", "is_shared", "place", "shape")

    def __init__(
        self, place: Handle | npt.NDArray[Any], shape: tuple[Any, ...], dtype: np.dtype[Any]
    ) -> None:
        self.place, self.shape, self.dtype, self.is_shared = place, shape, dtype, False

    @classmethod
    def of(cls, link: Link, host: npt.NDArray[Any]) -> "Buffer":
        """A copy of `host`."""
        if host.nbytes <= messages.INLINE_BYTES:
            copy = np.array(host, order="C")
            copy.setflags(write=False)
            return cls(copy, host.shape, host.dtype)
        handle = Handle(link)
        link.ask(messages.Put(handle.number, tensors.to_wire(host)))
        return cls(handle, host.shape, host.dtype)

    def values(self) -> npt.NDArray[Any]:
        if not isinstance(place := self.place, Handle):
            return place
        fetched = place.link.ask(messages.Fetch(next(place.link.numbers), place.number))
        return tensors.from_wire(fetched.tensor)


def argument(place: Handle | npt.NDArray[Any]) -> messages.Argument:
    """A handle must be kept until the message with this is sent, or its release could go first."""
    return place.number if isinstance(place, Handle) else tensors.to_wire(place)
