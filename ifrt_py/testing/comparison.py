"""Finds the first op of a program on which two backends differ."""

import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ifrt_py import Client, LoadedExecutable, Program, UnimplementedError, get_options, set_options
from ifrt_py.core import arguments
from ifrt_py.core.array import HostArray
from ifrt_py.testing import closeness
from ifrt_py.testing.stages import Stage

SLACK = 10
"""Rounding errors add up along a program, so it gets this many times one op's tolerance."""

# By format. Each is imported when it is first needed, as one needs JAX and the other protobuf.
_STAGES = {
    "onnx": "ifrt_py.testing.stages.onnx:stages",
    "stablehlo": "ifrt_py.testing.stages.stablehlo:stages",
}
_PLAIN_ONNX = {"providers": "cpu", "optimization_level": "disabled"}

Compile: TypeAlias = Callable[[Program], LoadedExecutable]


@attrs.frozen
class Difference:
    """Where two backends first differ.

    Attributes:
        op: The op's name, or None if only the whole program's outputs differ.
        index: Its position in the program, with calls inlined.
        source: Its name in the front end, or its line in the text.
        detail: Which values differ.
    """

    op: str | None
    index: int | None
    source: str
    detail: str

    def __str__(self) -> str:
        if self.op is None:
            return f"no single op, so look at how they fuse or round: {self.detail}"
        return (
            f"op {self.index}, {self.op}{f' ({self.source})' if self.source else ''}: {self.detail}"
        )


def first_difference(
    program: Program,
    inputs: Sequence[HostArray],
    first: Compile,
    second: Compile,
    *,
    tolerance: float | None = None,
    every_op: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Difference | None:
    """Compares the outputs and, if they differ or `every_op` is set, the values of each op.

    A backend needs no support for this: the program is compiled again with its intermediate values
    as outputs. A loop, a branch or an ONNX function counts as one op.
    """

    def mismatches(variant: Program) -> list[str | None]:
        runs = (compiler(variant).execute(inputs).wait() for compiler in (first, second))
        pairs = zip(*(map(arguments.to_host, run) for run in runs), strict=True)
        return [_mismatch(a, b, tolerance) for a, b in pairs]

    in_outputs = [f"output {i} {found}" for i, found in enumerate(mismatches(program)) if found]
    if not in_outputs and not every_op:
        return None
    for stage in stages_of(program):
        progress(stage.values[0].position, stage.op_count)
        for value, found in zip(stage.values, mismatches(stage.program), strict=True):
            if found:
                detail = f"result {value.result} {found}"
                return Difference(value.op, value.position, value.source, detail)
    return Difference(None, None, "", in_outputs[0]) if in_outputs else None


def compile_plainly(client: Client, program: Program) -> LoadedExecutable:
    """Has ONNX Runtime run on the CPU and node by node, whatever the other side runs with.

    That changes its options for the whole process meanwhile. Other backends compile as always.
    """
    if client.name != "onnxruntime":
        return client.compile(program)
    before = get_options(client.name, list(_PLAIN_ONNX))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "option .* has no effect on")
        set_options(client.name, _PLAIN_ONNX)
        try:
            return client.compile(program)
        finally:
            set_options(client.name, before)


def stages_of(program: Program) -> Iterator[Stage]:
    """Programs that give its inner values, in its order."""
    if program.format not in _STAGES:
        raise UnimplementedError(
            f"{program.name}: only the ops of StableHLO and ONNX can be compared, "
            f"not {program.format}"
        )
    stages: Iterator[Stage] = pkgutil.resolve_name(_STAGES[program.format])(program)
    return stages


def _mismatch(a: Any, b: Any, tolerance: float | None) -> str | None:
    """ONNX also has sequences, maps and optionals, which are arrays of objects."""
    if a is None or b is None:
        return None if a is b else "is absent on one side"
    if isinstance(a, Mapping):
        if a.keys() != b.keys():
            return f"has the keys {list(a)}, not {list(b)}"
        # Their values were float32 before they became Python's floats.
        a, b = ([each[key] for key in a] for each in (a, b))
        a, b = (np.array(x, np.float32 if x and isinstance(x[0], float) else None) for x in (a, b))
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype == object and a.shape == b.shape:
        found = (_mismatch(x, y, tolerance) for x, y in zip(a.flat, b.flat, strict=True))
        return next((f"in its item {i} {each}" for i, each in enumerate(found) if each), None)
    allowed = SLACK * closeness.tolerance(a.dtype) if tolerance is None else tolerance
    return closeness.mismatch(a, b, allowed)
