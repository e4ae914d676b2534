"""`ifrt record` on web services that know nothing of it. tests/pytorch has one more."""

import json
import subprocess
import sys
import textwrap

import pytest

import ifrt_profiling
from recorded_servers import IFRT, Server

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", ["--workers 2 --preload", "--threads 4"])
def test_onnx_runtime_under_gunicorn_and_flask(tmp_path, how):
    command = f"gunicorn app:app --no-control-socket --bind fd://{{}} {how}"
    with Server(tmp_path, "flask_onnx.py", command) as server:
        for number in range(30):
            assert server.get("/spin/1", tenant=f"t{number % 2}")["mean"] == pytest.approx(
                0.76, 0.1
            )
        server.get("/spin/1?lookup=1", "slow")
    assert "Traceback" not in server.errors and "ran nothing" not in server.errors
    said = server.ifrt("explain")
    assert said.startswith("Request slow (tenant acme) succeeded")
    assert f" at {server.planted}, before spin." in said
    loaded = ifrt_profiling.load(*tmp_path.glob("ledger*"))
    assert {each.custom_options["route"] for each in loaded.requests()} == {"/spin/<int:rounds>"}
    costs = loaded.summary()
    assert {t: (each.count, each.total_ns > 0) for t, each in costs.items()} == {
        "t0": (15, True),
        "t1": (15, True),
        "acme": (1, True),
    }
    assert not loaded.gaps and all("jax" not in each.versions for each in loaded.writers)


@pytest.mark.long
def test_a_gevent_worker_that_is_forked_after_the_model_is_loaded_answers(tmp_path):
    command = "gunicorn app:app --no-control-socket --bind fd://{} -k gevent --preload"
    with Server(tmp_path, "flask_onnx.py", command) as server:
        for key in "ab":
            server.get("/spin/1?lookup=0.05", key)
    assert server.errors.count("under gevent, host time will have no causes") == 1
    loaded = ifrt_profiling.load(*tmp_path.glob("ledger*"))
    assert [each.executions for each in loaded.requests()] == [1, 1]


@pytest.mark.long
def test_a_model_that_turns_slow_has_its_ops_in_the_ledger(tmp_path):
    with Server(
        tmp_path, "flask_onnx.py", "gunicorn app:app --no-control-socket --bind fd://{}"
    ) as server:
        for rounds in [1] * 12 + [400] * 10:
            server.get(f"/spin/{rounds}", f"{rounds} rounds")
    loaded = ifrt_profiling.load(*tmp_path.glob("ledger*"))
    assert [op.kind for op in loaded.ops("400 rounds")].count("Tanh") == 3 * 400
    why = json.loads(server.ifrt("explain", "--key", "400 rounds", "--json"))
    assert "slower than usual" in [each["cause"] for each in why["run_causes"]]


def test_requests_that_run_nothing_are_told_of_at_once_and_once(tmp_path):
    code = """
        import sys, flask
        print("numpy" in sys.modules)
        (app := flask.Flask(__name__)).get("/")(lambda: "fine")
        for _ in range(3):
            app.test_client().get("/", buffered=True)
        input()
        for _ in range(10):
            app.test_client().get("/", buffered=True)
    """
    command = [*IFRT, "record", sys.executable, "-c", textwrap.dedent(code)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        assert "the first 3 requests of process" in process.stderr.readline()
        output, errors = process.communicate("\n", timeout=60)
    assert (output, errors.count("\n")) == ("False\n", 1)
    assert len(ifrt_profiling.load(tmp_path / "ledger.jsonl").requests()) == 13


def test_mistakes_are_refused_with_a_remedy(ifrt_command):
    assert "ifrt record -- python app.py" in ifrt_command.error("explain")
    assert "such as X-Tenant" in ifrt_command.error("record --tenant-header 'X-Org: acme' true")
