"""Pads requests into a compiled shape, and cuts each one's part out of the outputs."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ifrt_py.core import arguments, dimensions
from ifrt_py.core.errors import ExecutionError, InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.serving.isolation.cuts import Cut, cut_out
from ifrt_py.serving.padded import Padded, shape_at

Sizes: TypeAlias = dict[str, int]
Bucket: TypeAlias = tuple[int, ...]
"""One compiled size for each dimension, in the order of `Layout.sizes`."""

UNUSUAL = "?"
"""In `Layout.outputs`, an axis that varies in a way of its own, such as `length // 2`."""


@attrs.frozen(eq=False)
class Item:
    """One request's checked arguments, their own sizes, and the compiled sizes that hold them."""

    args: list[Any]
    sizes: Sizes
    padded: Sizes


@attrs.frozen
class Layout:
    """Which axes of a model's flat inputs and outputs vary.

    Attributes:
        sizes: The compiled sizes of each dimension, in rising order.
        inputs: The declaration of each input, or None if it is fixed.
        outputs: For each axis of each output, the dimension that it follows, `UNUSUAL`, or
            None if it is fixed.
        cuts: For a request's sizes and a bucket, where its elements are in each output, or None if
            `outputs` says all. It raises if the padding would change them.
        batch: The dimension along which requests are laid end to end, if any.
        if_finite: See `Proof.if_finite`.
        declared: The program, if `outputs` is only what that says of itself, and so is checked.
    """

    sizes: Mapping[str, Sequence[int]]
    inputs: Sequence[Padded | None]
    outputs: Sequence[Sequence[str | None]]
    cuts: Callable[[Sizes, Sizes], Sequence[Cut] | None] | None = None
    batch: str | None = None
    if_finite: Sequence[str] = ()
    declared: Program | None = None

    def round_up(self, dimension: str, size: int) -> int:
        """The smallest compiled size that holds `size`."""
        sizes = self.sizes[dimension]
        return sizes[bisect.bisect_left(sizes, size)]

    def measure(self, shape: Sequence[int], declared: Padded, sizes: Sizes) -> None:
        """Adds an argument's varying sizes to `sizes`. Errors are predicates about the argument."""
        for size, name in zip(shape, declared.shape, strict=True):
            if not isinstance(name, str):
                continue
            if sizes.setdefault(name, size) != size:
                raise InvalidArgumentError(
                    f"has {name} {size}, and an earlier axis has {name} {sizes[name]}; "
                    "they should agree"
                )
            if size > (limit := self.sizes[name][-1]):
                raise InvalidArgumentError(
                    f"has {name} {size}, and the largest bucket has {name} {limit}; "
                    "split or shorten the request, or compile a larger size"
                )

    def bucket_of(self, items: Sequence[Item]) -> Bucket:
        """The smallest bucket that holds all of `items`."""
        if len(items) == 1:
            return tuple(map(items[0].padded.__getitem__, self.sizes))
        return tuple(
            self.round_up(name, sum(item.sizes[name] for item in items))
            if name == self.batch
            else max(item.padded[name] for item in items)
            for name in self.sizes
        )

    def pad(self, items: Sequence[Item], bucket: Bucket) -> list[Any]:
        """The arguments of one execution for all of `items`."""
        if _fills_its_bucket(items):
            return items[0].args
        sizes = dict(zip(self.sizes, bucket, strict=True))
        args, spans = list(items[0].args), list(self._spans(items))
        for index, declared in enumerate(self.inputs):
            if declared is not None:
                args[index] = np.full(shape_at(declared, sizes), declared.fill, declared.dtype)
                for item, own in zip(items, spans, strict=True):
                    args[index][_slices(own, declared.shape)] = item.args[index]
        return args

    def cut(self, items: Sequence[Item], bucket: Bucket, outputs: Sequence[Any]) -> list[list[Any]]:
        """Each item's outputs. Those that vary are cut on the host, which needs no compile."""
        if _fills_its_bucket(items):
            pairs = zip(outputs, self.outputs, strict=True)
            return [[_parts(output, [()])[0] if any(axes) else output for output, axes in pairs]]
        if self.declared is not None:
            self._check_shapes(items[0], bucket, outputs)
        places = [
            self._places(item, bucket, spans)
            for item, spans in zip(items, self._spans(items), strict=True)
        ]
        columns = [
            _parts(output, cuts) if any(axes) or _trims(output, cuts[0]) else [output] * len(items)
            for output, axes, *cuts in zip(outputs, self.outputs, *places, strict=True)
        ]
        parts = [[column[member] for column in columns] for member in range(len(items))]
        if self.if_finite:
            for item, own in zip(items, parts, strict=True):
                self._check_finite(item, bucket, own)
        return parts

    def _check_finite(self, item: Item, bucket: Bucket, outputs: Sequence[Any]) -> None:
        """Whether NaN is the request's own answer is clear only if it has brought NaN."""
        if not any(map(_has_nan, outputs)):
            return
        sizes = dict(zip(self.sizes, bucket, strict=True))
        padded = [name for name in self.if_finite if item.sizes[name] != sizes[name]]
        if padded and not any(map(_has_nan, item.args)):
            raise ExecutionError(
                f"an output has NaN, which may come from the padding of {padded[0]}: a product "
                "with 0 does not hide what is NaN or infinite; hide it with where(mask, x, 0)"
            )

    def _check_shapes(self, item: Item, bucket: Bucket, outputs: Sequence[Any]) -> None:
        assert self.declared is not None
        sizes: dict[Any, int] = {}
        for spec, arg in zip(self.declared.inputs[::-1], item.args[::-1], strict=False):
            sizes.update(zip(spec.shape, arg.shape, strict=False))
        sizes.update(zip(self.sizes, bucket, strict=True))
        for spec, output in zip(self.declared.outputs, outputs, strict=True):
            shape = [sizes.get(size) if isinstance(size, str) else size for size in spec.shape]
            if not dimensions.fits(attrs.evolve(spec, shape=shape), output.shape):
                raise ExecutionError(
                    f"{self.declared.name}: the output {spec.path} has the shape {output.shape}, "
                    f"which is not what the model declares ({spec}), so it cannot be cut; correct "
                    "that with from_onnx's dims"
                )

    def _spans(self, items: Sequence[Item]) -> Iterator[dict[Any, slice]]:
        """Where each item lies along each dimension."""
        row = 0
        for item in items:
            spans = {name: slice(size) for name, size in item.sizes.items()}
            if self.batch is not None:
                spans[self.batch] = slice(row, row := row + item.sizes[self.batch])
            yield spans

    def _places(self, item: Item, bucket: Bucket, spans: Mapping[Any, slice]) -> list[Cut]:
        usual: list[Cut] = [_slices(spans, axes) for axes in self.outputs]
        if self.cuts is None:
            return usual
        # A batch's rows are cut in the usual way, so their number need not be traced.
        padded = dict(zip(self.sizes, bucket, strict=True))
        real = {
            name: size if name == self.batch else item.sizes[name] for name, size in padded.items()
        }
        if real == padded or (exact := self.cuts(real, padded)) is None:
            return usual
        return [
            tuple(
                spans[name] if name and name == self.batch else part
                for name, part in zip(axes, cut, strict=True)
            )
            for axes, cut in zip(self.outputs, exact, strict=True)
        ]


def _slices(spans: Mapping[Any, slice], axes: Sequence[int | str | None]) -> tuple[slice, ...]:
    return tuple(spans.get(axis, slice(None)) for axis in axes)


def _has_nan(array: Any) -> bool:
    if arguments.is_typed_key(array) or getattr(array, "is_deleted", bool)():
        return False
    own = np.asarray(array)
    return arguments.kind_of(own.dtype) in "fc" and bool(np.isnan(own).any())


def _trims(output: Any, cut: Cut) -> bool:
    pairs = zip(cut, output.shape, strict=False)
    return any(type(part) is not slice or part.stop not in (None, size) for part, size in pairs)


def _parts(output: Any, cuts: Sequence[Cut]) -> list[Any]:
    """Copies, as a view would hold the others' data. Typed keys stay JAX's: NumPy has none."""
    if arguments.is_typed_key(output):
        from jax import random

        parts = _parts(random.key_data(output), cuts)
        return [random.wrap_key_data(part, impl=random.key_impl(output)) for part in parts]
    whole = np.asarray(output)
    return [cut_out(whole, cut).copy() for cut in cuts]


def _fills_its_bucket(items: Sequence[Item]) -> bool:
    return len(items) == 1 and items[0].sizes == items[0].padded
