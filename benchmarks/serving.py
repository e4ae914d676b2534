"""MiniLM behind a queue, buckets and batching, beside plain `jax.jit` and ONNX Runtime."""

import asyncio
import contextlib
import gc
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil  # type: ignore[import-untyped]

import ifrt_py as ifrt
from benchmarks.harness import Row, duration, interleave, ratio_row, timed
from benchmarks.onnx_peer import onnx_embedder
from examples import minilm
from ifrt_py import serving
from ifrt_server.openai.embedder import compile_buckets

CLIENTS = 32
SIZES = {"batch": (1, 2, 4, 8, 16), "length": (8, 16, 24)}
DEADLINE = 0.3
WORDS = "the old night train to the coast was late because snow had closed one line".split()  # noqa: SIM905

Tokens = dict[str, Any]


def rows() -> Iterator[Row]:
    params, tokenizer = minilm.load()
    chance = random.Random(0)
    sentences = [" ".join(chance.choices(WORDS, k=chance.randint(3, 21))) for _ in range(64)]
    requests = [tokenizer([sentence]) for sentence in sentences]
    with ifrt.get_client("cpu") as client:
        weights = client.put(params)
        buckets = compile_buckets(client, minilm.MODEL, weights, SIZES)
        short = tokenizer([" ".join(WORDS[:12])], 16)
        program = ifrt.Program.from_jax(minilm.embed, weights, short)
        bare = client.compile(program).bind(weights, pack=True)
        gc.freeze()  # as `ifrt serve` does
        with serving.Queue(buckets, batching=serving.Batching()) as queue:
            service = Service(queue, [buckets.flatten(tokens) for tokens in requests])
            yield from throughput(service, weights, requests)
            yield one_client(queue, bare, bare.flatten(short))
            yield from overload(service)
            yield stalls(service, lambda: buckets(tokenizer(sentences[:16])))
        yield loading(client, program)


class Service:
    """Load for a queue. Each request has a key of its own."""

    def __init__(self, queue: serving.Queue, requests: Sequence[list[Any]]) -> None:
        self._queue = queue
        self._requests = enumerate(itertools.cycle(requests))

    def submit(self, timeout: float | None = None) -> serving.Ticket:
        number, args = next(self._requests)
        options = ifrt.ExecuteOptions(custom_options={ifrt.PROFILING_KEY: number})
        return self._queue.submit(args, options, timeout)

    async def closed_loop(self, clients: int, count: int) -> float:
        """The answers a second, when each client asks again as soon as it is answered."""
        turns, began = iter(range(count)), time.perf_counter()

        async def client() -> None:
            for _ in turns:
                await self.submit()

        await asyncio.gather(*(client() for _ in range(clients)))
        return count / (time.perf_counter() - began)

    def open_loop(self, rate: float, seconds: float) -> float:
        """The answers a second, when requests with a deadline arrive at `rate` whatever happens."""
        began, sent, steady = time.perf_counter(), 0, []
        while (elapsed := time.perf_counter() - began) < seconds:
            for _ in range(due := int(elapsed * rate) - sent):
                with contextlib.suppress(ifrt.ResourceExhaustedError):
                    ticket = self.submit(DEADLINE)
                    # Those before meet an empty queue, and those after have no rivals behind.
                    if DEADLINE <= elapsed < seconds - DEADLINE:
                        steady.append(ticket)
            sent += due
            time.sleep(0.005)
        time.sleep(DEADLINE)
        return sum(map(is_answered, steady)) / (seconds - 2 * DEADLINE)


def is_answered(ticket: serving.Ticket) -> bool:
    try:
        return bool(ticket.result())
    except ifrt.DeadlineExceededError:
        return False


def per_second(rate: float) -> str:
    return f"{rate:.0f}/s"


def throughput(service: Service, weights: Any, requests: Sequence[Tokens]) -> Iterator[Row]:
    """The peers run in a bare loop, which spares them all cost of serving 32 clients."""
    jitted, onnx = jax.jit(minilm.embed), onnx_embedder()

    def padded_for_jit(tokens: Tokens) -> Any:
        padding = ((0, 0), (0, -tokens["ids"].shape[1] % 8))
        return np.asarray(jitted(weights, {k: np.pad(v, padding) for k, v in tokens.items()}))

    def one_at_a_time(embed: Callable[[Tokens], Any]) -> Callable[[], float]:
        seconds = timed(lambda: list(map(embed, requests)), 1)
        return lambda: len(requests) / seconds()

    contenders = {
        "ours": lambda: asyncio.run(service.closed_loop(CLIENTS, 512)),
        "jax.jit": one_at_a_time(padded_for_jit),
        "ONNX Runtime": one_at_a_time(onnx),
    }
    rates = interleave(contenders, 7)
    for peer, target in (("jax.jit", 2.3), ("ONNX Runtime", 1.5)):
        work = f"throughput, {CLIENTS} clients / {peer}"
        yield ratio_row(work, rates["ours"], rates[peer], at_least=target, show=per_second)


def one_client(queue: serving.Queue, bare: ifrt.LoadedExecutable, args: list[Any]) -> Row:
    options = ifrt.ExecuteOptions(custom_options={ifrt.PROFILING_KEY: "one"})
    contenders = {
        "ours": timed(lambda: queue.submit(args, options).result(), 2),
        "bare": timed(lambda: np.asarray(bare.execute(args, options).wait()[0]), 2),
    }
    times = interleave(contenders, 201)
    return ratio_row("one client / bare execute", times["ours"], times["bare"], at_most=1.1)


def overload(service: Service) -> Iterator[Row]:
    capacities, answered, memory = [], [], []
    for _ in range(5):
        capacities.append(asyncio.run(service.closed_loop(4 * CLIENTS, 768)))
        answered.append(service.open_loop(3 * capacities[-1], 2.5))
        memory.append(psutil.Process().memory_info().rss / 2**20)
    work = f"answered within {duration(DEADLINE)} at 3x capacity / capacity"
    yield ratio_row(work, answered, capacities, at_least=0.9, show=per_second)
    measured = f"{', '.join(f'{size:.0f}' for size in memory)} MiB"
    yield Row(
        "resident memory after each overload", measured, "flat", memory[-1] < memory[0] * 1.02
    )


def stalls(service: Service, compute: Callable[[], object]) -> Row:
    async def idle_beside_compute() -> None:
        stop = threading.Event()

        def keep_busy() -> None:
            while not stop.is_set():
                compute()

        asyncio.get_running_loop().call_later(0.6, stop.set)
        await asyncio.to_thread(keep_busy)

    contenders = {
        "ours": lambda: asyncio.run(longest_stall(service.closed_loop(CLIENTS, 384))),
        "idle": lambda: asyncio.run(longest_stall(idle_beside_compute())),
    }
    longest = interleave(contenders, 7)
    row = ratio_row("longest stall of the event loop / an idle loop", *longest.values(), at_most=2)
    met = bool(row.met) or statistics.median(longest["ours"]) <= 0.01
    return Row(row.work, row.measured, "<= 2x or 10 ms", met, row.ratio)


async def longest_stall(work: Coroutine[Any, Any, object]) -> float:
    """The most that a sleep of a millisecond overruns while `work` goes on."""
    task, longest = asyncio.create_task(work), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before - 0.001)
    await task
    return longest


def loading(client: ifrt.Client, program: ifrt.Program) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        client.compile(program).save(path := Path(folder) / "minilm.ifrt")
        contenders = {
            "load": timed(lambda: client.load(path, strict=True), 1),
            "compile": timed(lambda: client.compile(program), 1),
        }
        times = interleave(contenders, 7)
    return ratio_row("client.load / client.compile", times["load"], times["compile"], at_most=0.2)
