"""Plants causes in the requests of a small service, and sees whether `explain` names them."""

import asyncio
import collections
import contextlib
import functools
import gc
import inspect
import operator
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import onnx.parser
import onnxruntime

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks.harness import Row

INCIDENTS = 200
_SIDE, _ROWS = 256, 64
_MODEL = f"""<ir_version: 9, opset_import: ["": 20]>
layers (float[N, {_SIDE}] x, float[{_SIDE}, {_SIDE}] w) => (float[N, {_SIDE}] y) {{
    a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  y = Tanh(c)
}}"""
_HOG = "print(flush=True)\nwhile True: pass"


class Planted(NamedTuple):
    """What `explain` should name first. `culprit` is the function that has the line."""

    part: str
    cause: str
    culprit: Callable[..., object] | None = None
    blocker: str | None = None

    def is_named_by(self, why: ifrt_profiling.Explanation) -> bool:
        if next(iter(why.parts)) != self.part:
            return False
        if self.part == "running":
            return [each.cause for each in why.run_causes[:1]] == [self.cause]
        first = why.host_causes[0]
        is_placed = self.culprit is None or first.location == planted_line(self.culprit)
        return is_placed and (first.cause, first.blocker_key) == (self.cause, self.blocker)


def planted_line(function: Callable[..., object]) -> str:
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + n for n, line in enumerate(lines) if line.endswith("# planted\n"))
    return f"benchmarks/incidents.py:{number}"


# What goes wrong


def sleep(seconds: float) -> None:
    time.sleep(seconds)  # planted


def wait_for_lock(seconds: float) -> None:
    (lock := threading.Lock()).acquire()
    threading.Timer(seconds, lock.release).start()
    lock.acquire()  # planted


def read_socket(seconds: float) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        threading.Timer(seconds, theirs.send, [b"x"]).start()
        ours.recv(1)  # planted


def loop_in_python(seconds: float) -> None:
    end = time.thread_time() + seconds
    all(time.thread_time() < end for _ in iter(int, 1))  # planted


def backtrack(seconds: float, *first: Callable[[], object]) -> None:
    """One call into C, which holds the GIL throughout. No other thread runs from `first` on."""
    match = functools.partial(re.compile(r"(a+)+$").match, "a" * (20 + (seconds > 0.1)) + "!")
    list(map(operator.call, [*first, match]))  # planted


async def await_slowly(seconds: float) -> None:
    await asyncio.sleep(seconds)  # planted


@contextlib.contextmanager
def other_processes_on_every_core() -> Iterator[None]:
    count, command = 6 * len(os.sched_getaffinity(0)), [sys.executable, "-S", "-c", _HOG]
    with contextlib.ExitStack() as running:
        hogs = []
        for _ in range(count):
            hogs.append(running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            running.callback(hogs[-1].kill)
        for hog in hogs:
            hog.stdout.readline()  # type: ignore[union-attr]
        yield


class Service:
    """Each kind of incident is a method, which serves one request and says what it planted."""

    def __init__(self, seed: int = 0) -> None:
        self._chance = random.Random(seed)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        model = onnx.parser.parse_model(_MODEL).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, settings)
        self._weights = np.ones((_SIDE, _SIDE), np.float32)

    def run(self, x: Any = None) -> None:
        x = np.ones((_ROWS, _SIDE), np.float32) if x is None else x
        self._session.run(None, {"x": x, "w": self._weights})

    def usual(self, count: int) -> None:
        for _ in range(count):
            with ifrt.request("usual", route="/embed"):
                self.run()
            time.sleep(0.001)

    def kinds(self) -> dict[str, Callable[[str, float], Planted]]:
        return {
            "a sleep": self._in_handler(sleep, "blocked"),
            "a lock": self._in_handler(wait_for_lock, "blocked"),
            "a socket": self._in_handler(read_socket, "blocked"),
            "a Python loop": self._in_handler(loop_in_python, "computing"),
            "a regular expression": self._in_handler(backtrack, "computing"),
            "a line in a pool": self._in_pool,
            "a full collection": self._collection,
            "a busy thread": self._busy_thread,
            "a thread's call into C": self._thread_in_c,
            "a slow await": self._slow_await,
            "a blocked loop": self._blocked_loop,
            "no core for the handler": self._starved_handler,
            "no core for the model": self._starved_model,
            "larger inputs": self._larger_inputs,
        }

    def _serve(self, key: str, step: Callable[[], object]) -> None:
        """With `step` before or after the model."""
        with ifrt.request(key, route="/embed"):
            for each in self._chance.sample([self.run, step], 2):
                each()

    def _in_handler(self, slow: Callable[[float], None], cause: str) -> Callable[..., Planted]:
        def plant(key: str, seconds: float) -> Planted:
            self._serve(key, lambda: slow(seconds))
            return Planted("host", cause, slow)

        return plant

    def _in_pool(self, key: str, seconds: float) -> Planted:
        with ThreadPoolExecutor(1) as pool:
            self._serve(key, lambda: pool.submit(loop_in_python, seconds).result())
        return Planted("host", "computing", loop_in_python)

    def _collection(self, key: str, seconds: float) -> Planted:
        """The request only makes objects, and so sets the collector off by itself."""
        gc.disable()
        kept: list[Any] = [[] for _ in range(int(seconds * 1e7))]
        self._serve(key, lambda: (gc.enable(), kept.append([[] for _ in range(1000)])))
        return Planted("host", "garbage collection")

    def _busy_thread(self, key: str, seconds: float) -> Planted:
        """Each short wait gives the GIL away, and getting it back takes a whole turn."""
        with self._beside(key, lambda: loop_in_python(2 * seconds)) as blocker:
            self._serve(key, lambda: [time.sleep(1e-5) for _ in range(int(seconds / 0.005))])
        return Planted("host", "waiting for the GIL", loop_in_python, blocker)

    def _thread_in_c(self, key: str, seconds: float) -> Planted:
        """The request is woken just before the call begins, and then finds the GIL taken."""
        asked, told = threading.Event(), threading.Lock()
        told.acquire()
        with self._beside(key, lambda: (asked.wait(), backtrack(seconds, told.release))) as blocker:
            self._serve(key, lambda: (asked.set(), told.acquire()))
        return Planted("host", "waiting for the GIL", backtrack, blocker)

    @contextlib.contextmanager
    def _beside(self, key: str, work: Callable[[], object]) -> Iterator[str]:
        def other() -> None:
            with ifrt.request(f"beside {key}", route="/other"):
                work()

        (thread := threading.Thread(target=other)).start()
        yield f"beside {key}"
        thread.join()

    def _slow_await(self, key: str, seconds: float) -> Planted:
        async def short_ones() -> None:
            for _ in range(int(seconds / 0.008)):
                with ifrt.request("usual", route="/embed"):
                    self.run()
                await asyncio.sleep(0.005)

        self._on_loop(key, await_slowly(seconds), short_ones())
        return Planted("host", "awaiting", await_slowly)

    def _blocked_loop(self, key: str, seconds: float) -> Planted:
        slow = self._chance.choice([sleep, loop_in_python, backtrack])

        async def culprit() -> None:
            with ifrt.request(f"beside {key}", route="/other"):
                slow(seconds)

        self._on_loop(key, asyncio.sleep(0.001), culprit())
        return Planted("host", "blocked event loop", slow, f"beside {key}")

    def _on_loop(self, key: str, step: Any, other: Any) -> None:
        async def handler() -> None:
            with ifrt.request(key, route="/embed"):
                await step
                self.run()

        async def both() -> None:
            await asyncio.gather(handler(), other)

        asyncio.run(both())

    def _starved_handler(self, key: str, seconds: float) -> Planted:
        with other_processes_on_every_core():
            self._serve(key, lambda: loop_in_python(seconds / 2))
        return Planted("host", "waiting for a core")

    def _starved_model(self, key: str, seconds: float) -> Planted:
        inputs = {"x": np.ones((40 * _ROWS, _SIDE), np.float32), "w": self._weights}
        for _ in range(5):  # so that these shapes have a usual time
            self._session.run(None, inputs)
        with other_processes_on_every_core(), ifrt.request(key, route="/embed"):
            for _ in range(3):
                self._session.run(None, inputs)
        return Planted("running", "starved of CPU")

    def _larger_inputs(self, key: str, seconds: float) -> Planted:
        # Outside the request, as filling fresh memory can take longer than the run.
        x = np.ones((int(seconds * 1500) * _ROWS, _SIDE), np.float32)
        with ifrt.request(key, route="/embed"):
            self.run(x)
        return Planted("running", "larger inputs")


def rows() -> Iterator[Row]:
    chance, right, tried = random.Random(0), collections.Counter[str](), collections.Counter[str]()
    with ifrt_profiling.instrument(), ifrt_profiling.Ledger() as ledger:
        service = Service()
        service.usual(50)
        kinds = list(service.kinds().items())
        for number in range(INCIDENTS):
            name, plant = kinds[number % len(kinds)]
            service.usual(5)
            planted = plant(key := str(number), chance.uniform(0.04, 0.15))
            right[name] += (is_named := planted.is_named_by(why := ledger.explain(key)))
            tried[name] += 1
            if not is_named:
                print(f"{name} was not named:\n{why}\n", file=sys.stderr)
    work = f"the cause and its line are named first, of {INCIDENTS} incidents"
    measured = f"{right.total()}, of {len(kinds)} kinds"
    yield Row(work, measured, ">= 95%", right.total() >= 0.95 * INCIDENTS)
    for name, missed in (tried - right).items():
        yield Row(f"  missed: {name}", f"{missed} of {tried[name]}")
