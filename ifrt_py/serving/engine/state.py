"""The state of all slots, and the ways in which an engine changes it without knowing the model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.serving.padded import Padded, shape_at


class StateShape:
    """A pytree of `Padded`, each with the axis `slots` and perhaps the axis `context`."""

    def __init__(self, declared: Any, context: int) -> None:
        self.leaves, self._structure = jax.tree.flatten(declared)
        self._context = context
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
        """The flat arrays. Zeros take memory only when they are copied."""
        fills = (np.array(leaf.fill, leaf.dtype) for leaf in self.leaves)
        return [
            np.full(spec.shape, fill) if any(fill.tobytes()) else np.zeros(spec.shape, fill.dtype)
            for spec, fill in zip(self.specs(slots), fills, strict=True)
        ]

    def cleared(self, state: Any, slot: Any) -> Any:
        """`state` with that slot as it was at first."""
        sizes = {"slots": 1, "context": self._context}
        parts = [jnp.full(shape_at(leaf, sizes), leaf.fill, leaf.dtype) for leaf in self.leaves]
        return self.written(state, slot, parts)

    def read(self, state: Any, slot: Any, length: int | None = None) -> list[Any]:
        """One slot of each array, or its first `length` positions."""
        sizes = {"slots": 1, "context": length or self._context}
        return [
            jax.lax.dynamic_slice(array, _corner(leaf, slot), shape_at(leaf, sizes))
            for leaf, array in zip(self.leaves, jax.tree.leaves(state), strict=True)
        ]

    def begun_with(self, state: Any, parts: list[Any], count: Any) -> Any:
        """A state of one slot with the first `count` positions of `parts`, and else as at first."""

        def kept(leaf: Padded, part: Any) -> Any:
            positions = jax.lax.broadcasted_iota(np.int32, part.shape, leaf.shape.index("context"))
            return jnp.where(positions < count, part, np.array(leaf.fill, leaf.dtype))

        return self.written(self.cleared(state, 0), 0, list(map(kept, self.leaves, parts)))

    def written(self, state: Any, slot: Any, parts: list[Any]) -> Any:
        """`state` with what `read` gave in `slot`."""
        return self._structure.unflatten(
            jax.lax.dynamic_update_slice(array, part, _corner(leaf, slot))
            for leaf, array, part in zip(self.leaves, jax.tree.leaves(state), parts, strict=True)
        )


def _corner(leaf: Padded, slot: Any) -> list[Any]:
    return [jnp.int32(slot if size == "slots" else 0) for size in leaf.shape]
