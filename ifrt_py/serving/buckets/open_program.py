"""The layout of a program whose dimensions are open, so that one executable takes every shape."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ifrt_py.core import dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends.onnx.model import outline, signature_of
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.buckets.layout import Layout
from ifrt_py.serving.isolation import shapes
from ifrt_py.serving.padded import Padded

EVERY_SIZE = range(sys.maxsize)
"""As the sizes of a dimension: it is never padded, so only equal sizes share a batch."""


def is_open(executable: LoadedExecutable) -> bool:
    """Whether any of its arguments varies in shape."""
    return not dimensions.are_fixed(executable.inputs)


def rows_of(executable: LoadedExecutable, dimension: str) -> str:
    """The dimension that counts rows: `dimension`, or by default one like it, or else the first."""
    first = next(spec for spec in executable.inputs if not dimensions.are_fixed([spec]))
    if any(dimension in spec.shape for spec in executable.inputs) or dimension != "batch":
        return dimension
    if alike := [size for size in first.shape if isinstance(size, str) and "batch" in size.lower()]:
        return alike[0]
    if not first.shape or not isinstance(first.shape[0], str):
        raise InvalidArgumentError(
            f"{executable.name} cannot be batched: the first axis of {first.path} ({first}) has "
            f"no name; {naming(executable.program, dimension) or 'export it with an axis for rows'}"
        )
    return first.shape[0]


def layout_of(
    program: Program,
    specs: Sequence[ArraySpec],
    sizes: Mapping[str, Sequence[int]],
    examples: Sequence[Any] = (),
) -> Layout:
    """Pads the dimensions in `sizes`, with the fill of the `Padded` among `examples`, if any.

    `specs` are the program's inputs that are not bound.
    """
    names = {size for spec in specs for size in spec.shape if isinstance(size, str)}
    for name in sizes.keys() - names:
        raise InvalidArgumentError(
            f"{program.name} has no dimension named {name!r}; "
            f"its inputs have {', '.join(map(repr, sorted(names))) or 'none'}"
        )
    given = list(examples) or [None] * len(specs)
    inputs = [
        _declared(spec, example) if sizes.keys() & spec.shape else None
        for spec, example in zip(specs, given, strict=True)
    ]
    varying = {size for each in inputs if each for size in each.shape if isinstance(size, str)}
    is_padded = any(each is not EVERY_SIZE for each in sizes.values())
    for spec in program.outputs if is_padded else ():
        if not all(type(size) is int or size in names for size in spec.shape):
            raise InvalidArgumentError(
                f"{program.name} cannot be padded: it does not say how the shape of its output "
                f"{spec.path} ({spec}) follows from its inputs; "
                + (naming(program) or "give the executable to a Queue, which pads nothing")
            )
    return Layout(
        {**sizes, **dict.fromkeys(sorted(varying - sizes.keys()), EVERY_SIZE)},
        inputs,
        [[size if size in varying else None for size in spec.shape] for spec in program.outputs],
        declared=program,
    )


def _declared(spec: ArraySpec, example: Padded | None) -> Padded:
    shape = [size if size is not None else f"{spec.path}[{i}]" for i, size in enumerate(spec.shape)]
    if example is None:
        return Padded(shape, spec.dtype, "" if spec.dtype.kind == "T" else 0)
    if not isinstance(example, Padded) or (example.shape, example.dtype) != (
        spec.shape,
        spec.dtype,
    ):
        raise InvalidArgumentError(
            f"the example for {spec.path} should be None, or a Padded of {spec}, got {example}"
        )
    return attrs.evolve(example, shape=shape)


def naming(program: Program, rows: str | None = None) -> str | None:
    """Advice that names the open axes of the outputs after the inputs', if they follow those.

    With `rows`, that is the name of each input's first axis that has none.
    """
    inputs = [
        attrs.evolve(spec, shape=(rows, *spec.shape[1:])) if spec.shape[:1] == (None,) else spec
        for spec in program.inputs
    ]
    outputs = shapes.of_outputs(program, inputs)
    if outputs is None and rows is not None:  # so it will run alone
        outputs = [
            (rows, *spec.shape[1:]) if spec.shape and type(spec.shape[0]) is not int else spec.shape
            for spec in program.outputs
        ]
    if outputs is None or any(rows not in shape if rows else None in shape for shape in outputs):
        return None
    wanted = zip(
        (*inputs, *program.outputs), (*(spec.shape for spec in inputs), *outputs), strict=True
    )
    model = signature_of(outline(program.bytecode))
    own = {spec.path: spec.shape for spec in (*model.inputs, *model.outputs)}
    dims = {spec.path: shape for spec, shape in wanted if shape != own.get(spec.path)}
    if not dims or any(... in shape for shape in dims.values()):
        return None
    return f"name its axes with Program.from_onnx(path, dims={dims})"
