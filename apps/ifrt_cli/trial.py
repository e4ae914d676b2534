"""Reads a binary program in a process of its own first, as jaxlib can crash on a damaged one."""

import contextlib
import subprocess
import sys
from pathlib import Path

from ifrt_py import DataLossError, Program
from ifrt_py.system import files

_PATIENCE_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 2**20


def check(path: Path) -> None:
    """Refuses a file that ends or hangs the process that reads it."""
    from ifrt_py.frontends.files import is_binary_program

    if not path.is_file() or not is_binary_program(files.read_head(path)):
        return
    seconds = _PATIENCE_SECONDS + path.stat().st_size / _SLOWEST_BYTES_A_SECOND
    with contextlib.suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-P", "-m", __name__, str(path)]
        if subprocess.run(command, capture_output=True, timeout=seconds).returncode >= 0:
            return
    raise DataLossError(f"{path} is damaged: jaxlib crashes or hangs on it; export it again")


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _ = Program.load(sys.argv[1]).text
