"""The chat model on llama.cpp's server as its users run it.

It has the checkpoint's BF16 weights or its own quantizer's, and its default cache, attention,
threads and sampling. Only the slots and their context are set.
"""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from examples.hub import model_folder
from ifrt_server.models import chat_checkpoint

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def llama_server(
    command: str, loaded: chat_checkpoint.Checkpoint, slots: int, context: int, kind: str
) -> Iterator[Callable[[Sequence[int], int], list[int]]]:
    """Gives a function from a prompt and a count to greedy tokens. `kind` is as in "Q4_0"."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def generate(prompt: Sequence[int], count: int) -> list[int]:
        body = {"prompt": list(prompt), "n_predict": count, "return_tokens": True, "temperature": 0}
        data = json.dumps(body | {"ignore_eos": True}).encode()
        with opener.open(f"http://127.0.0.1:{port}/completion", data) as response:
            return list(json.load(response)["tokens"])

    with tempfile.TemporaryDirectory() as folder:
        _write(loaded, file := Path(folder) / "model.gguf")
        settings = f"--host 127.0.0.1 --port {port} --parallel {slots} --ctx-size {slots * context}"
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if kind != "BF16":
            whole, file = file, file.with_stem(kind)
            subprocess.check_call(
                [Path(command).with_name("llama-quantize"), whole, file, kind], **quiet
            )
        with subprocess.Popen([command, "--model", file, *settings.split()], **quiet) as process:
            try:
                while not _answers(generate):
                    if process.poll() is not None:
                        raise RuntimeError(f"{command} exited with {process.returncode}")
                    time.sleep(0.2)
                yield generate
            finally:
                process.terminate()


def _answers(generate: Callable[[Sequence[int], int], list[int]]) -> bool:
    with contextlib.suppress(OSError):
        return bool(generate([100], 1))
    return False


def _write(loaded: chat_checkpoint.Checkpoint, file: Path) -> None:
    import gguf

    folder = model_folder(REPOSITORY, ["config.json", "tokenizer.json"])
    config, text = (
        json.loads((folder / f"{n}.json").read_bytes()) for n in ("config", "tokenizer")
    )
    model, layers, writer = loaded.model, loaded.weights["layers"], gguf.GGUFWriter(file, "llama")
    writer.add_block_count(model.layers)
    writer.add_context_length(loaded.context)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.groups)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(model.epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(text["model"]["vocab"], key=text["model"]["vocab"].get))
    writer.add_token_merges(text["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)

    def add(name: str, weight: Any) -> None:
        """As llama.cpp's converter writes a BF16 checkpoint: only the norms are float32."""
        if weight.ndim == 1:
            return writer.add_tensor(name, weight)
        narrow = weight.astype(ml_dtypes.bfloat16)
        assert np.array_equal(narrow.astype(weight.dtype), weight), "the checkpoint is not BF16"
        return writer.add_tensor(
            name, narrow.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
        )

    add("token_embd.weight", loaded.weights["embeddings"])
    add("output_norm.weight", loaded.weights["final_norm"])

    def interleaved(weight: Any) -> Any:
        """llama.cpp rotates neighbours in a head, and we rotate its two halves."""
        halves = weight.reshape(-1, 2, model.head_size // 2, weight.shape[1])
        return halves.swapaxes(1, 2).reshape(weight.shape)

    names = {
        "attn_norm": "attention_norm",
        "attn_output": "output",
        "ffn_norm": "feed_forward_norm",
    }
    names |= {f"ffn_{name}": name for name in ("gate", "up", "down")}
    for index in range(model.layers):
        edges = np.cumsum([model.heads, model.groups]) * model.head_size
        query, key, value = np.split(layers["query_key_value"][index], edges)
        tensors = {"attn_q": interleaved(query), "attn_k": interleaved(key), "attn_v": value}
        tensors |= {theirs: layers[ours][index] for theirs, ours in names.items()}
        for name, tensor in tensors.items():
            add(f"blk.{index}.{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
