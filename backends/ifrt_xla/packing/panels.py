"""How a weight lies in memory for cpp/packed/product.h."""

import math
from typing import Any, TypeAlias

import attrs
import jax
import numpy as np

from ifrt_xla import placement
from ifrt_xla.packing.formats import Format, is_all_bfloat16

PANEL = 16
_AT_ONCE = 2**17  # elements, so that packing stays in the cache and takes no memory to speak of

Move: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]


@attrs.frozen
class Panels:
    """A stack of matrices, each cut into panels of 16 columns. The last is padded with zeros.

    Attributes:
        original: The weight's shape.
        dtype: Its dtype.
        moves: Each reshapes it and then transposes it. After them it is in the order of the stack,
            the depth and the columns.
        format: That of its numbers. Float32 is stored as bfloat16 if that changes no value.
    """

    original: tuple[int, ...]
    dtype: np.dtype[Any]
    moves: tuple[Move, ...]
    stack: int
    depth: int
    columns: int
    format: Format

    @property
    def count(self) -> int:
        """Of each matrix."""
        return math.ceil(self.columns / PANEL)

    @property
    def words(self) -> int:
        """The size of the packed array. Its first line says whether float32 became bfloat16."""
        return PANEL + self.stack * self.count * PANEL * self.format.words(self.depth)

    def pack(self, array: Any, where: Any) -> Any:
        """A packed copy of `array` on the device."""
        with jax.transfer_guard("allow"):  # on a CPU, nothing is transferred
            return self._packed(np.asarray(array), where)

    def unpack(self, packed: Any) -> Any:
        """The weight that was packed, as its format has rounded it."""
        words = placement.on_host(packed)
        format = self.stored_as(words)
        pieces = self._pieces(words, format).reshape(self.stack * self.count * PANEL, -1)
        columns = format.decode(pieces, self.depth).reshape(self.stack, -1, self.depth)
        array = columns[:, : self.columns].swapaxes(1, 2).astype(self.dtype)
        for shape, order in reversed(self.moves):
            array = array.reshape([shape[d] for d in order]).transpose(np.argsort(order))
        return array.reshape(self.original)

    def stored_as(self, words: Any) -> Format:
        """The format of a packed array on the host."""
        return Format.BFLOAT16 if words[0] else self.format

    def _packed(self, matrices: Any, where: Any) -> Any:
        # The array's size is in the compiled code, which any later weights must fit too. So a
        # narrower format leaves its end unwritten, and such pages take no memory.
        is_narrower = self.format is Format.FLOAT32 and is_all_bfloat16(matrices)
        format = Format.BFLOAT16 if is_narrower else self.format
        for shape, order in self.moves:
            matrices = matrices.reshape(shape).transpose(order)
        matrices = matrices.reshape(self.stack, self.depth, self.columns)
        place = placement.Placement((self.words,), np.dtype(np.uint32), where)
        words, width = place.host_zeros(), PANEL * math.ceil(_AT_ONCE / PANEL / self.depth)
        words[0] = is_narrower
        for matrix, panels in zip(matrices, self._pieces(words, format), strict=True):
            for first in range(0, self.columns, width):
                encoded = format.encode(matrix[:, first : first + width].T)
                (whole, rest), at = divmod(len(encoded), PANEL), first // PANEL
                panels[at : at + whole] = encoded[: whole * PANEL].reshape(whole, *panels.shape[1:])
                panels[at + whole : at + whole + 1, :rest] = encoded[whole * PANEL :]
        return place.adopt(words)

    def _pieces(self, words: Any, format: Format) -> Any:
        """A view by matrix, panel, column and piece."""
        used = words[PANEL : attrs.evolve(self, format=format).words].view(format.piece)
        return used.reshape(self.stack, self.count, -1, PANEL).swapaxes(2, 3)
