"""`ifrt serve` against MLServer, both called with tritonclient. It takes `mlserver` from the PATH.

MLServer has its defaults but for its addresses, and runs ONNX Runtime's own session.
"""

import contextlib
import functools
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.harness import Row, interleave, ratio_row, timed
from benchmarks.libraries import TOKENS
from benchmarks.onnx_backend import SETTLE_SECONDS, TINY
from benchmarks.onnx_peer import FILE, REPOSITORY
from examples.hub import model_folder

CLIENTS, REQUESTS = 32, 256
RUNTIME = """
import mlserver, onnxruntime
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Onnx(mlserver.MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession(self.settings.parameters.uri)
        return True

    async def predict(self, request):
        feed = {each.name: NumpyCodec.decode_input(each) for each in request.inputs}
        pairs = zip(self.session.get_outputs(), self.session.run(None, feed))
        outputs = [NumpyCodec.encode_output(spec.name, value) for spec, value in pairs]
        return InferenceResponse(model_name=self.name, outputs=outputs)
"""

Ports = Mapping[str, int]


def rows() -> Iterator[Row]:
    if (mlserver := shutil.which("mlserver")) is None:
        yield Row("MLServer", "not on the PATH; docs/performance.md says how to install it")
        return
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(TINY), tiny := Path(folder, "tiny.onnx"))
        files = {"tiny": tiny, "minilm": model_folder(REPOSITORY, [FILE]) / FILE}
        with ifrt_serve(files, Path(folder)) as ours, peer(mlserver, files, Path(folder)) as theirs:
            feed, sides = dict.fromkeys("xy", np.ones((1, 8), np.float32)), (ours, theirs)
            for kind, name in (("grpc", "gRPC"), ("http", "HTTP with JSON")):
                calls = {
                    str(n): timed(caller(s, kind, "tiny", feed), 100) for n, s in enumerate(sides)
                }
                times = interleave(calls, 20).values()
                yield ratio_row(f"a tiny model's latency, {name}", *times, at_most=0.5)
            rates = interleave({str(n): throughput(side) for n, side in enumerate(sides)}, 10)
            work = f"MiniLM 1x16, {CLIENTS} clients, gRPC"
            yield ratio_row(work, *rates.values(), at_least=1.5, show="{:.0f}/s".format)


def caller(ports: Ports, kind: str, model: str, feed: Mapping[str, Any]) -> Callable[[], object]:
    """Over HTTP it sends JSON, as MLServer takes no binary tensors."""
    library, style = getattr(tritonclient, kind), {"binary_data": False} if kind == "http" else {}
    client = library.InferenceServerClient(f"127.0.0.1:{ports[kind]}")
    inputs = [
        library.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, **style
        )
        for name, a in feed.items()
    ]
    if kind == "grpc":
        return functools.partial(client.infer, model, inputs)
    outputs = [library.InferRequestedOutput("z", **style)]
    return lambda: client.infer(
        model, inputs, outputs=outputs, headers={"Content-Type": "application/json"}
    )


def throughput(ports: Ports) -> Callable[[], float]:
    calls = [caller(ports, "grpc", "minilm", TOKENS) for _ in range(CLIENTS)]

    def measure() -> float:
        time.sleep(SETTLE_SECONDS)
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda call: [call() for _ in range(REQUESTS // CLIENTS)], calls))
        return REQUESTS / (time.perf_counter() - began)

    return measure


def ifrt_serve(files: Mapping[str, Path], folder: Path) -> contextlib.AbstractContextManager[Ports]:
    ports = {kind: _free_port() for kind in ("http", "grpc")}
    models = [f"{name}={path}" for name, path in files.items()]
    where = [f"--{kind}={port}" for kind, port in ports.items()]
    command = [sys.executable, "-m", "ifrt_cli", "serve", *models, *where, "--ledger=ledger.jsonl"]
    return _running(command, folder, ports)


def peer(
    command: str, files: Mapping[str, Path], folder: Path
) -> contextlib.AbstractContextManager[Ports]:
    ports = {kind: _free_port() for kind in ("http", "grpc", "metrics")}
    settings = {"host": "127.0.0.1", **{f"{kind}_port": port for kind, port in ports.items()}}
    (folder / "settings.json").write_text(json.dumps(settings))
    for name, path in files.items():
        model = {
            "name": name,
            "implementation": "onnx_model.Onnx",
            "parameters": {"uri": str(path)},
        }
        (folder / name).mkdir()
        (folder / name / "onnx_model.py").write_text(RUNTIME)
        (folder / name / "model-settings.json").write_text(json.dumps(model))
    return _running([command, "start", "."], folder, ports)


@contextlib.contextmanager
def _running(command: list[str], folder: Path, ports: Ports) -> Iterator[Ports]:
    def is_ready() -> bool:
        with (
            contextlib.suppress(InferenceServerException),
            tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as client,
        ):
            return all(map(client.is_model_ready, ("tiny", "minilm")))
        return False

    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as process:
        try:
            while not is_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited with {process.returncode}")
                time.sleep(0.5)
            yield ports
        finally:
            process.terminate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])
