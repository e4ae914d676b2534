"""Reads the `params` of a `Bert`."""

from typing import Any

import numpy as np

from ifrt_server.models.config import Config, Count
from ifrt_server.models.tensors import Tensors


def read(tensors: Tensors, config: Config) -> dict[str, Any]:
    """A head for another task, if the checkpoint has one, is left out."""
    prefix = "bert." if "bert.embeddings.word_embeddings.weight" in tensors else ""
    width = config.get("hidden_size", Count, 768)
    inner = config.get("intermediate_size", Count, 3072)

    def norm(name: str) -> dict[str, Any]:
        name = f"{prefix}{name}.LayerNorm"
        ends = ("gamma", "beta") if f"{name}.gamma" in tensors else ("weight", "bias")
        weight, bias = (tensors.read(f"{name}.{end}", width) for end in ends)
        return {"weight": weight, "bias": bias}

    def layer(name: str) -> dict[str, Any]:
        def part(own: str, inputs: int = width, outputs: int = width) -> dict[str, Any]:
            return linear(tensors, f"{prefix}{name}.{own}", inputs, outputs)

        return {
            **{own: part(f"attention.self.{own}") for own in ("query", "key", "value")},
            "projection": part("attention.output.dense"),
            "up": part("intermediate.dense", outputs=inner),
            "down": part("output.dense", inputs=inner),
            "attention_norm": norm(f"{name}.attention.output"),
            "output_norm": norm(f"{name}.output"),
        }

    rows = {
        "word": config.get("vocab_size", Count, 30522),
        "position": config.get("max_position_embeddings", Count, 512),
        "token_type": config.get("type_vocab_size", Count, 2),
    }
    tables = {
        name: tensors.read(f"{prefix}embeddings.{name}_embeddings.weight", count, width)
        for name, count in rows.items()
    }
    layers = range(config.get("num_hidden_layers", Count, 12))
    return {
        "embeddings": {**tables, "norm": norm("embeddings")},
        "layers": [layer(f"encoder.layer.{index}") for index in layers],
    }


def linear(
    tensors: Tensors, name: str, inputs: int, outputs: int, *, has_bias: bool = True
) -> dict[str, Any]:
    weight = np.ascontiguousarray(tensors.read(f"{name}.weight", outputs, inputs).T)
    bias = tensors.read(f"{name}.bias", outputs) if has_bias else np.zeros(outputs, np.float32)
    return {"weight": weight, "bias": bias}
