"""From the start of a process to MiniLM's first result."""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ifrt_py as ifrt
from benchmarks import onnx_peer
from benchmarks.harness import Row, interleave, ratio_row
from examples import hub, minilm
from examples.minilm import checkpoint

TOKENS = 'tokens = {"ids": np.full((1, 16), 2000, np.int32), "mask": np.ones((1, 16), np.int32)}'
WEIGHTS = "from examples import minilm; params = minilm.checkpoint.load_weights(sys.argv[2])"
SCRIPTS = {
    "ours": [
        WEIGHTS,
        "import ifrt_py",
        "y = ifrt_py.get_client().load(sys.argv[1])(params, tokens)",
    ],
    "jit": [WEIGHTS, "import jax", "y = jax.jit(minilm.embed)(params, tokens)"],
    "floor": [WEIGHTS, "import jax", "y = jax.devices()[0].id"],
    "onnx": [
        "import onnxruntime; ids = tokens['ids'].astype(np.int64)",
        "feed = {'input_ids': ids, 'attention_mask': ids * 0 + 1, 'token_type_ids': ids * 0}",
        "y = onnxruntime.InferenceSession(sys.argv[3]).run(None, feed)[0]",
    ],
}


def rows() -> Iterator[Row]:
    folder = hub.model_folder(checkpoint.REPOSITORY, ["config.json", "model.safetensors"])
    onnx = hub.model_folder(onnx_peer.REPOSITORY, [onnx_peer.FILE]) / onnx_peer.FILE
    tokens = dict.fromkeys(["ids", "mask"], np.ones((1, 16), np.int32))
    program = ifrt.Program.from_jax(minilm.embed, checkpoint.load_weights(folder), tokens)
    with tempfile.TemporaryDirectory() as scratch:
        ifrt.get_client().compile(program).save(saved := Path(scratch) / "minilm.ifrt")
        paths = [str(path) for path in (saved, folder, onnx)]
        times = interleave({n: functools.partial(_run, s, paths) for n, s in SCRIPTS.items()}, 7)
    work = "process start to first result"
    yield ratio_row(f"{work}, against jax.jit", times["ours"], times["jit"], at_most=0.5)
    yield ratio_row(f"{work}, against ONNX Runtime", times["ours"], times["onnx"])
    yield ratio_row(
        "starting JAX and reading the weights, against jax.jit", times["floor"], times["jit"]
    )


def _run(lines: list[str], paths: list[str]) -> float:
    code = "\n".join(["import os, sys, numpy as np", TOKENS, *lines, "np.asarray(y); os._exit(0)"])
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
    return time.perf_counter() - began
