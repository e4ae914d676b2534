"""What the isolation checks add to a service's start, and to a request after that."""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import ifrt_py as ifrt
from benchmarks import onnx_peer
from benchmarks.harness import Row, interleave, ratio_row, timed
from examples.hub import model_folder
from ifrt_py import serving

BEFORE = """
import os, sys, numpy as np, ifrt_py as ifrt
from ifrt_py import serving
unchecked, cache, onnx = sys.argv[1] == "True", sys.argv[2], sys.argv[3]
options = ifrt.CompileOptions(cache=ifrt.CompileCache(cache)) if cache else None
"""
ONNX = """
client, program = ifrt.get_client("onnxruntime"), ifrt.Program.from_onnx(onnx)
args = [np.ones((1, 13), np.int64)] * 3
"""
ASK = """
queue = serving.Queue(served, batching=serving.Batching(unchecked=unchecked))
queue.submit(args).result()
"""
# Each with its number of rounds.
STARTS = {
    "ONNX MiniLM": (15, ONNX + "served = client.compile(program, options)" + ASK),
    "ONNX MiniLM in Buckets": (
        15,
        ONNX
        + """sizes = {"batch_size": (1, 2, 4, 8, 16), "sequence_length": (8, 16, 24)}
served = serving.Buckets(client, program, sizes=sizes, options=options, unchecked=unchecked)"""
        + ASK,
    ),
    "JAX MiniLM in 15 buckets": (
        3,
        """from examples import minilm
from ifrt_server.openai.embedder import compile_buckets
sizes, client = {"batch": (1, 2, 4, 8, 16), "length": (8, 16, 24)}, ifrt.get_client("cpu")
parts = client, minilm.MODEL, minilm.load()[0]
served = compile_buckets(*parts, sizes, options=options, unchecked=unchecked)
args = [np.ones((1, 13), np.int32)] * 2"""
        + ASK,
    ),
    "SmolLM2-135M, 8 slots of 512": (
        3,
        """from ifrt_server.models import chat_checkpoint
loaded = chat_checkpoint.load("HuggingFaceTB/SmolLM2-135M-Instruct")
sizes = {"slots": 8, "context": 512}
parts = ifrt.get_client("cpu"), loaded.weights, loaded.model.prefill, loaded.model.step
engine = serving.Engine(
    *parts, loaded.model.cache, sizes=sizes, options=options, unchecked=unchecked
)
list(engine.generate([1, 2, 3], 1))""",
    ),
}


def rows() -> Iterator[Row]:
    yield steady()
    onnx = str(model_folder(onnx_peer.REPOSITORY, [onnx_peer.FILE]) / onnx_peer.FILE)
    for name, (rounds, code) in STARTS.items():
        with tempfile.TemporaryDirectory() as folder:
            for work, cache in (name, ""), ("the same, from a cache", folder):
                start = functools.partial(_start, code, cache, onnx)
                sides = {str(side): functools.partial(start, side) for side in (False, True)}
                yield ratio_row(work, *interleave(sides, rounds).values(), at_most=1.15)


def steady() -> Row:
    """On a tiny model, where any cost would show."""
    x, sizes = serving.Padded(["batch", "n"], np.float32), {"batch": [4], "n": [8]}
    with ifrt.get_client("cpu") as client:
        calls = {}
        for side in False, True:
            buckets = serving.Buckets(client, lambda x: x.sum(1), x, sizes=sizes, unchecked=side)
            calls[str(side)] = timed(functools.partial(buckets, np.ones((3, 5), np.float32)), 500)
        return ratio_row("a tiny request in Buckets", *interleave(calls, 31).values())


def _start(code: str, cache: str, onnx: str, unchecked: bool) -> float:
    """The seconds from the start of a process to its first answer. A warning is a failure."""
    script = f"{BEFORE}{code}\nos._exit(0)"
    python = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    began = time.perf_counter()
    subprocess.run([*python, str(unchecked), cache, onnx], check=True)
    return time.perf_counter() - began
