"""For a backend that takes ONNX: the front end's tools for reading a model."""

from ifrt_py.frontends.onnx import graph as onnx_graph
from ifrt_py.frontends.onnx import schema as onnx_schema
from ifrt_py.frontends.onnx import weights as onnx_weights

__all__ = ["onnx_graph", "onnx_schema", "onnx_weights"]
