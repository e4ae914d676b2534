"""Exposes the inner values of an ONNX program."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from ifrt_py import Program
from ifrt_py.frontends.onnx import model, untyped_outputs
from ifrt_py.frontends.onnx.payload import OnnxPayload
from ifrt_py.frontends.onnx.schema import text
from ifrt_py.testing.stages import MOST_OPS, Stage, Value


def stages(program: Program) -> Iterator[Stage]:
    """The nodes of the main graph in their order, which ONNX requires to be topological."""
    nodes = model.outline(program.bytecode).graph.node
    for start in range(0, len(nodes), MOST_OPS):
        end = min(start + MOST_OPS, len(nodes))
        values = {
            name: Value(_kind(nodes[index]), index, text(nodes[index].name) or name, number)
            for index in range(start, end)
            for number, name in enumerate(map(text, nodes[index].output))
            if name  # An optional result that the model leaves out has none.
        }
        if values:
            yield Stage(_exposing(program, end, list(values)), list(values.values()), len(nodes))


def _kind(node: Any) -> str:
    return f"{text(node.domain)}.{text(node.op_type)}".removeprefix(".")


def _exposing(program: Program, end: int, names: Sequence[str]) -> Program:
    """The program, cut short before node `end`, with these values as its outputs."""
    cut = program.module()
    del cut.graph.node[end:]
    declared = {output.name: output.SerializeToString() for output in cut.graph.output}
    del cut.graph.output[:]
    for name in names:
        cut.graph.output.add(name=name).MergeFromString(declared.get(name, b""))
    untyped = [name for name in names if name not in declared]
    data = (
        untyped_outputs.with_types(cut, untyped, program.name)
        if untyped
        else cut.SerializeToString()
    )
    own = model.signature_of(model.outline(data))
    signature = attrs.evolve(
        program.signature, outputs=own.outputs, result=own.result, donated_inputs=()
    )
    return Program(program.name, signature, OnnxPayload(data, program.external_data))
