"""Runs a service of tests/services under `ifrt record`, in a folder of the test's."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

IFRT = [sys.executable, "-P", "-m", "ifrt_cli"]


class Server:
    """`command` is a module and its arguments, with {} for the descriptor that it is to listen on.

    Attributes:
        planted: The service's line that ends in "# planted".
    """

    def __init__(self, folder, service, command):
        self.folder = folder
        source = Path(shutil.copy(Path(__file__).parent / "services" / service, folder / "app.py"))
        lines = source.read_text().splitlines()
        (self.planted,) = (f"app.py:{n}" for n, s in enumerate(lines, 1) if s.endswith("# planted"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port, number = listener.getsockname()[1], listener.fileno()
            program = [sys.executable, "-m", *command.format(number).split()]
            self._process = subprocess.Popen(
                [*IFRT, "record", "--tenant-header", "X-Org", "--", *program],
                cwd=folder,
                pass_fds=[number],
                stderr=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                text=True,
            )

    def get(self, path, key="usual", tenant="acme"):
        headers = {"X-Request-ID": key, "X-Org": tenant}
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{path}", headers=headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=300) as reply:
            assert reply.headers["x-request-id"] == key
            return json.load(reply)

    def ifrt(self, *args):
        done = subprocess.run([*IFRT, *args], cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.ExitStack() as at_last:
            at_last.callback(self._process.kill)
            self._process.terminate()
            self.errors = self._process.communicate(timeout=60)[1]
