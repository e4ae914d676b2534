"""MiniLM on ONNX Runtime: the peer for speed, and the oracle for values."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime

from examples.hub import model_folder

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


def onnx_embedder(file: str = FILE) -> Callable[[Mapping[str, Any]], Any]:
    """A function from `tokens` to embeddings, pooled as the JAX model pools them."""
    path = model_folder(REPOSITORY, [file]) / file
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return functools.partial(_embed, lambda feed: session.run(None, feed)[0])


def openvino_embedder() -> Callable[[Mapping[str, Any]], Any]:
    """The same on OpenVINO, which by default computes in bfloat16 where the processor can."""
    import openvino

    compiled = openvino.Core().compile_model(model_folder(REPOSITORY, [FILE]) / FILE, "CPU")
    return functools.partial(_embed, lambda feed: compiled(feed)[0])


def _embed(run: Callable[[Any], Any], tokens: Mapping[str, Any]) -> Any:
    ids, mask = (tokens[name].astype(np.int64) for name in ("ids", "mask"))
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    total = np.einsum("btd,bt->bd", run(feed), mask.astype(np.float32))
    return total / np.linalg.norm(total, axis=-1, keepdims=True)
