"""Small ONNX models, written in ONNX's own notation."""

import json

import numpy as np
import onnx
import onnx.parser

import ifrt_py as ifrt

ADD = """add (float[batch,3] x, float[batch,3] y) => (float[batch,3] sum) {
    ["adder/Add"] sum = Add(x, y)
}"""
# Runs until it is stopped, if `n` is large.
COUNT = """count (int64[batch] n) => (int64[batch] reached) <int64 zero = {0}, int64 one = {1}> {
    most = ReduceMax<keepdims = 0>(n)
    total = Loop(most, , zero) <body = step (int64 i, bool go, int64 a) => (bool on, int64 b) {
        on = Identity(go)
        ["body/Add"] b = Add(a, one)
    }>
    reached = Min(n, total)
}"""
# Each row's sum, and each element's share of it, so padding must be 0 to leave both alone.
SHARES = """shares (float[batch,length] x) => (float[batch,1] total, float[batch,length] share)
<int64[1] axes = {1}> {
    total = ReduceSum(x, axes)
    share = Div(x, total)
}"""
FOREVER = np.int64([2**62])


def model(graph, opset=21, ir_version=10):
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    return onnx.parser.parse_model(header + graph)


def program(graph, **dims):
    return ifrt.Program.from_onnx(model(graph), dims=dims or None)


def with_conditions(graph, *conditions, version=1):
    """As `from_torch` stores them."""
    made, stored = model(graph), {"version": version, "conditions": conditions}
    onnx.helper.set_model_props(made, {"ifrt.conditions": json.dumps(stored)})
    return ifrt.Program.from_onnx(made)


def with_weights(side=32):
    """`x @ w`, and `w`, which is large enough for `onnx.save` to make it external."""
    weights = np.arange(side * side, dtype=np.float32).reshape(side, side) % 7
    made = model(f"dense (float[batch,{side}] x) => (float[batch,{side}] y) {{ y = MatMul(x, w) }}")
    made.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return made, weights


def keyed(key, **others):
    return ifrt.ExecuteOptions(custom_options={"profiling_key": key, **others})
