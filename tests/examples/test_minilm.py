import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ifrt_py as ifrt
import small_checkpoints
from benchmarks.onnx_peer import onnx_embedder
from examples import hub, minilm
from examples.minilm import checkpoint
from examples.minilm.__main__ import SENTENCES

ROOT = Path(__file__).parents[2]


def demo(*args, **env):
    command = [sys.executable, "-m", "examples.minilm", *map(str, args)]
    return subprocess.run(
        command, cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True
    )


@pytest.mark.model
def test_embeddings_are_within_1e_5_of_onnx_runtime(client):
    params, tokenize = minilm.load()
    tokens = tokenize(["", "請求 naïve", *(sentence for _, sentence in SENTENCES)])
    model = client.compile(ifrt.Program.from_jax(minilm.embed, params, tokens)).bind(params)
    np.testing.assert_allclose(model(tokens), onnx_embedder()(tokens), rtol=0, atol=1e-5)


@pytest.mark.long
@pytest.mark.model
def test_the_demo_finds_the_nearest_sentence_and_each_keys_ops(tmp_path):
    minilm.load()  # which downloads each file that it needs
    folder = hub.model_folder(checkpoint.REPOSITORY, ["modules.json"])
    done = demo("--model", folder, "--out", tmp_path)
    assert "Nearest: Wrap the loaf in cloth" in done.stdout, done.stderr
    blocks = re.findall(
        r"req-\d of \w+: [\d.]+ ms on the device\n(?: +[\d.]+ ms  \w+/.*\n){3}", done.stdout
    )
    assert len(blocks) == len(SENTENCES) + 1
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["name"] for event in events if event.get("cat") == "op"}
    assert names
    assert [name for name in names if "/" not in name] == [], "these ops have no scope"
    assert "req-8" in (tmp_path / "report.html").read_text()


def test_the_demo_refuses_another_bert(tmp_path):
    with pytest.raises(ifrt.InvalidArgumentError, match="ifrt serve --embeddings"):
        minilm.load(small_checkpoints.write(tmp_path, small_checkpoints.bert()))


@pytest.mark.long  # the hub's client tries again for half a minute
def test_a_wrong_folder_or_an_unreachable_hub_is_one_clear_line(tmp_path):
    assert "lacks modules.json" in demo("--model", tmp_path).stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = demo(HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 1
    assert re.match("error: cannot download .* --model DIR", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr
