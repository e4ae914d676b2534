"""The arrays that the server holds for its workers."""

import hashlib
from collections.abc import Hashable
from typing import Any

import msgspec
import numpy as np

import ifrt_py as ifrt
from ifrt_py.core import arguments
from ifrt_py.system.latch import Latch
from ifrt_remote import tensors


class Value(Latch):
    """An array, or the place for a call's output. It opens once it has an `array` or an `error`.

    What a worker puts stays on the host until it is used, as only then is its backend known.

    Attributes:
        size: Its bytes. For an output that is not computed yet, as far as they are known.
        narrowed: For a weight, what each narrow packing has made of it.
        readers: How many calls and fetches that have not ended take it.
        is_shared: Whether a binding or another connection may have it, so that it is never donated.
    """

    __slots__ = (
        "__weakref__",
        "_holder",
        "_identity",
        "array",
        "error",
        "is_shared",
        "narrowed",
        "readers",
        "size",
    )

    def __init__(self, size: int = 0) -> None:
        super().__init__()
        self.array: Any = None
        self.error: ifrt.Error | None = None
        self.size, self.readers, self.is_shared = size, 0, False
        self.narrowed: dict[str | None, Any] = {}
        self._holder: ifrt.Client | None = None
        self._identity: Hashable = None

    @classmethod
    def of(cls, tensor: tensors.Tensor) -> "Value":
        value = cls()
        value.set(tensors.from_wire(tensor), None)
        return value

    def set(self, array: Any, client: ifrt.Client | None) -> None:
        """`client` has made the array, if it is on a device."""
        if arguments.is_typed_key(array):
            array = arguments.key_data(array, None)
        self.array, self._holder, self.size = array, client, tensors.size_of(array)
        self.open()

    def fail(self, error: ifrt.Error) -> None:
        self.error, self.size = error, 0
        self.open()

    def note_read(self) -> None:
        self.readers -= 1

    def on_host(self) -> np.ndarray[Any, Any]:
        return np.asarray(self._computed())

    def for_call(self, client: ifrt.Client, *, keep_there: bool) -> Any:
        """The array as `client` takes it. With `keep_there`, later calls need no copy."""
        array = self._computed()
        if not client.runtime.backend.owns(array):  # it may be packed, or another backend's
            array = np.asarray(array)
        if keep_there and type(self.array) is np.ndarray and not array.dtype.hasobject:
            self.array = array = client.put(array)
            self._holder = client
        return array

    def for_binding(self, client: ifrt.Client) -> Any:
        """The same, but an array that is packed stays so."""
        return self._computed() if self._holder is client else self.on_host()

    def identity(self) -> Hashable:
        """Equal only for equal arrays."""
        if self._identity is None:
            tensor = tensors.to_wire(self.on_host())
            digest = hashlib.sha256(
                msgspec.msgpack.encode(tensor.items) if tensor.items else tensor.data
            )
            self._identity = tensor.dtype, tensor.shape, digest.digest()
        return self._identity

    def _computed(self) -> Any:
        self.wait()
        if self.error is not None:
            raise self.error.with_traceback(None)
        return self.array
