"""`tools/gpu-check`, rehearsed on the CPU."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

import ifrt_xla

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ifrt_xla.has_probes(), reason="needs the extension"),
]


def check(folder, *args):
    command = [sys.executable, Path(__file__).parent.parent / "tools/gpu-check", folder, *args]
    status = subprocess.run(command, capture_output=True).returncode
    report = json.loads((folder / "gpu-check.json").read_text())
    assert status == (0 if report["ok"] else 1)
    assert report["ok"] == all(step["status"] == "passed" for step in report["steps"].values())
    return report["steps"]


def assert_sound(steps):
    """A busy machine may miss what is timed."""
    for name, step in steps.items():
        assert step["status"] in ("passed", *["missed"] * (name in ("speed", "times"))), step


@pytest.mark.long
def test_a_rehearsal_gives_every_result_and_ratio(tmp_path):
    names = ["attribution", "times", "speed", "jit", "memory", "sampler"]
    steps = check(tmp_path / "new", "--backend", "cpu", "--installed", "--steps", *names[::-1])
    assert_sound(steps)
    assert list(steps) == names
    assert [result["ratio"] > 0 for result in steps["speed"]["results"]] == [True] * 3


def test_a_failure_shows_in_the_status_and_does_not_stop_the_rest(tmp_path):
    steps = check(tmp_path, "--backend", "absent", "--installed", "--steps", "jit", "memory")
    assert [step["status"] for step in steps.values()] == ["failed"] * 2
    assert "absent" in steps["memory"]["output"]


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="run make test-cuda")
def test_it_builds_and_runs_whole_with_only_what_a_gpu_machine_has(tmp_path):
    steps = check(tmp_path, "--backend", "cpu")
    assert_sound(steps)
    assert len(steps) == 11
