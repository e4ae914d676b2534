"""Arrays of one type in one place: how to make them, and how to know them again."""

import math
import zlib
from typing import Any

import jax
import numpy as np

from ifrt_py import InvalidArgumentError
from ifrt_xla import jaxlib_api

_REMEMBERED = 8
_ALIGNMENT = 64


class Placement:
    """A shape and a dtype under one sharding.

    Attributes:
        known: Pairs of an abstract value and a sharding that have passed `holds`. JAX reuses
            both objects, so most arrays are recognised by identity alone.
        layout: The layout that XLA expects, or None where there can be only one.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], sharding: Any) -> None:
        try:
            shard_shape = sharding.shard_shape(shape)
            self.aval = jaxlib_api.aval(shape, dtype, sharding)
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"an array of shape {shape} cannot be split as {describe(sharding)}: {error}"
            ) from error
        self.sharding = sharding
        self.known = [(self.aval, sharding)]
        parts = sharding.addressable_devices_indices_map(shape)
        self.devices = list(parts)
        self._indices = list(parts.values()) if shard_shape != shape else None
        has_twins = len(set(map(str, parts.values()))) < len(parts)
        self._partly_replicated = has_twins and self._indices is not None
        self._is_repeated = not sharding.is_fully_addressable and _is_repeated(sharding, shape)
        self.layout = None
        if len(shape) > 1 and self.devices:
            self.layout = jaxlib_api.default_layout(dtype, shard_shape, self.devices[0])

    def put(self, host: Any) -> Any:
        """A copy of a NumPy array, which is the caller's again on return."""
        shards = [host[i] for i in self._indices] if self._indices else [host] * len(self.devices)
        copy, semantics = True, jaxlib_api.COPY_DURING_CALL
        if self._partly_replicated:
            # jaxlib 0.10 fails to copy a shard for several devices, so hand it copies of our own.
            shards, copy, semantics = list(map(np.array, shards)), False, jaxlib_api.COPY_LATER
        array = jaxlib_api.batched_device_put(
            self.aval, self.sharding, shards, self.devices, True, copy, semantics, True
        )
        if self._is_repeated:
            array.ifrt_checksum = checksum(host)
        return array

    def host_zeros(self) -> Any:
        """A NumPy array that is aligned well enough for `adopt`."""
        size = math.prod(self.aval.shape) * self.aval.dtype.itemsize
        raw = np.zeros(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size].view(self.aval.dtype).reshape(self.aval.shape)

    def adopt(self, host: Any) -> Any:
        """An array on one CPU device that uses the memory of `host`, and keeps it alive."""
        return jaxlib_api.batched_device_put(
            self.aval, self.sharding, [host], self.devices, True, False, jaxlib_api.ZERO_COPY, True
        )

    def staging_buffer(self) -> tuple[Any, int, int] | None:
        """A device array with the address and size of its memory, if the host can write there."""
        size = math.prod(self.aval.shape) * self.aval.dtype.itemsize
        if size == 0 or self.sharding.num_devices > 1 or self.devices[0].platform != "cpu":
            return None
        array = self.adopt(host := self.host_zeros())
        address = host.ctypes.data
        return (array, address, size) if array.unsafe_buffer_pointer() == address else None

    def holds(self, value: Any) -> bool:
        """Whether `value` is a live array of this type, in this place and layout."""
        if type(value) is not jaxlib_api.ArrayImpl or value.is_deleted():
            return False
        aval, sharding = value.aval, value.sharding
        for known_aval, known_sharding in self.known:
            if aval is known_aval and sharding is known_sharding:
                break
        else:
            if (aval.shape, aval.dtype) != (self.aval.shape, self.aval.dtype):
                return False
            if not self.is_at(sharding):
                return False
            self.known[:] = [(aval, sharding), *self.known[: _REMEMBERED - 1]]
        return self.layout is None or jaxlib_api.has_layout(value, self.layout)

    def is_at(self, sharding: Any) -> bool:
        """Whether `sharding` puts every element where this does."""
        return bool(sharding == self.sharding) or (
            sharding.device_set == self.sharding.device_set
            and sharding.is_equivalent_to(self.sharding, len(self.aval.shape))
        )


def checksum(host: Any) -> int:
    """Of the values in a NumPy array."""
    return zlib.crc32(np.ravel(host).view(np.uint8).data)


def checksum_of(array: Any) -> int | None:
    """Of the values that `array` was put or bound with, if other processes must have the same."""
    return getattr(array, "ifrt_checksum", None)


def note_checksum(array: Any) -> None:
    """For an array that JAX has made, and that every process holds whole."""
    if checksum_of(array) is None and getattr(array, "is_fully_replicated", False):
        array.ifrt_checksum = checksum(on_host(array.addressable_data(0)))


def _is_repeated(sharding: Any, shape: tuple[int, ...]) -> bool:
    """Whether two processes hold the same part of the array."""
    held = {(str(i), d.process_index) for d, i in sharding.devices_indices_map(shape).items()}
    return len({index for index, _ in held}) < len(held)


def on_host(value: Any) -> Any:
    """`value` as a NumPy array, past any transfer guard."""
    return value if type(value) is np.ndarray else jax.device_get(value)


def describe(sharding: Any) -> str:
    """A sharding in few words."""
    devices = getattr(getattr(sharding, "mesh", None), "devices", None)
    kind = "" if sharding.memory_kind in ("device", None) else f" ({sharding.memory_kind} memory)"
    if len(sharding.device_set) == 1:
        (device,) = sharding.device_set
        return f"{device.platform}:{device.id}{kind}"
    if devices is None:
        return str(sharding)
    ids = [device.id for device in devices.flat]
    return f"{sharding.spec} over {dict(sharding.mesh.shape)} of devices {ids}{kind}"
