"""What a narrow packing costs in accuracy, in the outputs and after each product."""

from collections.abc import Sequence

import attrs
import numpy as np

from ifrt_py import Client, InvalidArgumentError, Program
from ifrt_py.core import arguments
from ifrt_py.core.array import HostArray
from ifrt_py.core.structure import Structure
from ifrt_py.testing.comparison import stages_of

# The last three have products inside, whose values cannot be had one by one.
_PRODUCTS = ("dot", "dot_general", "while", "case", "if")


@attrs.frozen
class Loss:
    """How one array differs from that of a plain `bind`.

    Attributes:
        place: The output, or the op and where it came from.
        error: The norm of the difference, over that of the plain array.
        cosine: Of the angle between the two.
    """

    place: str
    error: float
    cosine: float


def packing_cost(
    client: Client, program: Program, inputs: Sequence[HostArray], weights: int, pack: str
) -> tuple[list[Loss], list[Loss]]:
    """Those of the outputs, and those of the products in their order, which add up along it.

    `weights` counts the first of `inputs`, which are packed.
    """

    def losses(variant: Program, places: Sequence[str | None]) -> list[Loss]:
        flat = variant.with_signature(parameters=(Structure.leaf(),) * len(inputs))
        plain = client.compile(flat)
        packed = plain._bind_quietly(*inputs[:weights], pack=pack)
        if variant is program and not packed.packed:
            why = next(
                (f"of {path}, {why}" for path, why in packed.unpacked.items()), "none is large"
            )
            raise InvalidArgumentError(
                f"{program.name}: none of its first {weights} inputs is packed ({why}); "
                "say how many are weights with --weights"
            )
        runs = packed.execute(inputs[weights:]).wait(), plain.execute(inputs).wait()
        return [
            _loss(place, arguments.to_host(ours), arguments.to_host(exact))
            for place, ours, exact in zip(places, *runs, strict=True)
            if place is not None and "float" in str(exact.dtype)
        ]

    outputs = losses(
        program, [f"output {i} {s.path}".strip() for i, s in enumerate(program.outputs)]
    )
    products = []
    for stage in stages_of(program):
        places = [
            f"op {value.position}, {value.source or value.op}"
            if value.op.removeprefix("stablehlo.") in _PRODUCTS
            else None
            for value in stage.values
        ]
        products += losses(stage.program, places) if any(places) else []
    return outputs, products


def _loss(place: str, ours: HostArray, exact: HostArray) -> Loss:
    """What is not finite in the plain array, such as a mask, is left out."""
    a, b = (np.asarray(each, np.float64)[np.isfinite(exact)] for each in (ours, exact))
    if np.array_equal(a, b):
        return Loss(place, 0.0, 1.0)
    with np.errstate(all="ignore"):
        size = np.linalg.norm(b)
        return Loss(
            place, float(np.linalg.norm(a - b) / size), float(a @ b / size / np.linalg.norm(a))
        )
