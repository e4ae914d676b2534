"""What the backend works out from a model's graph: whether a run may crash, or take long."""

from collections.abc import Iterable, Iterator

from ifrt_py import Program
from ifrt_py.extend.onnx import onnx_graph

_ALL = range(8)
# For ONNX's own ops, the operands whose values decide the size of a result or the amount of work.
_COSTLY_OPERANDS = {
    "AffineGrid": [1],
    "Attention": [6],
    "CenterCropPad": [1],
    "Col2Im": [1, 2],
    "Compress": [1],
    "DFT": [1, 2],
    "MaxUnpool": [2],
    "OneHot": [1],
    "Pad": [1, 3],
    "Resize": [1, 2, 3],
    "STFT": [1, 3],
    "SequenceInsert": [2],
    "Slice": [1, 2, 3, 4],
    **{op: [1] for op in ("Expand", "Reshape", "Squeeze", "Tile", "Unsqueeze", "Upsample")},
    **{op: [1] for op in ("SequenceAt", "SequenceErase", "Split", "SplitToSequence", "TopK")},
    **{op: [1] for op in ("MaxRoiPool", "RoiAlign")},
    **{op: [4] for op in ("GRU", "LSTM", "RNN")},
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), _ALL),
    **dict.fromkeys(("ConstantOfShape", "If", "NonMaxSuppression", "NonZero", "Range"), _ALL),
    **dict.fromkeys(("ImageDecoder", "StringNormalizer", "StringSplit", "Unique"), _ALL),
}
# The ops of other domains whose work follows from their shapes. Any other may be a whole search.
_STEADY_ELSEWHERE = """
    Attention BiasGelu DequantizeLinear DynamicQuantizeMatMul EmbedLayerNormalization FastGelu
    FusedConv FusedGemm FusedMatMul Gelu MatMulIntegerToFloat MatMulNBits MultiHeadAttention
    QAttention QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool
    QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QuantizeLinear QuickGelu
    RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization
"""
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


def time_follows_from_shapes(program: Program) -> bool:
    """Whether two runs on inputs of the same shapes take about as long, whatever the values."""
    if any(spec.dtype.kind in "OT" for spec in program.inputs):
        return False  # a shape does not say how long the strings, sequences and maps are
    model = onnx_graph.Model(program.bytecode, program.external_data)
    steady = {f"com.microsoft.{op}" for op in _STEADY_ELSEWHERE.split()} | model.functions.keys()
    return _is_steady(model.graph, {spec.path for spec in program.inputs}, steady) and all(
        _is_steady(function, set(function.inputs), steady) for function in model.functions.values()
    )


def _is_steady(graph: onnx_graph.Graph, varying: set[str], steady_ops: set[str]) -> bool:
    """`varying` names the values that can differ between runs of one shape. It is added to."""
    for node in graph.nodes:
        kind, subgraphs = node.kind, node.subgraphs()
        if kind == "Loop" or ("." in kind and kind not in steady_ops and "ai.onnx.ml." not in kind):
            return False
        given = [index for index, name in enumerate(node.inputs) if name in varying]
        costly = [1] if kind.startswith("Reduce") else _COSTLY_OPERANDS.get(kind, ())
        if any(index in costly for index in given):
            return False
        if not all(_is_steady(inner, {*varying, *inner.inputs}, steady_ops) for inner in subgraphs):
            return False
        may_vary = given or subgraphs or kind.startswith(_RANDOM) or kind in steady_ops
        if may_vary and kind not in ("Shape", "Size"):
            varying.update(filter(None, node.outputs))
    return True


def op_that_may_crash(program: Program, empty_inputs: Iterable[str]) -> str | None:
    """An op that cannot take an empty tensor, and may get one from those inputs."""
    model = onnx_graph.Model(program.bytecode, program.external_data)
    for function in model.functions.values():
        if found := next(_crashing_ops(function.nodes), None):
            return found
    empty = set(empty_inputs)
    for node in model.graph.nodes:
        given = [name in empty for name in node.inputs]
        # An empty cache that is joined to new values is the usual start of a stream.
        gets_one = all(given) if node.kind == "Concat" else any(given)
        if gets_one or node.kind in ("If", "Loop", "Scan"):  # whose subgraphs can read any value
            if found := next(_crashing_ops([node]), None):
                return found
            empty.update(node.outputs)
    return None


def _crashing_ops(nodes: Iterable[onnx_graph.Node]) -> Iterator[str]:
    for node in nodes:
        if (op := node.kind.rpartition(".")[2]) in onnx_graph.CRASH_WHEN_EMPTY:
            yield op
        for graph in node.subgraphs():
            yield from _crashing_ops(graph.nodes)
