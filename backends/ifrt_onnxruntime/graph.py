"""What the backend reads from a serialized model. The numbers are those of onnx.proto's fields."""

from collections.abc import Iterable, Sequence

import numpy as np

from ifrt_py.frontends.onnx.libraries import CRASH_WHEN_EMPTY
from ifrt_py.system.protobuf import Message, field

OWN_FILE = "the model itself"

_GRAPH, _FUNCTIONS = 7, 25
_NODES, _INITIALIZERS, _INPUTS = 1, 5, 11
_NODE_INPUTS, _NODE_OUTPUTS, _OP_TYPE = 1, 2, 4
_DATA_TYPE, _RAW_DATA, _EXTERNAL_DATA, _IS_EXTERNAL = 2, 9, 13, 14
_INDEX_TYPES = (6, 7)  # int32 and int64: shape inference may need them, and reads no external data
_LEAST_LENT = 2**16


class Graph:
    """A model's main graph."""

    def __init__(self, model: bytes) -> None:
        self._start, self._model = _address(model), Message(model)
        self._graph = self._model.child(_GRAPH)

    def has_loop(self) -> bool:
        """A loop's time depends on values, so earlier runs say nothing about the next."""
        return bool(_ops_among(["Loop"], [*self._graph.all(_NODES), *self._model.all(_FUNCTIONS)]))

    def op_that_may_crash(self, empty_inputs: Iterable[str]) -> str | None:
        """One that cannot take an empty tensor, and may get one from those inputs."""
        if found := _ops_among(CRASH_WHEN_EMPTY, self._model.all(_FUNCTIONS)):
            return found[0]
        empty = {name.encode() for name in empty_inputs}
        for serialized in self._graph.all(_NODES):
            node = Message(serialized)
            given = [bytes(name) in empty for name in node.all(_NODE_INPUTS)]
            kind = node.text(_OP_TYPE)
            # An empty cache that is joined to new values is the usual start of a stream.
            gets_one = all(given) if kind == "Concat" else any(given)
            if gets_one or kind in ("If", "Loop", "Scan"):  # whose subgraphs can read any value
                if found := _ops_among(CRASH_WHEN_EMPTY, [serialized]):
                    return found[0]
                empty.update(map(bytes, node.all(_NODE_OUTPUTS)))
        return None

    def input_types(self) -> dict[str, Message]:
        """Each input's `TypeProto`."""
        return {value.text(1): value.child(2) for value in self._graph.children(_INPUTS)}

    def without_weights(self) -> bytes | None:
        """The model with its large weights as external data in `OWN_FILE`, or None if it has none.

        ONNX Runtime can then use them where they are, if they happen to be aligned.
        """
        tensors = self._graph.all(_INITIALIZERS)
        lent = [self._lent(t) if len(t) >= _LEAST_LENT else None for t in tensors]
        if not any(lent):
            return None
        parts = (field(_INITIALIZERS, new or old) for old, new in zip(tensors, lent, strict=True))
        graph = b"".join([self._graph.without(_INITIALIZERS), *parts])
        return self._model.without(_GRAPH) + field(_GRAPH, graph)

    def _lent(self, serialized: memoryview) -> bytes | None:
        tensor = Message(serialized)
        if tensor.one(_DATA_TYPE) in _INDEX_TYPES or not (data := tensor.one(_RAW_DATA, None)):
            return None
        place = {"location": OWN_FILE, "offset": _address(data) - self._start, "length": len(data)}
        entries = (field(_EXTERNAL_DATA, field(1, k) + field(2, str(v))) for k, v in place.items())
        rest = tensor.without(_RAW_DATA, _EXTERNAL_DATA, _IS_EXTERNAL)
        return b"".join([rest, *entries, field(_IS_EXTERNAL, 1)])


def _address(data: bytes | memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def _ops_among(names: Sequence[str], parts: Iterable[memoryview]) -> list[str]:
    """In serialized nodes or functions, and in their subgraphs."""
    code = b"".join(parts)
    return [name for name in names if field(_OP_TYPE, name) in code]
