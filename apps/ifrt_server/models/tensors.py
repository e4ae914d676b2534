"""Reads a checkpoint's weights. Only safetensors, as unpickling a file runs its code."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401 - through it NumPy knows bfloat16
import numpy as np
import numpy.typing as npt

import ifrt_py as ifrt
from ifrt_server.models.config import Config, damaged
from ifrt_server.models.hub import Files

_FLOATS = ("F16", "BF16", "F32", "F64")
# With these, transformers would load other weights, or run other code.
_PLAIN_WEIGHTS = dict.fromkeys(("quantization_config", "auto_map", "transformers_weights"))


def check_plain(files: Files, config: Config, folder: str = "") -> None:
    """Refuses a model that is more than the floats in its safetensors."""
    config.require(_PLAIN_WEIGHTS)
    if files.find(f"{folder}adapter_config.json"):
        raise ifrt.UnimplementedError(
            f"cannot serve {files.name}: it has adapter_config.json, and the server applies no "
            "adapter; save what PEFT's merge_and_unload() gives to a new folder, and serve that"
        )


class Tensors:
    """Those of `model.safetensors`, or of its shards. `folder` is empty or ends with a slash."""

    def __init__(self, files: Files, folder: str = "") -> None:
        import safetensors

        self._model = files.name
        self._readers: dict[str, Any] = {}
        for shard in _shards(files, folder):
            path = files.path(folder + shard)
            try:
                reader: Any = safetensors.safe_open(path, "numpy")
            except Exception as error:
                raise damaged(files.name, folder + shard, error) from None
            self._readers |= dict.fromkeys(reader.keys(), reader)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str, *shape: int) -> npt.NDArray[np.float32]:
        return np.asarray(self.as_stored(name, *shape), np.float32)

    def as_stored(self, name: str, *shape: int) -> npt.NDArray[Any]:
        """With at most 32 bits. `shape` is what the config says."""
        if name not in self:
            raise self._misfit(f"its weights lack {name}")
        found = self._readers[name].get_slice(name)
        if found.get_dtype() not in _FLOATS:
            raise ifrt.UnimplementedError(
                f"cannot serve {self._model}: {name} is {found.get_dtype()}, and the server knows "
                f"only {', '.join(_FLOATS)}; choose a copy that is not quantized"
            )
        if tuple(found.get_shape()) != shape:
            raise self._misfit(f"{name} should be {list(shape)}, and is {found.get_shape()}")
        tensor = self._readers[name].get_tensor(name)
        return np.asarray(tensor, np.float32 if tensor.itemsize > 4 else None)

    def _misfit(self, problem: str) -> ifrt.Error:
        return ifrt.DataLossError(
            f"cannot serve {self._model}: {problem}; "
            "check that config.json and the weights are of the same model"
        )


def _shards(files: Files, folder: str) -> list[str]:
    if files.find(f"{folder}model.safetensors"):
        return ["model.safetensors"]
    if not files.find(index := f"{folder}model.safetensors.index.json"):
        raise files.lacks(
            f"{folder}model.safetensors",
            "the server never unpickles a pytorch_model.bin, so save the model again with "
            "transformers or sentence-transformers",
        )
    places: Mapping[str, str] = files.config(index).get("weight_map", dict[str, str])
    return sorted(set(places.values()))
