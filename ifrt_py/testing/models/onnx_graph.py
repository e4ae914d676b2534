"""Writes a model as an ONNX graph, with the ops that exporters use for its layers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ifrt_py import Program
from ifrt_py.core.array import HostArray
from ifrt_py.frontends.onnx import libraries

_IR_VERSION, _OPSET = 8, 17


class Graph:
    """A graph that is being written, whose floats are of `dtype`. Its values are their names."""

    def __init__(self, dtype: str) -> None:
        self._onnx, self._dtype, self._scope = libraries.onnx(), np.dtype(dtype), ""
        self._graph = self._onnx.GraphProto()

    def input(self, example: HostArray) -> str:
        """Adds an input of this type."""
        name = f"input_{len(self._graph.input)}"
        self._graph.input.append(self._typed(name, example))
        return name

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Begins the names of the block's nodes with `name`."""
        outer, self._scope = self._scope, f"{self._scope}/{name}"
        yield
        self._scope = outer

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """Adds a node. An operand that is an array, a number or a list becomes an initializer."""
        return self._node(kind, operands, 1, attributes)[0]

    def split(self, x: str, parts: int, axis: int) -> list[str]:
        """Equal parts of `x`."""
        return self._node("Split", [x], parts, {"axis": axis})

    def cast(self, x: str) -> str:
        """`x` as floats."""
        return self.op("Cast", x, to=self._onnx.helper.np_dtype_to_tensor_dtype(self._dtype))

    def program(self, name: str, outputs: Sequence[str], examples: Sequence[HostArray]) -> Program:
        """The finished program. Its outputs are floats with the shapes of `examples`."""
        self._graph.name = name
        for output, example in zip(outputs, examples, strict=True):
            self._graph.output.append(self._typed(output, example.astype(self._dtype)))
        opsets = [self._onnx.helper.make_opsetid("", _OPSET)]
        return Program.from_onnx(
            self._onnx.helper.make_model(self._graph, ir_version=_IR_VERSION, opset_imports=opsets)
        )

    def _node(
        self, kind: str, operands: Sequence[Any], count: int, attributes: dict[str, Any]
    ) -> list[str]:
        name = f"{self._scope}/{kind}_{len(self._graph.node)}"
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        outputs = [f"{name}:{number}" for number in range(count)]
        node = self._onnx.helper.make_node(kind, inputs, outputs, name, **attributes)
        self._graph.node.append(node)
        return outputs

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        array = np.asarray(value, self._dtype if isinstance(value, float) else None)
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _typed(self, name: str, example: HostArray) -> Any:
        kind = self._onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
        return self._onnx.helper.make_tensor_value_info(name, kind, example.shape)


def dense(g: Graph, weights: Any, x: str) -> str:
    matrix, bias = weights
    return g.op("Add", g.op("MatMul", x, matrix), bias)


def layer_norm(g: Graph, weights: Any, x: str) -> str:
    return g.op("LayerNormalization", x, *weights, epsilon=1e-5)


def heads(g: Graph, x: str, count: int) -> list[str]:
    """The queries, keys and values that lie side by side in `x`, each split into `count` heads."""
    return [g.op("Reshape", part, [0, 0, count, -1]) for part in g.split(x, 3, -1)]


def attend(g: Graph, queries: str, keys: str, values: str, is_visible: str, width: int) -> str:
    """As `core.attend`, for heads of this width."""
    queries, values = (g.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (queries, values))
    scores = g.op("MatMul", queries, g.op("Transpose", keys, perm=[0, 2, 3, 1]))
    is_visible = g.op("Unsqueeze", is_visible, [1, 2])
    scores = g.op("Where", is_visible, g.op("Mul", scores, width**-0.5), -1e4)
    mixed = g.op("MatMul", g.op("Softmax", scores), values)
    return g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
