"""SmolLM2-135M on an `Engine`, beside one request at a time and `jax.jit`."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks.harness import Row, interleave, ratio_row, timed
from benchmarks.llama_cpp_peer import REPOSITORY
from ifrt_py import serving
from ifrt_server.models import chat_checkpoint

SLOTS, CONTEXT, REQUESTS, ROUNDS = 8, 1024, 24, 3
TEXT = "The night train to the coast was late, because snow had closed one of the lines. " * 60

Generate: TypeAlias = Callable[[Sequence[int], int], list[int]]
Work: TypeAlias = Sequence[tuple[Sequence[int], int]]


def rows() -> Iterator[Row]:
    loaded, chance = chat_checkpoint.load(REPOSITORY), np.random.default_rng(0)
    text = loaded.tokenizer.encode([{"role": "user", "content": TEXT}])

    def mixed(prompts: tuple[int, int], replies: tuple[int, int]) -> Work:
        sizes = (chance.integers(*each, REQUESTS, endpoint=True) for each in (prompts, replies))
        return [(text[:prompt], int(reply)) for prompt, reply in zip(*sizes, strict=True)]

    long_replies, long_prompts = mixed((16, 64), (64, 192)), mixed((16, 128), (32, 160))
    parts = loaded.weights, loaded.model.prefill, loaded.model.step, loaded.model.cache
    sizes, fair = {"slots": SLOTS, "context": CONTEXT}, serving.FairShare()
    with (
        ifrt.get_client("cpu") as client,
        serving.Engine(client, *parts, sizes=sizes, fair=fair) as engine,
    ):
        tenants = itertools.cycle(["acme", "globex"])

        def generate(prompt: Sequence[int], count: int) -> list[int]:
            with ifrt.request("chat", tenant=next(tenants)):
                return list(engine.generate(prompt, count))

        yield against_one(generate, long_replies, "prompts 16-64, replies 64-192")
        yield against_one(generate, long_prompts, "prompts 16-128, replies 32-160")
        yield alone(loaded, generate, text[:32])
        yield longest_gap(engine, text)
        yield from books(client, generate, long_prompts)


def tokens_a_second(generate: Generate, work: Work, at_once: int) -> float:
    """Each client asks again as soon as it is answered. Prompts take time, and do not count."""
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        tokens = sum(map(len, pool.map(generate, *zip(*work, strict=True))))
    return tokens / (time.perf_counter() - began)


def rates(title: str, ours: Callable[[], float], peer: Callable[[], float], target: float) -> Row:
    found = interleave({"ours": ours, "peer": peer}, ROUNDS)
    return ratio_row(title, *found.values(), at_least=target, show="{:.0f}/s".format)


def against_one(generate: Generate, work: Work, name: str) -> Row:
    """One at a time, the rate does not depend on how many there are, so a few will do."""
    together = functools.partial(tokens_a_second, generate, work, SLOTS)
    apart = functools.partial(tokens_a_second, generate, work[::8], 1)
    return rates(f"{SLOTS} at once / one at a time; {name}", together, apart, 4)


def alone(loaded: chat_checkpoint.Checkpoint, generate: Generate, prompt: Sequence[int]) -> Row:
    """The loop has float32 weights, with which XLA is fastest."""
    model, length, count = loaded.model, 128, 32
    weights = jax.device_put(jax.tree.map(np.float32, loaded.weights))

    @functools.partial(jax.jit, donate_argnums=1)
    def advance(weights: Any, cache: Any, tokens: Any, start: Any) -> Any:
        logits, cache = model.prefill(weights, cache, tokens, start, len(tokens), length)
        return jnp.argmax(logits)[None], cache

    def bare() -> list[int]:
        shape = (model.layers, 1, model.groups, length, model.head_size)
        cache, tokens, made = {name: jnp.zeros(shape) for name in model.cache}, np.array(prompt), []
        for start in [0, *range(len(prompt), len(prompt) + count - 1)]:
            tokens, cache = advance(weights, cache, tokens, np.int32(start))
            made.append(int(np.asarray(tokens)[0]))
        return made

    assert bare() == generate(prompt, count)
    times = interleave(
        {"ours": timed(lambda: generate(prompt, count), 1), "jit": timed(bare, 1)}, 5
    )
    return ratio_row("one request / a bare jax.jit loop", *times.values(), at_most=1.0)


def longest_gap(engine: serving.Engine, text: Sequence[int]) -> Row:
    longest, usual = [], []
    for _ in range(5):
        with engine.generate(text[:32]) as stream:
            times = [time.perf_counter() for _ in itertools.islice(stream, 20)]
            usual.append(statistics.median(np.diff(times)))
            other, times = engine.generate(text[:1000], 1), times[-1:]
            while other.finish_reason is None:
                next(stream)
                times.append(time.perf_counter())
        longest.append(np.diff(times).max())
    return ratio_row("longest gap beside a 1,000-token prompt / a step", longest, usual, at_most=4)


def books(client: ifrt.Client, generate: Generate, work: Work) -> Iterator[Row]:
    every: list[ifrt.ExecutionRecord] = []
    with client.observe(every.extend), ifrt_profiling.Ledger(client) as ledger:
        began = time.monotonic_ns()
        tokens_a_second(generate, work, SLOTS)
        client.wait()
        wall = time.monotonic_ns() - began
    busy = sum({r.execution_id: r.run_ns + r.shared_ns for r in every}.values())
    billed = sum(request.device_ns for request in ledger.requests())
    measured = f"{billed / busy:.2%}; {billed / wall:.2%} of the wall time"
    yield Row("device time billed / busy time", measured, "98-100%", 0.98 <= billed / busy <= 1)
    tokens = sum(count for _, count in work)
    yield Row("records in the ledger", f"{len(ledger.records()):,} for {tokens:,} tokens")
