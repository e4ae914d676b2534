"""Makes up inputs for a module, and tells whether two outputs differ by more than rounding."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

NUDGES = 4

_LEAST_DRAWN = 64


def like(example: Any, shape: Sequence[int]) -> Any:
    """A tensor of that shape, with other values in the range of the example's.

    Floats that are all zero or all one would hide most mistakes, so those are varied too. Other
    whole numbers are likely to be ids or a mask, and keep their pattern.
    """
    values = example.cpu() if example.numel() else example.new_zeros([1] * example.ndim).cpu()
    made = _stretched(values, shape)
    if example.is_floating_point():
        wide, chance = values.double(), torch.rand(tuple(shape), dtype=torch.float64)
        if (least := wide.min()) == (most := wide.max()):
            made = least * (1 - chance / 2) if least else chance / 2
        elif not wide.eq(wide.round()).all():
            made = least + (most - least) * chance
    return made.to(example.device, example.dtype)


def _stretched(values: Any, shape: Sequence[int]) -> Any:
    """Keeps both ends of each axis, so that no row of a mask becomes all padding."""
    for axis in reversed(range(values.ndim)):
        last, first = values.shape[axis] - 1, values.select(axis, 0).flatten()
        places = torch.linspace(0, last, shape[axis]).round().long()
        if shape[axis] == 1 and (first != first[:1]).any():  # as with padding on the left
            places += last
        values = values.index_select(axis, places)
    return values


def coarsest_epsilon(values: Iterable[Any]) -> float:
    """Of the floats among `values`. The exporter writes float32 constants even for float64."""
    floats = {v.dtype for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()}
    computed = floats & {torch.float16, torch.bfloat16} | {torch.float32}
    return float(max(torch.finfo(dtype).eps for dtype in computed))


def nudged(tensor: Any, epsilon: float) -> Any:
    """`tensor`, changed by as much as the rounding of a long sum."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    return tensor * (1 + max(2 * epsilon, 1e-5) * (2 * torch.rand_like(tensor) - 1))


def can_compare_draws(found: Any, expected: Any) -> bool:
    """Whether two random outputs have enough numbers to show how far draws lie apart."""
    is_alike = found.shape == expected.shape and expected.is_floating_point()
    return bool(is_alike and expected.numel() >= _LEAST_DRAWN)


def mismatch(found: Any, expected: Any, epsilon: float, nearby: Sequence[Any] = ()) -> str | None:
    """A predicate about `found`, if it is not `expected` up to rounding.

    `nearby` are the module's outputs for nudged inputs. It may differ a few times as much as they.
    """
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        ours, theirs = (
            f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in (found, expected)
        )
        return f"is {ours} in the export and {theirs} in the module"
    if not expected.numel():
        return None
    distance = _distance(found, expected)
    spreads = [
        _distance(x, expected).nan_to_num(0, 0).max() for x in nearby if x.shape == found.shape
    ]
    allowed = 4 * max(spreads, default=0)
    if expected.is_floating_point():
        sizes = expected.double().abs().nan_to_num(0, 0)
        usual = sizes[sizes > 0].median().nan_to_num(0)  # a mean would be that of a mask's -1e9
        allowed = allowed + max(1e-4, 8 * epsilon) * (sizes + usual) + 8 * epsilon
    if (is_right := distance <= allowed).all():
        return None
    at = (
        torch.unravel_index((~is_right).flatten().int().argmax(), found.shape) if found.ndim else ()
    )
    return (
        f"has {found[at].item():.7g} at {list(map(int, at))} in the export, and "
        f"{expected[at].item():.7g} in the module"
    )


def _distance(a: Any, b: Any) -> Any:
    if not a.is_floating_point():  # float64 would round large integers
        return (a.long() - b.long()).abs().double()
    a, b = a.double(), b.double()
    return (a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
