"""The `Array` of a backend that has only buffers."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from ifrt_py.core.array import ArraySpec, HostArray, type_text
from ifrt_py.core.device import Device
from ifrt_py.core.errors import Error, FailedPreconditionError


class Producer(Protocol):
    """The execution that computes an array."""

    @property
    def is_finished(self) -> bool: ...

    def wait(self) -> None: ...


class Holder(Protocol):
    """The backend that holds an array."""

    def to_host(self, buffer: Any) -> HostArray: ...

    def buffer_type(self, buffer: Any) -> tuple[Sequence[int], np.dtype[Any]]: ...


class BufferSlot:
    """A buffer, or the place where the execution `producer` will put one.

    Executions hold this, not the array, so that deleting an array in use is safe.

    Attributes:
        owner: From `Memory.owner_of`. It keeps the buffer from being freed.
    """

    __slots__ = ("buffer", "owner", "producer")

    def __init__(
        self, buffer: Any = None, producer: Producer | None = None, owner: object = None
    ) -> None:
        self.buffer = buffer
        self.owner = owner
        self.producer = producer

    def is_ready(self) -> bool:
        return (producer := self.producer) is None or producer.is_finished

    def get(self) -> Any:
        if (producer := self.producer) is not None:
            producer.wait()
            self.producer = None  # it has succeeded, and holds its request
        return self.buffer

    def get_if_computed(self) -> Any:
        """The buffer, or None if its execution is still running or has failed."""
        try:
            return self.get() if self.is_ready() else None
        except Error:
            return None


class BufferArray:
    """An `Array` whose values are in one buffer of a backend, now or once they are computed.

    Attributes:
        slot: Has the `buffer`. None once the array is deleted.
    """

    __slots__ = ("__weakref__", "backend", "device", "dtype", "shape", "slot")

    def __init__(
        self,
        backend: Holder,
        device: Device,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        slot: BufferSlot,
    ) -> None:
        self.backend = backend
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.slot: BufferSlot | None = slot

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        slot = self.live_slot()  # held, in case another thread deletes the array meanwhile
        host = self.backend.to_host(slot.get())
        if slot.owner is not None and (host is slot.buffer or not np.asarray(host).flags.owndata):
            copy = True  # a view of the buffer would outlive `free`
        return np.array(host, dtype=dtype, copy=copy or None)

    def is_ready(self) -> bool:
        return self.live_slot().is_ready()

    def block_until_ready(self) -> "BufferArray":
        self.live_slot().get()
        return self

    def delete(self) -> None:
        self.slot = None

    def is_deleted(self) -> bool:
        return self.slot is None

    def live_slot(self) -> BufferSlot:
        if (slot := self.slot) is None:
            raise FailedPreconditionError(f"{self!r} cannot be used: it was deleted or donated")
        return slot

    def __repr__(self) -> str:
        state = " (deleted)" if self.is_deleted() else ""
        return f"<Array {type_text(self.known_shape(), self.dtype)} on {self.device!r}{state}>"

    def known_shape(self) -> Sequence[Any]:
        """The shape as far as it is known now, with no wait."""
        return self.shape


class OpenArray(BufferArray):
    """An output whose shape is known only once it is computed, so asking for that waits."""

    __slots__ = ("_declared", "_shape")

    def __init__(self, backend: Holder, device: Device, spec: ArraySpec, slot: BufferSlot) -> None:
        self.backend, self.device, self.dtype, self.slot = backend, device, spec.dtype, slot
        self._declared = spec.shape
        self._shape: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        if self._shape is None:
            self._shape = tuple(self.backend.buffer_type(self.live_slot().get())[0])
        return self._shape

    def known_shape(self) -> Sequence[Any]:
        slot = self.slot
        if self._shape is None and slot and slot.is_ready() and slot.buffer is not None:
            self._shape = tuple(self.backend.buffer_type(slot.buffer)[0])
        return self._declared if self._shape is None else self._shape
