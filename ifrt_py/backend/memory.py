"""The part of a backend that holds arrays."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ifrt_py.backend.buffer_array import BufferArray, BufferSlot
from ifrt_py.backend.devices import Devices
from ifrt_py.core import arguments, memory
from ifrt_py.core.array import Array, HostArray
from ifrt_py.core.device import Device
from ifrt_py.core.errors import (
    Error,
    ExecutionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)


class Memory(Devices):
    """By default, buffers are read-only NumPy arrays, and each array is a `BufferArray`."""

    # Buffers. For a device with its own memory, override the first three.

    def to_device(self, host: HostArray, device: Device) -> Any:
        """A buffer on `device` that holds a copy of `host`."""
        buffer = np.array(host, order="C")
        buffer.setflags(write=False)
        return buffer

    def to_host(self, buffer: Any) -> HostArray:
        """The values in `buffer`. The caller does not write to them."""
        return np.asarray(buffer)

    def buffer_type(self, buffer: Any) -> tuple[Sequence[int], np.dtype[Any]]:
        """The shape and dtype of a buffer that `Executable.run` returned."""
        return buffer.shape, buffer.dtype

    def free(self, buffer: Any) -> None:
        """Releases a buffer that no array and no execution uses any more.

        It is called once for each buffer that `to_device` or `run` returned, on any thread, perhaps
        from the garbage collector or after `close`. It must not block. A buffer that releases
        itself when it is collected needs none of this.

        The buffers that were given to `pending_outputs` are freed too. Buffers are told apart by
        identity, so a run that gives an argument back must give that very object.
        """

    def memory_stats(self, device: Device) -> Mapping[str, int]:
        """Any of `bytes_in_use`, `peak_bytes_in_use` and `bytes_limit` that it knows."""
        return {}

    # Arrays. For a backend with its own array type, override these too.

    def owns(self, value: object) -> bool:
        """Whether `value` is of this backend's array type. Other values are data on the host."""
        return isinstance(value, BufferArray) and value.backend is self

    def put(self, value: HostArray | Array, where: Any) -> Array:
        """A copy of a NumPy array, or of an array that it `owns`, on the device `where`."""
        if not any(where is device for device in self.devices):
            raise InvalidArgumentError(
                f"where should be one of this client's devices {list(self.devices)}, got {where!r}"
            )
        if isinstance(value, BufferArray) and value.device is where:
            slot = value.live_slot()  # buffers never change, so copies can share one
        else:
            buffer = self.to_device(np.asarray(value), where)
            slot = BufferSlot(buffer, owner=self.owner_of(buffer))
        return BufferArray(self, where, value.shape, value.dtype, slot)

    def place(self, array: Any, where: Any) -> Array:
        """An argument that it `owns`, as `run` takes it at `where`.

        If it is elsewhere, raises `InvalidArgumentError` with a predicate: "should be on ...".
        """
        if array.device is not where:
            raise InvalidArgumentError(
                f"should be on {where!r}, got an array on {array.device!r}; "
                "move it with client.put(array, device)"
            )
        return array  # type: ignore[no-any-return]

    def assemble(self, shards: Sequence[Any], sharding: Any, shape: Sequence[int] | None) -> Array:
        """See `Client.assemble`. The shards are live arrays that it `owns`."""
        raise UnimplementedError(f"backend {self.name!r} has no sharded arrays")

    def disassemble(self, array: Any) -> list[Array]:
        """See `Client.disassemble`."""
        return [self.put(array, array.device)]

    @staticmethod
    def error_class(error: BaseException) -> type[Error]:
        """The class under which a failure of `run` reaches the caller."""
        return ResourceExhaustedError if isinstance(error, MemoryError) else ExecutionError

    # For the runtime

    @functools.cached_property
    def frees_buffers(self) -> bool:
        return type(self).free is not Memory.free

    def owner_of(self, buffer: Any) -> object:
        """What the buffer's slots hold. When the last of them lets go, `free` is called."""
        if not self.frees_buffers:
            return None
        # A run may return one of its arguments, and that must still be freed only once.
        return _owners.get((id(self), id(buffer))) or _Owner(self, buffer)


class _Owner:
    def __init__(self, backend: Memory, buffer: Any) -> None:
        self._backend, self._buffer = backend, buffer
        # With the backend, as two of them may both have a small integer for a handle.
        self._key, self._table = (id(backend), id(buffer)), _owners
        _owners[self._key] = self

    def __del__(self) -> None:
        self._table.pop(self._key, None)  # first, as the handle may be given out again at once
        self._backend.free(self._buffer)


_owners = weakref.WeakValueDictionary[tuple[int, int], _Owner]()


def copy_to(
    backend: Memory, value: Any, where: Any, copy: Callable[[Any, Any], Any] | None = None
) -> Any:
    """`Backend.put`, or its other method `copy`, with this library's errors."""
    try:
        return (copy or backend.put)(value, where)
    except Error:
        raise
    except Exception as cause:
        failure = arguments.copy_failure(backend.error_class(cause), value, where, cause)
        devices = getattr(where, "addressable_devices", [where])
        raise memory.append_memory_stats(failure, devices, backend.memory_stats) from cause
