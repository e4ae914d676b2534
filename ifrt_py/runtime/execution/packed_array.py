"""A bound weight that a backend has laid out for its kernels."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from ifrt_py.backend import Backend
from ifrt_py.backend.memory import copy_to
from ifrt_py.backend.packing import Layout
from ifrt_py.core.array import Array, HostArray, type_text

Form: TypeAlias = tuple[Layout | None, Any]
"""A layout, or None for the array as it is, and where it lies."""


@attrs.frozen(eq=False, repr=False)
class PackedArray:
    """What `bound_arrays` has for such a weight: an `Array` of its own shape and values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    forms: Mapping[Form, Array]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        (layout, _), array = min(self.forms.items(), key=lambda form: form[0][0] is not None)
        return np.asarray(array if layout is None else layout.unpack(array), dtype)

    def is_ready(self) -> bool:
        return all(array.is_ready() for array in self.forms.values())

    def block_until_ready(self) -> "PackedArray":
        for array in self.forms.values():
            array.block_until_ready()
        return self

    def delete(self) -> None:
        for array in self.forms.values():
            array.delete()

    def is_deleted(self) -> bool:
        return any(array.is_deleted() for array in self.forms.values())

    def __repr__(self) -> str:
        return f"<PackedArray {type_text(self.shape, self.dtype)}>"


def in_forms(backend: Backend, value: Any, forms: Iterable[Form]) -> PackedArray:
    """A checked weight in these forms, and in those that it has already. Only new ones are made."""
    made = dict(value.forms) if isinstance(value, PackedArray) else {}
    if missing := [form for form in forms if form not in made]:
        source: Any = np.asarray(value) if made else value
        for layout, where in missing:
            is_there = layout is None and type(source) is not np.ndarray
            copy = None if layout is None else layout.pack
            made[layout, where] = source if is_there else copy_to(backend, source, where, copy)
    return PackedArray(value.shape, value.dtype, made)
