"""Finds the first op of a program on which two backends differ."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from ifrt_py import Client, Program
from ifrt_py.core import arguments
from ifrt_py.core.array import HostArray
from ifrt_py.frontends.stablehlo import entry, modules
from ifrt_py.testing import closeness

# One run exposes at most this many ops, and stops adding them at this many elements.
_MOST_OPS = 128
_MOST_ELEMENTS = 32 << 20
# Rounding errors add up along a program, so it gets more room than a single op.
_SLACK = 10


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
    first: Client,
    second: Client,
    *,
    tolerance: float | None = None,
    every_op: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Difference | None:
    """Compares the outputs and, if they differ or `every_op` is set, the values of each op.

    A backend needs no support for this: the program is compiled again with its intermediate values
    as outputs. A loop or a branch counts as one op.
    """

    def mismatches(variant: Program) -> list[str | None]:
        runs = (client.compile(variant).execute(inputs).wait() for client in (first, second))
        return [_mismatch(a, b, tolerance) for a, b in zip(*runs, strict=True)]

    in_outputs = [f"output {i} {found}" for i, found in enumerate(mismatches(program)) if found]
    if not in_outputs and not every_op:
        return None
    inlined = _inlined(program)
    module = modules.parse(inlined)  # Its ops are valid only while it is held.
    ops = _ops(module)
    for span in _spans(ops):
        progress(span.start, len(ops))
        values = [(index, n) for index in span for n in _array_results(ops[index])]
        exposed = mismatches(_exposing(inlined, values)) if values else []
        for (index, number), found in zip(values, exposed, strict=True):
            if found:
                detail = f"result {number} {found}"
                return Difference(ops[index].name, index, _source(ops[index]), detail)
    return Difference(None, None, "", in_outputs[0]) if in_outputs else None


def _mismatch(a: Any, b: Any, tolerance: float | None) -> str | None:
    a, b = arguments.to_host(a), arguments.to_host(b)
    allowed = _SLACK * closeness.tolerance(a.dtype) if tolerance is None else tolerance
    return closeness.mismatch(a, b, allowed)


def _inlined(program: Program) -> bytes:
    module = program.module()
    symbols = ir.SymbolTable(module.operation)
    # Both backends have compiled the program, so its calls do not recurse.
    while calls := [op for op in _ops(module) if op.name == "func.call"]:
        for call in calls:
            _inline(call, symbols[call.attributes["callee"].value])
    return modules.to_bytecode(module)


def _inline(call: Any, callee: Any) -> None:
    copy = callee.operation.clone(ir.InsertionPoint(callee))
    block = copy.regions[0].blocks[0]
    for parameter, operand in zip(block.arguments, call.operands, strict=True):
        parameter.replace_all_uses_with(operand)
    *body, terminator = block.operations
    for op in body:
        op.move_before(call)
    for result, returned in zip(call.results, terminator.operands, strict=True):
        result.replace_all_uses_with(returned)
    copy.operation.erase()
    call.erase()


def _ops(module: Any) -> list[Any]:
    return [view.operation for view in entry.find_entry(module).entry_block.operations]


def _array_results(op: Any) -> list[int]:
    return [
        number
        for number, result in enumerate(op.results)
        if isinstance(result.type, ir.RankedTensorType) and result.type.has_static_shape
    ]


def _spans(ops: Sequence[Any]) -> Iterator[range]:
    start = elements = 0
    for end, op in enumerate(ops, start=1):
        elements += sum(math.prod(op.results[n].type.shape) for n in _array_results(op))
        if end == len(ops) or end - start == _MOST_OPS or elements >= _MOST_ELEMENTS:
            yield range(start, end)
            start, elements = end, 0


def _exposing(bytecode: bytes, values: Sequence[tuple[int, int]]) -> Program:
    """The program, cut short to return these results of these ops."""
    module = modules.parse(bytecode)
    main, ops = entry.find_entry(module), _ops(module)
    results = [ops[index].results[number] for index, number in values]
    for op in reversed(ops[values[-1][0] + 1 :]):
        op.erase()
    with module.context, main.location, ir.InsertionPoint(main.entry_block):
        func.ReturnOp(results)
        signature = ir.FunctionType.get(main.type.inputs, [result.type for result in results])
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
    for name in {"arg_attrs", "res_attrs"}.intersection(entry.attributes(main)):
        del main.attributes[name]  # Donation and layouts speak of the old results.
    return Program.from_stablehlo(modules.to_bytecode(module))


def _source(op: Any) -> str:
    named = re.search(r'"([^"]*)"(?!:\d)\(', str(op.location))
    place = modules.place(op.location).removesuffix(": ")
    return ", ".join(filter(None, [named[1] if named else "", place]))
