"""Exposes the inner values of a StableHLO program."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from ifrt_py import Program
from ifrt_py.frontends.stablehlo import entry, inlining, modules
from ifrt_py.testing.stages import MOST_OPS, Stage, Value

_MOST_ELEMENTS = 32 << 20  # A stage takes no more ops once it returns this many.


def stages(program: Program) -> Iterator[Stage]:
    """The ops of the entry function in their order, with calls inlined."""
    inlined = _inlined(program)
    module = modules.parse(inlined)  # Its ops are valid only while it is held.
    ops = _ops(module)
    for span in _spans(ops):
        values = [
            Value(ops[index].name, index, _source(ops[index]), number)
            for index in span
            for number in _array_results(ops[index])
        ]
        if values:
            yield Stage(_exposing(inlined, values), values, len(ops))


def _inlined(program: Program) -> bytes:
    module = program.module()
    symbols = ir.SymbolTable(module.operation)
    # Both backends have compiled the program, so its calls do not recurse.
    while calls := [op for op in _ops(module) if op.name == "func.call"]:
        for call in calls:
            callee = symbols[call.attributes["callee"].value]
            inlining.replace_call(call, callee.operation.clone(ir.InsertionPoint(callee)).operation)
    return modules.to_bytecode(module)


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
        if end == len(ops) or end - start == MOST_OPS or elements >= _MOST_ELEMENTS:
            yield range(start, end)
            start, elements = end, 0


def _exposing(bytecode: bytes, values: Sequence[Value]) -> Program:
    """The program, cut short to return these results of these ops."""
    module = modules.parse(bytecode)
    main, ops = entry.find_entry(module), _ops(module)
    results = [ops[value.position].results[value.result] for value in values]
    for op in reversed(ops[values[-1].position + 1 :]):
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
