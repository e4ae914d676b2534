"""The throughput of HTTP services with a 5 ms model under `ifrt record`, against without."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Row, interleave, ratio_row

CLIENTS, REQUESTS, ROUNDS = 4, 100, 40
MODEL = """
import os, time, numpy as np, onnx.parser, onnxruntime
TEXT = '''<ir_version: 9, opset_import: ["": 20]>
layer (float[N, 256] x, float[256, 256] w) => (float[N, 256] y) { a = MatMul(x, w) y = Tanh(a) }'''
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(onnx.parser.parse_model(TEXT).SerializeToString(), options)
def inputs(rows):
    return {"x": np.ones((rows, 256), np.float32), "w": np.ones((256, 256), np.float32)}
feed = inputs(int(os.environ.get("ROWS", 4096)))
def embed(name: str):
    return {"first": float(session.run(None, feed)[0][0, 0])}
"""
SERVICES = {
    "FastAPI under uvicorn": (
        "import fastapi; app = fastapi.FastAPI(); app.get('/embed/{name}')(embed)",
        "uvicorn app:app --fd {} --no-access-log --timeout-keep-alive 600",
    ),
    "Flask under gunicorn": (
        "import flask; app = flask.Flask(__name__); app.get('/embed/<name>')(embed)",
        "gunicorn app:app --bind fd://{} --no-control-socket",
    ),
}
RECORD = [sys.executable, "-m", "ifrt_cli", "record", "--tenant-header", "X-Tenant", "--"]


def rows() -> Iterator[Row]:
    size = rows_for_5_ms()
    for name, (app, command) in SERVICES.items():
        with served(app, command, size, RECORD) as ours, served(app, command, size, []) as plain:
            rates = interleave({"ours": ours, "plain": plain}, ROUNDS)
        yield ratio_row(name, *rates.values(), at_least=0.97, show="{:.0f}/s".format)


def rows_for_5_ms() -> int:
    exec(MODEL, names := {})
    times = []
    for _ in range(30):
        began = time.perf_counter()
        names["embed"]("")
        times.append(time.perf_counter() - began)
    return int(4096 * 0.005 / sorted(times)[15])


@contextlib.contextmanager
def served(app: str, command: str, size: int, prefix: list[str]) -> Iterator[Callable[[], float]]:
    """Gives a function that measures the requests a second."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as door:
        door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        Path(folder, "app.py").write_text(MODEL + app)
        process = subprocess.Popen(
            [*prefix, sys.executable, "-m", *command.format(door.fileno()).split()],
            cwd=folder,
            env={**os.environ, "ROWS": str(size)},
            pass_fds=[door.fileno()],
            stderr=subprocess.DEVNULL,
        )

        def ask(_: int) -> None:
            with contextlib.closing(http.client.HTTPConnection(*door.getsockname())) as connection:
                for _ in range(REQUESTS // CLIENTS):
                    connection.request("GET", "/embed/text", headers={"X-Tenant": "acme"})
                    reply = connection.getresponse()
                    assert reply.read() and ("x-request-id" in reply.headers) == bool(prefix)

        def rate() -> float:
            began = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(ask, range(CLIENTS)))
            return REQUESTS / (time.perf_counter() - began)

        try:
            yield rate
        finally:
            process.terminate()
            process.wait()
