"""The state of all slots, and the ways in which an engine changes it without knowing the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.serving.padded import Padded, shape_at


class StateShape:
    """A pytree of `Padded`, each with the axis `slots` and perhaps the axis `context`.

    A slot is cleared or copied in blocks of `block` positions, up to the `end` that is given.
    """

    def __init__(self, declared: Any, context: int, block: int) -> None:
        self.leaves, self._structure = jax.tree.flatten(declared)
        self._context, self._block = context, block
        for leaf in self.leaves or [declared]:
            names = (
                [n for n in leaf.shape if isinstance(n, str)] if isinstance(leaf, Padded) else []
            )
            if sorted(names) not in (["slots"], ["context", "slots"]):
                raise InvalidArgumentError(
                    'each array of the state should be a serving.Padded with one axis "slots" and '
                    f'at most one "context", got {leaf!r}'
                )

    def specs(self, slots: int, length: int | None = None) -> list[Any]:
        """The type of each flat array."""
        sizes = {"slots": slots, "context": length or self._context}
        return [jax.ShapeDtypeStruct(shape_at(leaf, sizes), leaf.dtype) for leaf in self.leaves]

    def example(self, slots: int) -> Any:
        """The pytree of those types."""
        return self._structure.unflatten(self.specs(slots))

    def initial(self, slots: int) -> list[Any]:
        """The flat arrays, which take memory only when they are copied."""
        return [
            np.broadcast_to(np.array(leaf.fill, leaf.dtype), spec.shape)
            for leaf, spec in zip(self.leaves, self.specs(slots), strict=True)
        ]

    def cleared(self, state: Any, slot: Any, end: Any) -> Any:
        """`state` with that slot as it was at first."""
        blank = zip(self.leaves, self.specs(1, self._block), strict=True)
        parts = [jnp.full(spec.shape, leaf.fill, leaf.dtype) for leaf, spec in blank]
        return self._in_blocks(state, slot, end, lambda *_: parts)

    def inserted(self, state: Any, slot: Any, end: Any, one: Any) -> Any:
        """`state` with a state of one slot in `slot`."""
        return self._in_blocks(state, slot, end, lambda _, at: self.read(one, 0, self._block, at))

    def moved(self, state: Any, slot: Any, end: Any, source: Any) -> Any:
        """`state` with a copy of the slot `source` in `slot`."""

        def parts(state: Any, start: Any) -> Any:
            # Or XLA would read and write in one loop, for which it copies the whole state.
            return jax.lax.optimization_barrier(self.read(state, source, self._block, start))

        return self._in_blocks(state, slot, end, parts)

    def begun_with(self, state: Any, end: Any, parts: list[Any], count: Any) -> Any:
        """A state of one slot with the first `count` positions of `parts`, and else as at first."""

        def kept(leaf: Padded, part: Any) -> Any:
            positions = jax.lax.broadcasted_iota(np.int32, part.shape, leaf.shape.index("context"))
            return jnp.where(positions < count, part, np.array(leaf.fill, leaf.dtype))

        return self._written(self.cleared(state, 0, end), 0, list(map(kept, self.leaves, parts)))

    def read(self, state: Any, slot: Any, length: int, start: Any = 0) -> list[Any]:
        """So many positions of one slot of each array."""
        specs = self.specs(1, length)
        return [
            jax.lax.dynamic_slice(array, _corner(leaf, slot, start), spec.shape)
            for leaf, array, spec in zip(self.leaves, jax.tree.leaves(state), specs, strict=True)
        ]

    def _in_blocks(self, state: Any, slot: Any, end: Any, parts: Callable[[Any, Any], Any]) -> Any:
        """`parts(state, start)` gives each block. XLA moves one that would reach past the end."""
        if self._block == self._context:
            return self._written(state, slot, parts(state, 0))

        def with_block(index: Any, state: Any) -> Any:
            start = index * self._block
            return self._written(state, slot, parts(state, start), start)

        return jax.lax.fori_loop(np.int32(0), -(-end // self._block), with_block, state)

    def _written(self, state: Any, slot: Any, parts: list[Any], start: Any = 0) -> Any:
        return self._structure.unflatten(
            jax.lax.dynamic_update_slice(array, part, _corner(leaf, slot, start))
            for leaf, array, part in zip(self.leaves, jax.tree.leaves(state), parts, strict=True)
        )


def _corner(leaf: Padded, slot: Any, start: Any) -> list[Any]:
    return [jnp.int32({"slots": slot, "context": start}.get(str(size), 0)) for size in leaf.shape]
