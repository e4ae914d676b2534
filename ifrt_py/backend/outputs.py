"""Checks what a backend gives back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifrt_py.core.arguments import is_typed_key
from ifrt_py.core.array import type_text
from ifrt_py.core.errors import ExecutionError
from ifrt_py.core.program import Program


def check_outputs(
    backend: str,
    program: Program,
    outputs: Any,
    type_of: Callable[[Any], tuple[Sequence[Any], np.dtype[Any]]],
) -> None:
    """Blames `backend` for anything but a list with the program's types, as `type_of` sees them."""
    culprit, specs = f"backend {backend!r} returned", program.outputs
    if not isinstance(outputs, list | tuple):
        raise ExecutionError(f"{culprit} {type(outputs).__name__}, not a list of arrays")
    if len(outputs) != len(specs):
        raise ExecutionError(f"{culprit} {len(outputs)} outputs, and the program has {len(specs)}")
    # Such outputs get their shapes from the run, and models often declare them wrongly.
    has_open_shapes = program.signature.has_open_shapes
    for index, (spec, output) in enumerate(zip(specs, outputs, strict=True)):
        if spec.key_impl and is_typed_key(output):
            continue
        try:
            shape, dtype = type_of(output)
        except (AttributeError, TypeError):
            raise ExecutionError(
                f"{culprit} {type(output).__name__} for output {index}, which should be {spec}"
            ) from None
        if dtype != spec.dtype or (tuple(shape) != spec.shape and not has_open_shapes):
            raise ExecutionError(
                f"{culprit} {type_text(shape, dtype)} for output {index}, which should be {spec}"
            )


def read_only(output: Any) -> Any:
    """An output that callers cannot write to, if it is a NumPy array."""
    if not isinstance(output, (np.ndarray, np.generic)):
        return output
    view = np.asarray(output).view()
    view.setflags(write=False)
    return view
