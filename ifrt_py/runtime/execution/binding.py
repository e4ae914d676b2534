"""A program's code together with its bound arguments."""

import collections
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.backend import BaseExecutable
from ifrt_py.core.array import Array
from ifrt_py.runtime.execution.arguments import Arguments
from ifrt_py.runtime.execution.packed_array import PackedArray, in_forms
from ifrt_py.runtime.execution.variants import Variant, Variants


@attrs.frozen
class Binding:
    """What a `LoadedExecutable` runs.

    Attributes:
        arrays: One for each bound input of the program.
        packable: How many of them, from the first, the backend was asked to pack.
        own: What the backend's `bind` gave, to be launched in place of the variant's code.
    """

    variants: Variants
    arrays: tuple[Array, ...] = ()
    packable: int = 0
    own: BaseExecutable | None = None

    @property
    def variant(self) -> Variant:
        return self.variants.packing(self.packable)

    @property
    def packed(self) -> list[int]:
        """The indices of the arrays that the backend holds in a layout of its own."""
        here = {index for index, layout in self.variant.inputs if layout is not None}
        return sorted(here if self.own is None else self.own.packed)

    def arguments(self) -> Arguments:
        """For the variant, whose own inputs are the forms of the arrays."""
        variant, arrays = self.variant, self.arrays
        forms = [
            array.forms[layout, variant.executable.input_placement(place)]
            if isinstance(array := arrays[index], PackedArray)
            else array
            for place, (index, layout) in enumerate(variant.inputs)
        ]
        bound = (*forms, *arrays[self.packable :])
        return Arguments(self.variants.client.backend, self.own or variant.executable, bound)

    def extended(self, leaves: Sequence[Any], *, pack: bool) -> "Binding":
        """With more bound arguments. If `pack`, all of them may be packed, the earlier ones too."""
        count = len(self.arrays) + len(leaves) if pack else self.packable
        return self._of([*self.arrays, *self._checked(leaves)], count)

    def replaced(self, leaves: Sequence[Any]) -> "Binding":
        """With other bound arguments, and the same code."""
        return self._of(Binding(self.variants)._checked(leaves), self.packable)

    def _checked(self, leaves: Sequence[Any]) -> list[Any]:
        plain = Arguments(self.variants.client.backend, self.variants.plain.executable, self.arrays)
        # A packed array is checked by its type alone, so that it need not be unpacked.
        packed = {
            index: leaf
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, PackedArray) and not leaf.is_deleted()
        }
        shown = [
            np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if index in packed else leaf
            for index, leaf in enumerate(leaves)
        ]
        return [packed.get(i, checked) for i, checked in enumerate(plain.check_leading(shown))]

    def _of(self, checked: list[Any], packable: int) -> "Binding":
        backend, variant = self.variants.client.backend, self.variants.packing(packable)
        forms = collections.defaultdict(list)
        for place, (index, layout) in enumerate(variant.inputs):
            forms[index].append((layout, variant.executable.input_placement(place)))
        for index, value in enumerate(checked):
            has_forms = isinstance(value, PackedArray) and index in forms
            if has_forms or any(layout is not None for layout, _ in forms.get(index, ())):
                checked[index] = in_forms(backend, value, forms[index])
            elif isinstance(value, PackedArray):
                checked[index] = np.asarray(value)
        placed = Arguments(backend, self.variants.plain.executable).on_device(checked)
        own = self.variants.plain.executable.bind(placed, packable)
        return Binding(self.variants, tuple(placed), packable, own)
