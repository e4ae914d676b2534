"""Reads the model's weights and its tokenizer."""

from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import ifrt_py as ifrt
from ifrt_server.models import bert_weights, embeddings_checkpoint
from ifrt_server.models.bert import NORMALIZE, Bert
from ifrt_server.models.embeddings_tokenizer import EmbeddingsTokenizer
from ifrt_server.models.hub import Files
from ifrt_server.models.tensors import Tensors

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
MODEL = Bert(12, 1e-12, "gelu", ("mean",), (NORMALIZE,), 384)

_DENSE = ("query", "key", "value", "projection", "up", "down")
_NORMS = ("attention_norm", "output_norm")


def load(folder: str | Path | None = None) -> tuple[dict[str, Any], EmbeddingsTokenizer]:
    """The weights, as NumPy arrays, and the tokenizer: from `folder`, or else from the hub."""
    loaded = embeddings_checkpoint.load(REPOSITORY if folder is None else Path(folder), "--model")
    if loaded.model != MODEL:
        raise ifrt.InvalidArgumentError(
            f"{folder} holds another model than {REPOSITORY}; "
            f"to serve it, run: ifrt serve --embeddings {folder} --http 8000"
        )
    return loaded.params, loaded.tokenizer


def load_weights(folder: str | Path) -> dict[str, Any]:
    """The `params` of `embed`, from `config.json` and `model.safetensors` alone."""
    files = Files(Path(folder), "--model")
    return bert_weights.read(Tensors(files), files.config("config.json"))


def random_weights() -> dict[str, Any]:
    """`params` of the same shapes, for where the model cannot be fetched."""
    generator = np.random.default_rng(0)

    def array(*shape: int) -> npt.NDArray[np.float32]:
        return generator.standard_normal(shape, np.float32) * np.float32(0.05)

    def pair(*shape: int) -> dict[str, Any]:
        return {"weight": array(*shape), "bias": array(shape[-1])}

    shapes = dict.fromkeys(_DENSE, (384, 384)) | {"up": (384, 1536), "down": (1536, 384)}
    tables = {"word": array(30522, 384), "position": array(512, 384), "token_type": array(2, 384)}
    return {
        "embeddings": {**tables, "norm": pair(384)},
        "layers": [
            {name: pair(*shapes.get(name, (384,))) for name in _DENSE + _NORMS} for _ in range(6)
        ],
    }
