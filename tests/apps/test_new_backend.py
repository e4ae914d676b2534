import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.long
def test_the_package_installs_and_passes_as_generated(ifrt_command):
    ifrt_command("new-backend My-NPU")
    site = str(Path("site").absolute())

    def python(*arguments, cwd="."):
        environment = {**os.environ, "PYTHONPATH": site}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("-m", "pip", "install", "--no-deps", "--target", site, "./ifrt-my-npu")
    assert "my-npu.log_products" in python("-m", "ifrt_cli", "options", "my-npu")
    assert "2 passed" in python("-m", "pytest", cwd="ifrt-my-npu")


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [("cpu", "taken"), ("../up", "a letter"), ("9lives", "a letter"), ("npu -d .", "not empty")],
)
def test_it_refuses_to_write_what_would_not_work(ifrt_command, arguments, saying):
    before = set(Path().iterdir())
    assert saying in ifrt_command.error(f"new-backend {arguments}")
    assert set(Path().iterdir()) == before
