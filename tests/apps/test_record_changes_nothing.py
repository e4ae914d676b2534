"""A program does the same with and without `ifrt record`, and its work is in the ledgers."""

import contextlib
import http.client
import json
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ifrt_profiling
from gates import PATIENCE

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("record_cases.py")
EXPECTED = {name: facts for name, (_, facts) in runpy.run_path(SCRIPT)["CASES"].items()}
PREFIXES = {"plain": [], "recorded": [sys.executable, "-m", "ifrt_cli", "record", "--"]}


@contextlib.contextmanager
def started(folder, way, *arguments, **settings):
    (folder / way).mkdir(exist_ok=True)
    command = [*PREFIXES[way], sys.executable, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder / way, **pipes, **settings) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.long
def test_each_program_prints_and_ends_the_same(tmp_path):
    with started(tmp_path, "plain", SCRIPT) as one, started(tmp_path, "recorded", SCRIPT) as other:
        (plain, plain_errors), (recorded, errors) = (
            p.communicate(timeout=500) for p in (one, other)
        )
    assert json.loads(recorded) == json.loads(plain)
    assert errors.splitlines()[:-1] == plain_errors.splitlines()

    found = {}
    for name, (status, _) in json.loads(plain).items():
        loaded = ifrt_profiling.load(*(tmp_path / "recorded" / name).glob("ledger*"))
        facts = zip(
            (status, len(loaded.records()), loaded.gaps.unclosed), EXPECTED[name], strict=True
        )
        found[name] = tuple(None if wanted is None else fact for fact, wanted in facts)
    assert found == EXPECTED


SERVICE = """
import jax, numpy as np

double = jax.jit(lambda x: x * 2)
double(np.float32([0])).block_until_ready()  # with --preload, before the workers are forked

def app(environ, start_response):
    start_response("200 OK", [])
    return [str(np.asarray(double(np.float32([int(environ["QUERY_STRING"])])))).encode()]
"""


@pytest.mark.parametrize("way", PREFIXES)
def test_gunicorn_with_preload_answers_replaces_its_workers_and_stops(tmp_path, way):
    (tmp_path / "service.py").write_text(SERVICE)
    (tmp_path / "settings.py").write_text("control_socket_disable = True")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = ["-m", "gunicorn", "--preload", "--workers=2", "--max-requests=3"]
        arguments += [f"--bind=fd://{listener.fileno()}", f"--pythonpath={tmp_path}"]
        arguments += [f"--config={tmp_path}/settings.py", "service:app"]
        with started(tmp_path, way, *arguments, pass_fds=[listener.fileno()]) as server:
            for number in range(8):
                connection = http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE)
                with contextlib.closing(connection):
                    connection.request("GET", f"/?{number}")
                    assert connection.getresponse().read().decode() == f"[{2 * number}.]"
            server.terminate()
            errors = server.communicate(timeout=120)[1]
    # A worker that has just been forked has no handler yet, and gunicorn logs how it ended.
    problems = [line for line in errors.splitlines() if "[ERROR]" in line and "SIGTERM" not in line]
    assert (server.returncode, problems, "Traceback" in errors) == (0, [], False)
    loaded = ifrt_profiling.load(*(tmp_path / way).glob("ledger*"))
    assert (len(loaded.records()), bool(loaded.gaps)) == (9 if way == "recorded" else 0, False)
