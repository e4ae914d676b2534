"""A real model, beside `jax.jit` and ONNX Runtime."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks.harness import Row, interleave, ratio_row
from benchmarks.onnx_peer import onnx_embedder
from examples import minilm

# Shape, calls in a round, rounds, and the target against ONNX Runtime.
SHAPES = [((1, 16), 10, 40, 0.85), ((8, 128), 1, 25, 1.0)]
AUTOTUNE = ifrt.CompileOptions(compiler_options={"autotune": True})


def rows() -> Iterator[Row]:
    client = ifrt.get_client()
    params = client.put(minilm.load()[0])
    onnx, jit = onnx_embedder(), jax.jit(minilm.embed)
    options = ifrt.ExecuteOptions(custom_options={"profiling_key": "req-42", "tenant": "acme"})
    for shape, calls, rounds, target in SHAPES:
        ids = np.random.default_rng(0).integers(1000, 20_000, shape, np.int32)
        tokens = {"ids": ids, "mask": np.ones(shape, np.int32)}
        program = ifrt.Program.from_jax(minilm.embed, params, tokens)
        model, tuned = (client.compile(program, how).bind(params) for how in (None, AUTOTUNE))
        packed = client.compile(program).bind(params, pack=True)

        def ours(model: Any = model, tokens: Any = tokens) -> object:
            return model.execute([tokens["ids"], tokens["mask"]], options).wait()

        def with_ledger(ours: Any = ours, calls: int = calls) -> float:
            with ifrt_profiling.Ledger(client):
                return median_seconds(ours, calls)

        contenders: dict[str, Callable[[], object]] = {
            "packed": functools.partial(ours, packed),
            "jit": lambda tokens=tokens: jit(params, tokens).block_until_ready(),  # type: ignore[misc]
            "ours": ours,
            "tuned": functools.partial(ours, tuned),
            "onnx": functools.partial(onnx, tokens),
        }
        timers = {
            name: functools.partial(median_seconds, c, calls) for name, c in contenders.items()
        }
        times = interleave({"ledger": with_ledger, **timers}, rounds)
        name = "MiniLM {}x{}".format(*shape)
        yield ratio_row(f"{name}, against jax.jit", times["ours"], times["jit"], at_most=1.02)
        yield ratio_row(f"{name}, against ONNX Runtime", times["ours"], times["onnx"])
        yield ratio_row(f"{name} autotuned, against ONNX Runtime", times["tuned"], times["onnx"])
        yield ratio_row(f"{name} packed, against jax.jit", times["packed"], times["jit"])
        yield ratio_row(
            f"{name} packed, against ONNX Runtime", times["packed"], times["onnx"], at_most=target
        )
        yield ratio_row(
            f"{name}, ledger on against off", times["ledger"], times["ours"], at_most=1.01
        )
        yield _against_the_profiler(name, client, ours)
        yield _against_the_profiler(f"{name} packed", client, contenders["packed"])


def median_seconds(call: Callable[[], object], calls: int) -> float:
    time.sleep(0.06)  # ONNX Runtime's threads spin for a while, which would slow the next contender
    call()
    times = []
    for _ in range(calls):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _against_the_profiler(name: str, client: ifrt.Client, call: Callable[[], object]) -> Row:
    with ifrt_profiling.trace(client) as trace:
        for _ in range(20):
            call()
    errors = [
        abs(record.run_ns / (max(op.end_ns for op in ops) - ops[0].start_ns) - 1)
        for record, ops in trace.entries()
    ]
    measured = f"off by {statistics.median(errors):.2%}, at worst {max(errors):.2%}"
    return Row(
        f"{name}, run_ns against the profiler's span", measured, "<= 3%", max(errors) <= 0.03
    )
