import contextlib
import re
import signal
import subprocess
import sys

import onnx
import onnx.parser
import pytest

HEAD = '<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": 3]>'
MODELS = {
    "scale": "g (float[N, 3] x) => (float[N, 3] y, float[N, 3] z) { y = Add(x, x) z = Neg(x) }",
    "half": "g (float16[N] x) => (float16[N] y) { y = Identity(x) }",
    "join": "g (string[N] a, string[N] b) => (string[N] y) { y = StringConcat(a, b) }",
    "center": "g (float[N] x) => (float[N] y) { m = ReduceMean(x) y = Sub(x, m) }",
    "lookup": """g (int64[N] ids) => (float[N] y) <float[3] table = {10, 20, 30}>
        { y = Gather(table, ids) }""",
    "labels": """g (float[N, 2] x) => (seq(map(string, float)) y)
        { y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x) }""",
    # It runs until it is stopped, or for as many rounds as it is told.
    "spin": """g (int64 rounds) => (float y) <float start = {1}> {
        y = Loop<body = step (int64 i, bool go, float v) => (bool on, float w) {
            on = Identity(go)  w = Tanh(v)
        }>(rounds, "", start)
    }""",
}


class Served:
    """`ifrt serve` in a process of its own, with `addresses` such as {"http": "127.0.0.1:80"}."""

    def __init__(self, folder, *args):
        self.folder, self.addresses = folder, {}
        for name, text in MODELS.items():
            onnx.save(onnx.parser.parse_model(HEAD + text), folder / f"{name}.onnx")
        with (folder / "errors").open("w") as errors:
            command = [sys.executable, "-P", "-m", "ifrt_cli", "serve", *args]
            self.process = subprocess.Popen(
                command, cwd=folder, stdout=subprocess.PIPE, stderr=errors, text=True
            )
        for _ in range(sum(map(args.count, ("--http", "--grpc", "--socket")))):
            found = re.fullmatch(
                r"listening on (?:(\w{4})s?://)?(.*)\n", self.process.stdout.readline()
            )
            assert found, self.errors
            self.addresses[found[1] or "unix"] = found[2]

    @property
    def errors(self):
        return (self.folder / "errors").read_text()

    def kill(self):
        self.close = self.process.communicate
        self.process.kill()
        self.process.wait()

    def close(self):
        with contextlib.ExitStack() as at_last, self.process:
            at_last.callback(self.process.kill)
            self.process.send_signal(signal.SIGTERM)
            assert self.process.wait(60) == 0 and "Traceback" not in self.errors, self.errors


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts a server, in a folder with an ONNX file for each of `MODELS`."""
    with contextlib.ExitStack() as running:

        def start(*args, folder=None):
            served = Served(folder or tmp_path_factory.mktemp("served"), *args)
            return running.enter_context(contextlib.closing(served))

        yield start
