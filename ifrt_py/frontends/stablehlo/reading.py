"""Makes programs of StableHLO modules."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ifrt_py.core.program import Program
from ifrt_py.frontends.stablehlo import resources
from ifrt_py.frontends.stablehlo.payload import StableHloPayload
from ifrt_py.frontends.stablehlo.signature import Shapes, describe


def from_stablehlo(source: str | bytes, examples: Sequence[Any]) -> Program:
    """See `Program.from_stablehlo`."""
    return from_module(resources.parse_with_weights(source), shapes_of(examples))


def from_module(module: Any, shapes: Shapes) -> Program:
    """`shapes`, if there are any, give the sizes that the module's inputs leave open."""
    found = describe(module, shapes)
    return Program(found.name, found.signature, StableHloPayload.of(found))


def shapes_of(examples: Sequence[Any]) -> Shapes:
    """The shape of each array in `examples`."""
    return [tuple(np.shape(leaf)) for leaf in jax.tree.leaves(examples)]
