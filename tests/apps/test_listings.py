import os
import subprocess
import sys
from pathlib import Path

import pytest

from ifrt_cli import COMMANDS
from ifrt_py.backend import Conformance, Gap
from ifrt_reference import ReferenceBackend
from own_backends import options_set, registered


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(ifrt_command, name):
    assert f"  {name} " in ifrt_command("--help")
    assert f"Usage: ifrt {name}" in ifrt_command(f"{name} --help")


def test_help_does_not_wait_for_jax(python):
    said = python(
        """
        import atexit, sys
        from ifrt_cli import main
        atexit.register(lambda: print("jax" in sys.modules))
        main(["--help"])
    """,
        fresh=True,
    )
    assert said.endswith("False\n")


def test_devices_shows_why_a_backend_is_broken_and_still_lists_the_rest(tmp_path):
    (tmp_path / "cracked.py").write_text("raise RuntimeError('no driver found')")
    (tmp_path / "cracked-1.dist-info").mkdir()
    (tmp_path / "cracked-1.dist-info/METADATA").write_text("Name: cracked\nVersion: 1")
    (tmp_path / "cracked-1.dist-info/entry_points.txt").write_text(
        "[ifrt_py.backends]\ncracked = cracked:Backend"
    )
    said = subprocess.check_output(
        [sys.executable, "-m", "ifrt_cli", "devices"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        text=True,
    )
    rows = {line.split()[0]: line for line in said.splitlines()}
    assert "RuntimeError: no driver found" in rows["cracked"]
    assert "reference:0" in rows["reference"]


def test_options_shows_the_values_that_a_file_gives(ifrt_command):
    Path("options.toml").write_bytes(b"\xef\xbb\xbf[Reference]\r\ntrap_nans = true\r\n")
    with options_set("reference", trap_nans=False):
        said = ifrt_command("options --file options.toml")
        listed = ifrt_command.json("options reference")
    assert "reference.trap_nans = true  (bool, default false" in said
    assert "iree.driver" in said
    assert listed["reference"]["log_ops"]["per_call"]


def test_a_wrong_option_in_a_file_is_one_line(ifrt_command):
    Path("options.toml").write_text("[reference]\ntrap_nan = true")
    assert "did you mean 'trap_nans'" in ifrt_command.error("options --file options.toml")


def test_inspect_shows_the_signature_and_counts_the_ops(ifrt_command):
    facts = ifrt_command.json("inspect model.mlir")
    assert [(x["shape"], x["dtype"]) for x in facts["inputs"]] == [([3], "float32")] * 2
    assert facts["ops"]["stablehlo.abs"] == 1
    assert facts["fingerprint"] in ifrt_command("inspect model.mlir")
    assert "stablehlo.negate" in ifrt_command("inspect model.mlir --text")


def test_conformance_has_a_status_and_a_command_that_repeats_each_failure(ifrt_command):
    class Stale(ReferenceBackend):
        name = "stale"
        conformance = Conformance(gaps=[Gap("neg", "not written yet")])

    with registered(Stale):
        assert "stale: 1 passed" in ifrt_command("conformance stale --quick --only abs")
        (test,) = ifrt_command.json("conformance stale --quick --only neg", status=1)["tests"]
        assert "CLOSED GAP" in ifrt_command(test["command"].removeprefix("ifrt "), status=1)
