"""A program's code together with its bound arguments."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.backend import BaseExecutable, Pack
from ifrt_py.core.array import Array
from ifrt_py.runtime.execution.arguments import Arguments
from ifrt_py.runtime.execution.packed_array import PackedArray, in_forms
from ifrt_py.runtime.execution.variants import Variant, Variants

LARGE = 64 * 64
"""The elements of a weight for which packing could matter."""


@attrs.frozen
class Binding:
    """What a `LoadedExecutable` runs.

    Attributes:
        arrays: One for each bound input of the program.
        pack: How many of them, from the first, the backend was asked to pack, and how.
        own: What the backend's `bind` gave, to be launched in place of the variant's code.
    """

    variants: Variants
    arrays: tuple[Array, ...] = ()
    pack: Pack = attrs.Factory(Pack)
    own: BaseExecutable | None = None

    @property
    def variant(self) -> Variant:
        return self.variants.packing(self.pack)

    @property
    def packed(self) -> list[int]:
        """The indices of the arrays that the backend holds in a layout of its own."""
        here = {index for index, layout in self.variant.inputs if layout is not None}
        return sorted(here if self.own is None else self.own.packed)

    @property
    def unpacked(self) -> dict[int, str]:
        """Why each large array that the backend was asked to pack is not."""
        reasons, packed = (self.own or self.variant).unpacked, set(self.packed)
        return {
            index: reasons.get(index, "the backend does not say why")
            for index, array in enumerate(self.arrays[: self.pack.inputs])
            if index not in packed and len(array.shape) > 1 and math.prod(array.shape) >= LARGE
        }

    def arguments(self) -> Arguments:
        """For the variant, whose own inputs are the forms of the arrays."""
        variant, arrays = self.variant, self.arrays
        forms = [
            array.forms[layout, variant.executable.input_placement(place)]
            if isinstance(array := arrays[index], PackedArray)
            else array
            for place, (index, layout) in enumerate(variant.inputs)
        ]
        bound = (*forms, *arrays[self.pack.inputs :])
        return Arguments(self.variants.client.backend, self.own or variant.executable, bound)

    def extended(self, leaves: Sequence[Any], *, pack: bool | str) -> "Binding":
        """With more bound arguments. If `pack`, all of them may be packed, the earlier ones too."""
        wanted = self.pack.extended(len(self.arrays) + len(leaves), pack)
        return self._of([*self.arrays, *self._checked(leaves)], wanted)

    def replaced(self, leaves: Sequence[Any]) -> "Binding":
        """With other bound arguments, and the same code."""
        return self._of(Binding(self.variants)._checked(leaves), self.pack)

    def for_code(self, variants: Variants) -> "Binding":
        """The same arrays, for another program that takes them first, on the same one device."""
        other, inputs = Binding(variants), variants.packing(self.pack).inputs
        if self.own is not None or all(layout is None for _, layout in inputs):
            return other._of(list(self.arrays), self.pack)
        # They are checked and placed already, so the code for unpacked weights is never compiled.
        return Binding(variants, tuple(other._in_forms(self.arrays, self.pack)), self.pack)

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

    def _of(self, checked: list[Any], pack: Pack) -> "Binding":
        backend, plain = self.variants.client.backend, self.variants.plain.executable
        placed = Arguments(backend, plain).on_device(self._in_forms(checked, pack))
        return Binding(self.variants, tuple(placed), pack, plain.bind(placed, pack))

    def _in_forms(self, checked: Sequence[Any], pack: Pack) -> list[Any]:
        backend, variant = self.variants.client.backend, self.variants.packing(pack)
        forms, arrays = collections.defaultdict(list), list(checked)
        for place, (index, layout) in enumerate(variant.inputs):
            forms[index].append((layout, variant.executable.input_placement(place)))
        for index, value in enumerate(checked):
            has_forms = isinstance(value, PackedArray) and index in forms
            if has_forms or any(layout is not None for layout, _ in forms.get(index, ())):
                arrays[index] = in_forms(backend, value, forms[index])
            elif isinstance(value, PackedArray):
                arrays[index] = np.asarray(value)
        return arrays
