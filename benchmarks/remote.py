"""The backend `remote`: what a call costs, and what several workers gain and risk."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx.parser
import psutil

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_remote
from benchmarks.harness import Row, duration, interleave, ratio_row, timed
from benchmarks.libraries import TOKENS
from benchmarks.onnx_backend import SETTLE_SECONDS, TINY
from benchmarks.onnx_peer import FILE, REPOSITORY
from examples.hub import model_folder
from ifrt_py.frontends.trial import IDLE_SECONDS

WORKERS, KILLED, IN_FLIGHT = 4, 100, 2
ECHO = """import socket, sys
peer = socket.socket(fileno=int(sys.argv[1]))
print(flush=True)
while data := peer.recv(4096):
    peer.sendall(data)"""
FEED = """import sys, numpy as np
ids = np.full((1, 16), 2000)
feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
"""
CLIENT = (
    FEED
    + """import ifrt_py as ifrt, ifrt_remote
client = ifrt.get_client("remote", address=sys.argv[1])
"""
)
BY_NAME = CLIENT + 'model = ifrt_remote.served_model(client, "minilm")\n'
WAIT = "\nprint(flush=True)\nsys.stdin.read()"
FORKS = f"""import os
ready, is_ready = os.pipe()
for _ in range({WORKERS}):
    if os.fork() == 0:
        os.write(is_ready, model.execute(feed).wait() and b".")
        os._exit(len(sys.stdin.read()))
    os.read(ready, 1)"""
HOLDERS = {
    "by name": BY_NAME + "model.execute(feed).wait()" + WAIT,
    "by name, preloaded": BY_NAME + FORKS + WAIT,
    "compiled by each": CLIENT
    + "model = client.compile(ifrt.Program.from_onnx(sys.argv[2]))\nmodel.execute(feed).wait()"
    + WAIT,
    "their own": FEED
    + "import onnxruntime\nmodel = onnxruntime.InferenceSession(sys.argv[2])\nmodel.run(None, feed)"
    + WAIT,
}
FLOOD = (
    BY_NAME
    + """import collections
with ifrt.custom_options({"tenant": "heavy"}):
    results = collections.deque(model.execute(feed) for _ in range(100))
    print(flush=True)
    while results.popleft().wait():
        results.append(model.execute(feed))"""
)
DOOMED = (
    BY_NAME
    + """held = client.put(np.random.rand(2**20))
own = client.compile(ifrt.Program.load(sys.argv[2])).bind(np.random.rand(2**16, 8).astype("f4"))
for number in range(4):
    with ifrt.request(f"{sys.argv[3]}-{number}"):
        results = [model.execute(feed) for _ in range(3)]
        results[0].wait()
        if number == 3:
            print(flush=True)
            sys.stdin.read()"""
)


def rows() -> Iterator[Row]:
    minilm = model_folder(REPOSITORY, [FILE]) / FILE
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(onnx.parser.parse_model(TINY), tiny := folder / "tiny.onnx")
        with (
            _server(folder, f"minilm={minilm}", tiny) as server,
            ifrt.get_client("remote", address=folder / "s") as client,
        ):
            yield from _tiny(ifrt_remote.served_model(client, "tiny"))
            yield _minilm(ifrt_remote.served_model(client, "minilm"), minilm)
            yield _flood(ifrt_remote.served_model(client, "minilm"), folder)
            yield from _killed(server, folder, tiny)
        yield from _memory(folder, minilm)


def _tiny(exe: ifrt.LoadedExecutable) -> Iterator[Row]:
    own, theirs = socket.socketpair()
    with own, theirs, _python(ECHO, theirs.fileno(), pass_fds=[theirs.fileno()]):
        x = np.ones((1, 8), np.float32)
        contenders = {
            "call": timed(lambda: np.asarray(exe.execute([x, x]).wait()[0]), 300),
            "echo": timed(lambda: (own.sendall(x.tobytes() * 2), own.recv(4096)), 300),
        }
        calls, echoes = interleave(contenders, 20).values()
    allowed = [3 * echo + 1e-4 for echo in echoes]
    yield ratio_row("a tiny call and its result / a bare echo", calls, echoes)
    yield ratio_row("the same / three echoes and 0.1 ms", calls, allowed, at_most=1)


def _minilm(remote: ifrt.LoadedExecutable, path: Path) -> Row:
    def settled(exe: ifrt.LoadedExecutable) -> float:
        time.sleep(SETTLE_SECONDS)
        return timed(lambda: np.asarray(exe.execute(TOKENS).wait()[0]), 50)()

    with ifrt.get_client("onnxruntime") as client:
        local = client.compile(ifrt.Program.from_onnx(path))
        times = interleave({"remote": lambda: settled(remote), "here": lambda: settled(local)}, 20)
    return ratio_row("MiniLM 1x16, remote / in the process", *times.values(), at_most=1.1)


def _flood(exe: ifrt.LoadedExecutable, folder: Path) -> Row:
    def latencies() -> list[float]:
        with ifrt.custom_options({"tenant": "light"}):
            call = timed(lambda: exe.execute(TOKENS).wait(), 1)
            return [time.sleep(0.01) or call() for _ in range(40)]

    alone, flooded = [], []
    for _ in range(8):
        alone += latencies()
        with _python(FLOOD, folder / "s"):
            flooded += latencies()
    records = ifrt_profiling.load(folder / "ledger.jsonl").records()
    heavy = [r for r in records if r.custom_options.get("tenant") == "heavy" and r.run_ns]
    runs = {r.execution_id: (r.run_ns + r.shared_ns) / 1e9 for r in heavy}
    own, theirs, run = (np.percentile(each, 99) for each in (alone, flooded, list(runs.values())))
    measured = f"{duration(theirs)}; alone {duration(own)}; an execution {duration(run)}"
    allowed = own + IN_FLIGHT * run
    work = "a light tenant's p99 under another worker's flood"
    return Row(work, measured, f"<= {duration(allowed)}", bool(theirs <= allowed))


def _killed(server: psutil.Process, folder: Path, tiny: Path) -> Iterator[Row]:
    usage = []
    for number in range(KILLED):
        with _python(DOOMED, folder / "s", tiny, f"doomed-{number}"):
            pass
        if number % 10 == 9:
            time.sleep(1)
            usage.append((server.memory_info().rss >> 20, server.num_fds(), server.num_threads()))
    (memory, files, threads), (later_memory, later_files, later_threads) = usage[1], usage[-1]
    measured = f"{memory} to {later_memory} MiB, {files} to {later_files} files"
    measured += f", {threads} to {later_threads} threads"
    is_flat = later_memory <= memory + 16 and later_files <= files and later_threads <= threads
    yield Row(
        f"the server, from the 20th killed worker to the {KILLED}th", measured, "flat", is_flat
    )
    requests = ifrt_profiling.load(folder / "ledger.jsonl").requests()
    ended = sum(str(request.key).startswith("doomed") for request in requests)
    measured = f"{ended} of {4 * KILLED}"
    yield Row("their requests that have an outcome", measured, "all", ended == 4 * KILLED)


def _memory(folder: Path, minilm: Path) -> Iterator[Row]:
    def in_all(kind: str) -> float:
        with contextlib.ExitStack() as running:
            processes = []
            if kind != "their own":
                models = [f"minilm={minilm}"] * kind.startswith("by name")
                processes.append(running.enter_context(_server(folder, *models)))
            for _ in range(1 if "preloaded" in kind else WORKERS):
                processes.append(
                    running.enter_context(_python(HOLDERS[kind], folder / "s", minilm))
                )
            time.sleep(IDLE_SECONDS + 1 if kind == "compiled by each" else 0)
            if "preloaded" in kind:
                processes += processes[-1].children()
            return sum(each.memory_full_info().pss for each in processes)

    sizes = interleave({kind: lambda kind=kind: in_all(kind) for kind in HOLDERS}, 3)
    for kind, target in (("by name", 0.5), ("by name, preloaded", 0.5), ("compiled by each", None)):
        work = f"a server and {WORKERS} workers, MiniLM {kind} / {WORKERS} sessions"
        show = lambda size: f"{size / 2**20:.0f} MiB"  # noqa: E731
        yield ratio_row(work, sizes[kind], sizes["their own"], at_most=target, show=show)


@contextlib.contextmanager
def _server(folder: Path, *models: object) -> Iterator[psutil.Process]:
    settings = ["--socket", folder / "s", "--ledger", folder / "ledger.jsonl"]
    with _running(["-m", "ifrt_cli", "serve", *models, *settings]) as process:
        yield process
        process.terminate()
        process.wait()


def _python(
    code: str, *args: object, **how: object
) -> contextlib.AbstractContextManager[psutil.Process]:
    return _running(["-c", code, *args], **how)


@contextlib.contextmanager
def _running(args: Sequence[object], **how: object) -> Iterator[psutil.Process]:
    """From its first line of output. It is killed at the end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *map(str, args)], **pipes, **how) as process:
        try:
            if not process.stdout.readline():
                raise RuntimeError(f"a process exited with {process.wait()}")
            yield psutil.Process(process.pid)
        finally:
            process.kill()
