"""Reads a program in a process of its own first, as native code can crash on a damaged one."""

import contextlib
import os
import subprocess
import sys
from multiprocessing import connection
from pathlib import Path

from ifrt_py.core.errors import DataLossError, Error, code_of, error_from_code, message_of
from ifrt_py.core.program import Program
from ifrt_py.frontends.files import is_binary_program
from ifrt_py.runtime.client import get_client
from ifrt_py.system import files

IDLE_SECONDS = 5
"""After which a reader leaves, and takes the memory of its libraries with it."""

_PATIENCE_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 2**20
_FILE, _BYTES = b"file", b"bytes"

_idle: list["_Reader"] = []


def check(path: Path) -> None:
    """Refuses a file that ends or hangs the process that reads it."""
    if path.is_file() and is_binary_program(files.read_head(path)):
        with contextlib.closing(_Reader()) as reader:
            if reader.ask(_FILE, os.fsencode(path), path.stat().st_size) is None:
                raise DataLossError(
                    f"{path} is damaged: jaxlib crashes or hangs on it; export it again"
                )


def from_bytes(data: memoryview) -> Program:
    """`Program.from_bytes`, for bytes that must not end this process, whatever they are."""
    while True:
        try:
            reader, is_new = _idle.pop(), False
        except IndexError:
            reader, is_new = _Reader(), True
        if (answer := reader.ask(_BYTES, data, len(data))) is not None and not answer[0]:
            _idle.append(reader)
            return Program.from_bytes(answer[1] or data)
        reader.close()  # after an error too, as its memory may be damaged
        if answer is not None:
            raise error_from_code(answer[0].decode(), answer[1].decode())
        if is_new:  # an old one may only have left
            raise DataLossError(
                "the program is damaged: its reader crashes or hangs; export it again"
            )


class _Reader:
    """A process that reads programs, one at a time."""

    def __init__(self) -> None:
        self._pipe, theirs = connection.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                start_new_session=True,  # Ctrl-C must not pass for a crash
            )

    def ask(self, kind: bytes, data: bytes | memoryview, size: int) -> tuple[bytes, bytes] | None:
        """An error's code and message; or no code, and what `_read` gave; or None after a crash."""
        with contextlib.suppress(OSError, EOFError):
            self._pipe.send_bytes(kind)
            self._pipe.send_bytes(data)
            if self._pipe.poll(_PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND):
                return self._pipe.recv_bytes(), self._pipe.recv_bytes()
        return None

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.wait()


def _read(kind: bytes, data: bytes) -> bytes:
    """For StableHLO it gives the program written anew, so the asker never parses `data` itself."""
    if kind == _FILE:
        _ = Program.load(os.fsdecode(data)).text
        return b""
    program = Program.from_bytes(data)
    if program.payload.default_backend is None:
        return program.to_bytes()
    with contextlib.suppress(Error), get_client(program.payload.default_backend) as client:
        client.compile(program)  # ONNX is read in Python, and only this takes it to native code
    return b""


def _serve(pipe: connection.Connection) -> None:
    while pipe.poll(IDLE_SECONDS):
        kind, data = pipe.recv_bytes(), pipe.recv_bytes()
        try:
            code, answer = b"", _read(kind, data)
        except Exception as error:
            code = (code_of(error) if isinstance(error, Error) else DataLossError.code).encode()
            answer = message_of(error).encode(errors="backslashreplace")
        pipe.send_bytes(code)
        pipe.send_bytes(answer)


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _serve(connection.Connection(int(sys.argv[1])))
