import collections
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import hypothesis
import pytest

import ifrt_py as ifrt
from fork_server import ForkServer
from ifrt_py.backend.registry import backends

ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A background job ignores Ctrl-C, and one under nohup a hang-up. The processes to which tests send
# those signals would inherit that. They do not inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test that is marked `sampled`, all but every fifth are `long`."""
    counts = collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            if counts[item.path, item.originalname] % 5:
                item.add_marker("long")
            counts[item.path, item.originalname] += 1


@pytest.fixture
def client():
    """A client of the best local device, so that the same tests cover a GPU where there is one."""
    with ifrt.get_client() as client:
        yield client


@pytest.fixture
def own_registry():
    """Forgets the backends that a test registers."""
    with mock.patch.dict(backends._registered):
        yield


@pytest.fixture(scope="session")
def fork_server():
    with contextlib.closing(ForkServer()) as server:
        yield server


@pytest.fixture
def python(tmp_path, fork_server):
    """Runs code in a new process and returns its output. It must exit cleanly.

    The process has imported jax already, unless it is `fresh` or `env` has settings for jax.
    """

    def run(code, *, env=None, timeout=120, fresh=False):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code), encoding="utf-8")
        fresh = fresh or any(name.startswith(("JAX_", "PYTHON")) for name in env or ())
        inherited = os.environ.get("PYTHONPATH")  # first, as it may lead to the build under test
        paths = os.pathsep.join(filter(None, [inherited, str(ROOT), str(ROOT / "tests")]))
        env = {**os.environ, "PYTHONPATH": paths, **(env or {})}
        if fresh:
            command = [sys.executable, script]
            done = subprocess.run(
                command, capture_output=True, text=True, cwd=tmp_path, env=env, timeout=timeout
            )
            status, output, errors = done.returncode, done.stdout, done.stderr
        else:
            status, output, errors = fork_server.run(script, env, timeout)
        assert status == 0, output + errors
        return output

    return run
