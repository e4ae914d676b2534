"""The steps of `gpu-check`. Each runs in its own process, and writes its rows as it gets them."""

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from benchmarks.harness import Row, duration, interleave, ratio_row, timed
from examples import minilm
from ifrt_py import testing

TESTS = [f"tests/profiling/test_{name}.py" for name in ("trace", "ledger", "explain")]


def keyed(key: Any) -> ifrt.ExecuteOptions:
    return ifrt.ExecuteOptions(custom_options={"profiling_key": key})


def spin(x: Any, rounds: Any) -> Any:
    return jax.lax.fori_loop(0, rounds, jax.named_scope("step")(lambda _, v: jnp.tanh(v @ v)), x)


def matrix(client: ifrt.Client) -> Any:
    """So large that a product takes a tenth of a millisecond or more."""
    side = 128 if client.devices[0].platform == "cpu" else 2048
    return client.put(np.ones((side, side), np.float32))


def embedder(client: ifrt.Client, *shape: int) -> tuple[Any, Any, Callable[..., Any]]:
    """MiniLM's weights, some tokens, and a call that waits."""
    params = client.put(minilm.random_weights())
    tokens = client.put(dict.fromkeys(("ids", "mask"), np.ones(shape, np.int32)))
    exe = client.compile(ifrt.Program.from_jax(minilm.embed, params, tokens)).bind(params)
    flat = exe.flatten(tokens)
    exe.execute(flat).wait()
    return params, tokens, lambda options=None: exe.execute(flat, options).wait()


def rounds_in(ops: list[ifrt.Op]) -> int:
    """A product may be several kernels, and may take the `tanh` in, so this counts the rarest."""
    names = [op.name for op in ops if "step" in op.source]
    return min(map(names.count, names), default=0)


def attribution(client: ifrt.Client) -> Iterator[Row]:
    yield Row("the device", f"{client.devices[0].device_kind}, jax {jax.__version__}")
    yield Row("the C++ extensions", str(has := ifrt_xla.has_probes()), "True", has)
    x = client.put(np.ones((64, 64), np.float32))
    exe = client.compile(ifrt.Program.from_jax(spin, x, 1))
    with ifrt_profiling.trace(client) as trace, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: exe.execute([x, key % 7], keyed(key)).wait(), range(400)))
    wrong = sum(rounds_in(trace.ops(key)) != key % 7 for key in range(400))
    yield Row("8 threads, 400 keys", f"{wrong} with wrong ops", "none", not wrong)

    *_, embed = embedder(client, 1, 16)
    with ifrt_profiling.trace(client) as trace:
        embed(keyed("k"))
    ops = trace.ops("k")
    counts = [sum(op.source.startswith(f"layer{n}/") for op in ops) for n in range(6)]
    unsure = sum(op.kind == "ambiguous" for op in ops)
    measured = f"{len(ops)} ops, {counts} in the layers, {unsure} ambiguous"
    yield Row(
        "MiniLM's ops", measured, "alike", min(counts) > max(counts) / 2 and unsure <= len(ops) / 10
    )


def times(client: ifrt.Client) -> Iterator[Row]:
    x = matrix(client)
    fixed = client.compile(ifrt.Program.from_jax(lambda x: spin(x, 100), x))
    open_ended = client.compile(ifrt.Program.from_jax(spin, x, 1))
    calls = {
        "a fixed loop": lambda: fixed.execute([x]),
        "an open loop": lambda: open_ended.execute([x, 100]),
    }
    for work, call in calls.items():
        call().wait()
        with ifrt_profiling.trace(client) as trace:
            for _ in range(10):
                call().wait()
        spans = [max(op.end_ns for op in ops) - ops[0].start_ns for _, ops in trace.entries()]
        error = statistics.median(
            abs(r.run_ns / s - 1) for r, s in zip(trace.records(), spans, strict=True)
        )
        guessed = sum(record.estimated for record in trace.records())
        measured = f"off by {error:.1%} of {duration(spans[0] / 1e9)}, {guessed} estimated"
        yield Row(
            f"run_ns of {work} against the profiler's span",
            measured,
            "<= 5%",
            error <= 0.05 and not guessed,
            error,
        )

    short = client.compile(ifrt.Program.from_jax(lambda x: x @ x, x))
    short.execute([x]).wait()
    with ifrt_profiling.Ledger(client) as ledger:
        fixed.execute([x], keyed("long")), short.execute([x], keyed("short"))
    why = ledger.explain("short")
    is_right = next(iter(why.parts)) == "waiting" and why.waited_behind[0].key == "long"
    yield Row("a short call behind a long one", str(dict(why.parts)), "waiting", is_right)


def conformance(client: ifrt.Client, **how: Any) -> Iterator[Row]:
    report = testing.run(client.name, **(how or {"quick": True}))
    print(report)
    failed = report.with_status(testing.Status.FAILED)
    yield Row(
        "the conformance suite",
        f"{len(failed)} of {len(report.outcomes)} failed",
        "none",
        report.ok,
    )


def all_ops(client: ifrt.Client) -> Iterator[Row]:
    yield from conformance(client, only="*/float32/*")


def speed(client: ifrt.Client) -> Iterator[Row]:
    def observed(contender: Callable[[], float]) -> Callable[[], float]:
        def measure() -> float:
            with ifrt_profiling.Ledger(client) as ledger:
                began, seconds = time.perf_counter(), contender()
                middle = time.perf_counter()
                ledger.flush()  # making the records is part of the cost
                return seconds * (time.perf_counter() - began) / (middle - began)

        return measure

    x = client.put(np.ones(4, np.float32))
    names = {"x": x, "options": keyed("req-42"), "jit": jax.jit(lambda x: x + 1)}
    names["exe"] = client.compile(ifrt.Program.from_jax(lambda x: x + 1, x))
    ours = timed("exe.execute([x], options)", 2000, names)
    found = interleave(
        {"ours": ours, "ledger": observed(ours), "jit": timed("jit(x)", 2000, names)}, 25
    )
    yield ratio_row("a tiny call / jax.jit", found["ours"], found["jit"], at_most=1.0)
    yield ratio_row("the same with the ledger", found["ledger"], found["jit"], at_most=1.3)

    params, tokens, embed = embedder(client, 1, 16)
    jitted, calls = jax.jit(minilm.embed), 10 if client.devices[0].platform == "cpu" else 200
    peer = timed(lambda: jitted(params, tokens).block_until_ready(), calls)
    found = interleave({"ours": observed(timed(embed, calls)), "jit": peer}, 25)
    yield ratio_row("MiniLM with the ledger / jax.jit", *found.values(), at_most=1.02)


def jit(client: ifrt.Client) -> Iterator[Row]:
    x, ours, plain = matrix(client), ifrt.jit(spin, client=client), jax.jit(spin, static_argnums=1)
    ours(x, 1), plain(x, 3).block_until_ready()
    with ifrt_xla.instrument(client), ifrt_profiling.trace(client) as trace:
        for key, call in (("ifrt.jit", ours), ("instrumented", plain)):
            with ifrt.request(key):
                call(x, 3).block_until_ready()
    for key in ("ifrt.jit", "instrumented"):
        found, (record,) = rounds_in(trace.ops(key)), trace.records(key)
        may_guess = key == "instrumented" and client.devices[0].platform == "cpu"
        measured = f"{found} rounds, estimated: {record.estimated}"
        yield Row(key, measured, "3, measured", found == 3 and record.estimated == may_guess)


def memory(client: ifrt.Client) -> Iterator[Row]:
    device, weights = (
        client.local_devices[0],
        client.put(np.ones(2**26, np.float32)).block_until_ready(),
    )
    before, same, after = (
        client.memory_stats()[device],
        client.put(weights, copy=False),
        client.memory_stats()[device],
    )
    knows = (
        device.platform == "cpu"
        or before.get("bytes_limit", 0) > before.get("bytes_in_use", 0) >= weights.nbytes
    )
    yield Row("memory_stats", str(before), "known", knows)
    yield Row("put without a copy", str(after), "no growth", same is weights and after == before)
    if "bytes_limit" in before:
        huge = client.compile(
            ifrt.Program.from_jax(
                lambda x: jnp.tile(x, before["bytes_limit"] // weights.nbytes // 2 + 1), weights
            )
        )
        try:
            said = str([huge.execute([weights]).wait() for _ in range(2)] and "no error")
        except ifrt.ResourceExhaustedError as error:
            said = str(error)
        yield Row("running out of memory", said[-200:], "quotes them", "MiB in use" in said)


def sampler(client: ifrt.Client) -> Iterator[Row]:
    x = client.put(np.ones((64, 64), np.float32))
    exe = client.compile(ifrt.Program.from_jax(spin, x, 1))

    def call(key: int) -> None:
        with ifrt.request(key, profile=key % 20 == 0):
            exe.execute([x, 2]).wait()

    with ifrt_profiling.Sampler(client) as sampling, ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(200)))
    samples = sampling.trace()
    right = sum(rounds_in(samples.ops(key)) == 2 for key in range(0, 200, 20))
    measured = f"{right} right, {sampling.skipped} skipped"
    yield Row(
        "10 samples under traffic",
        measured,
        "each right or skipped",
        right + sampling.skipped == 10,
    )


def pytorch(client: ifrt.Client) -> Iterator[Row]:
    if importlib.util.find_spec("torch") is None:
        yield Row("PyTorch", "not installed, so not checked")
        return
    import torch

    device, side = ("cpu", 256) if client.devices[0].platform == "cpu" else ("cuda", 4096)
    wait = getattr(torch, device).synchronize
    long, short = (
        torch.nn.Sequential(*[torch.nn.Linear(side, side, device=device)] * n) for n in (40, 1)
    )
    x = torch.ones(side, side, device=device)
    with torch.no_grad(), ifrt_profiling.instrument(), ifrt_profiling.Ledger() as ledger:
        long(x), wait()
        began = time.perf_counter_ns()
        for key, module in (("long", long), ("short", short)):
            with ifrt.request(key):
                module(x)
        wait()
        wall_ns = time.perf_counter_ns() - began
        if device == "cuda":  # while the first two may still be on their way to the ledger
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = short(x)
            graph.replay()
            is_same = bool(torch.equal(captured, short(x)))
            yield Row("a graph that was captured meanwhile", str(is_same), "True", is_same)
    (first,), (second,) = ledger.records("long"), ledger.records("short")
    is_measured = not (first.estimated or second.estimated)
    yield Row("PyTorch's times are measured", str(is_measured), "True", is_measured)
    share, ratio = (first.run_ns + second.run_ns) / wall_ns, first.run_ns / second.run_ns
    yield Row(
        "their share of the time until all ended", f"{share:.2f}", ">= 0.8", 0.8 <= share <= 1
    )
    yield Row("40 layers against one behind them", f"{ratio:.1f}x", ">= 10x", ratio >= 10)


def tests(client: ifrt.Client) -> Iterator[Row]:
    import pytest

    status = pytest.main(
        ["-q", "--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath=tests", *TESTS]
    )
    yield Row("the profiler's tests", repr(status), "OK", not status)


if __name__ == "__main__":
    step, path = sys.argv[1:]
    with Path(path).open("w") as file:
        for row in globals()[step](ifrt.get_client()):
            fields = attrs.asdict(row) | {"met": None if row.met is None else bool(row.met)}
            print(json.dumps(fields), file=file, flush=True)
