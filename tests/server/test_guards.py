"""Who can reach a server, how much it takes from them, and how it stops."""

import contextlib
import gzip
import http.client
import json
import shlex
import signal
import socket
import ssl
import subprocess

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from click.testing import CliRunner
from tritonclient.utils import InferenceServerException

import ifrt_profiling
import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_cli import main
from ifrt_server import server as limits

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef"
INFER = "/v2/models/spin/infer"


def spin(rounds, **more):
    tensor = {"name": "rounds", "datatype": "INT64", "shape": [], "data": [rounds]}
    return json.dumps({"inputs": [tensor], **more}).encode()


@contextlib.contextmanager
def connected(server, context=None):
    kind = http.client.HTTPSConnection if context else http.client.HTTPConnection
    settings = {"context": context} if context else {}
    with contextlib.closing(kind(server.addresses["http"], timeout=PATIENCE, **settings)) as made:
        yield made


def status(server, path, body=None, headers=None, context=None):
    with connected(server, context) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection.getresponse().status


@pytest.fixture(scope="module")
def server(serve):
    return serve("spin.onnx", "--http", "0", "--timeout", "3", "--max-waiting", "0")


def test_it_listens_only_where_it_was_asked_to(server):
    own = psutil.Process(server.process.pid).net_connections()
    listening = [f"{each.laddr.ip}:{each.laddr.port}" for each in own if each.status == "LISTEN"]
    assert listening == [server.addresses["http"]] and listening[0].startswith("127.0.0.1:")
    assert status(server, "/v2/repository/models/spin/load", b"{}") == 404


def test_onnx_files_are_served_without_jax(server):
    assert status(server, INFER, spin(1)) == 200
    assert not [
        m.path for m in psutil.Process(server.process.pid).memory_maps() if "jaxlib" in m.path
    ]


def test_a_token_and_tls_cover_both_protocols(serve, tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = "-addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(f"{command} {more}".split(), cwd=tmp_path, check=True, capture_output=True)
    arguments = (
        "spin.onnx --http 0 --grpc 0 --token-file token --tls cert key --ledger ledger.jsonl"
    )
    server = serve(*arguments.split(), folder=tmp_path)
    context = ssl.create_default_context(cafile=tmp_path / "cert")
    right, wrong = ({"authorization": f"Bearer {each}"} for each in (TOKEN, "é" + TOKEN))
    for path, body in (
        (INFER, spin(1)),
        ("/v2", None),
        ("/metrics", None),
        ("/v2/models/stats", None),
    ):
        found = [status(server, path, body, each, context) for each in (None, wrong, right)]
        assert found == [401, 401, 200]
    assert [status(server, p, context=context) for p in ("/health", "/v2/health/ready")] == [
        200
    ] * 2

    settings = {"ssl": True, "root_certificates": str(tmp_path / "cert")}
    with tritonclient.grpc.InferenceServerClient(server.addresses["grpc"], **settings) as client:
        rounds = tritonclient.grpc.InferInput("rounds", [], "INT64").set_data_from_numpy(
            np.array(0)
        )
        assert client.is_server_ready()
        assert client.infer("spin", [rounds], headers=right).as_numpy("y") == 1
        for call in (lambda: client.infer("spin", [rounds]), client.get_server_metadata):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
    server.close()
    served = [
        e
        for e in ifrt_profiling.load(tmp_path / "ledger.jsonl").requests()
        if "route" in e.custom_options
    ]
    assert len(served) == 2 and TOKEN not in (tmp_path / "ledger.jsonl").read_text()


def test_a_body_has_a_bound_also_once_it_is_unpacked(server):
    bomb = gzip.compress(b" " * (limits.MAX_BODY_BYTES + 1))
    assert status(server, INFER, bomb, {"Content-Encoding": "gzip"}) == 413
    assert status(server, INFER, bomb[:-9], {"Content-Encoding": "br"}) == 400
    assert status(server, INFER, b" " * (limits.MAX_BODY_BYTES + 1)) == 413


def test_large_bodies_share_a_bound_that_small_ones_are_outside():
    with limits.Server(limits.Settings()) as own:
        with own.holding() as first, own.holding() as second:
            first.add(limits.MAX_HELD_BYTES)
            second.add(2**19)
            with pytest.raises(ifrt.ResourceExhaustedError, match="try again later"):
                second.add(1)
        with own.holding() as later:
            later.add(limits.MAX_HELD_BYTES)


def test_a_silent_peer_and_a_full_queue_stall_nobody_and_a_hang_up_frees_the_device(server):
    with contextlib.ExitStack() as stack:
        silent, *running = (stack.enter_context(connected(server)) for _ in range(3))
        silent.request("POST", INFER, b"{", {"Content-Length": "100"})
        assert status(server, INFER, spin(1)) == 200
        for connection in running:
            connection.request("POST", INFER, spin(2**62))
        assert status(server, "/health") == 200
        assert status(server, INFER, spin(2**62)) == 429
        running[0].close()
        while status(server, INFER, spin(1)) == 429:
            pass
        assert [each.getresponse().status for each in (silent, running[1])] == [408, 504]


def test_sigterm_answers_what_it_has_and_closes_the_ledger(serve):
    server = serve("spin.onnx", "--http", "0", "--ledger", "ledger.jsonl")
    with connected(server) as connection:
        body = spin(1, id="last")
        connection.request("POST", INFER, body[:5], {"Content-Length": str(len(body))})
        assert status(server, "/health") == 200
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            while True:
                status(server, "/health")
        connection.send(body[5:])
        assert connection.getresponse().status == 200
    assert server.process.wait(PATIENCE) == 0
    loaded = ifrt_profiling.load(server.folder / "ledger.jsonl")
    assert loaded.request("last").outcome == "ok" and not loaded.gaps


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("--http 0", "name a model to serve"),
        ("spin.onnx", "add --http 8000"),
        ("spin.onnx --http 0 --host 0.0.0.0", "so it needs a token"),
        ("spin.onnx --http 0 --token-file errors", "at least 16"),
        ("spin.onnx --http 0 --tls errors errors", "in PEM"),
        ("spin.onnx --http {taken}", "choose another --host or --http"),
        ("spin.onnx --grpc {taken}", "choose another --host or --grpc"),
        ("spin.onnx spin=half.onnx --http 0", "two models are named spin"),
        ("a/b=spin.onnx --http 0", "cannot be named"),
        ("absent.onnx --http 0", "absent.onnx"),
    ],
)
def test_a_wrong_command_is_refused_in_one_line(server, line, saying, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    with socket.create_server(("127.0.0.1", 0)) as taken, contextlib.chdir(server.folder):
        arguments = shlex.split(line.format(taken=taken.getsockname()[1]))
        result = CliRunner().invoke(main, ["serve", *arguments], catch_exceptions=False)
    (message,) = result.output.splitlines()
    assert result.exit_code and saying in message
