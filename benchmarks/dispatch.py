"""The cost of a call, beside `jax.jit`."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import numpy as np

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks.harness import Row, interleave, memory_row, ratio_row, timed
from ifrt_py.extend.jax import thread_options

ROUNDS, CALLS, OBSERVED_CALLS = 100, 1000, 5000
OPTIONS = 'ExecuteOptions(custom_options={"profiling_key": "req-42", "tenant": "acme"})'


def increment(x: Any) -> Any:
    return x + 1


def multiply(x: Any, factor: Any) -> Any:
    return x * factor


def rows() -> Iterator[Row]:
    client = ifrt.get_client()
    host = np.ones(4, np.float32)
    x = client.put(host)
    names: dict[str, Any] = {"ifrt": ifrt, "ExecuteOptions": ifrt.ExecuteOptions, "host": host}
    names |= {"x": x, "state": [client.put(host)], "jit_state": [client.put(host)]}
    names["options"] = options = ifrt.ExecuteOptions(
        custom_options={"profiling_key": "req-42", "tenant": "acme"}
    )
    names["requests"] = [ifrt.Request(options)]
    names["exe"] = client.compile(ifrt.Program.from_jax(increment, x))
    names["step"] = client.compile(ifrt.Program.from_jax(increment, x, donate_argnums=0))
    names["scale"] = client.compile(ifrt.Program.from_jax(multiply, x, 2.0))
    names["jit"], names["jit_scale"] = jax.jit(increment), jax.jit(multiply)
    names["jit_step"] = jax.jit(increment, donate_argnums=0)

    def observed(observer: Callable[[ifrt.Client], Any]) -> Callable[[], float]:
        calls = timed("exe.execute([x], options)", OBSERVED_CALLS, names)

        def measure() -> float:
            with observer(client) as observing:
                began = time.perf_counter()
                calls()
                observing.flush()  # making the records is part of the cost
                return (time.perf_counter() - began) / OBSERVED_CALLS

        return measure

    def compare(work: str, ours: Any, peer: str, at_most: float | None = None) -> Row:
        ours = timed(ours, CALLS, names) if isinstance(ours, str) else ours
        times = interleave({"ours": ours, "peer": timed(peer, CALLS, names)}, ROUNDS)
        return ratio_row(work, times["ours"], times["peer"], at_most=at_most)

    yield compare("options reused", "exe.execute([x], options)", "jit(x)", 1.0)
    yield compare("new options on each call", f"exe.execute([x], {OPTIONS})", "jit(x)", 1.05)
    if hasattr(jax, "execution_options"):
        names["jax"], scope = jax, OPTIONS.replace("ExecuteOptions", "jax.execution_options")
        with _unwrapped_scopes():
            work, peer = "the same, against a new scope of JAX's", f"with {scope}: jit(x)"
            yield compare(work, f"exe.execute([x], {OPTIONS})", peer, 0.8)
    yield compare("a NumPy argument", "exe.execute([host], options)", "jit(host)", 1.0)
    yield compare("a Python scalar", "scale.execute([x, 2.0], options)", "jit_scale(x, 2.0)", 1.1)
    donating = "state[:] = step.execute(state, options).outputs"
    yield compare("donation", donating, "jit_state[:] = [jit_step(jit_state[0])]", 1.1)
    yield compare("as `exe(x)`", "exe(x, options=options)", "jit(x)", 1.1)
    yield compare("`execute_for`", "exe.execute_for(requests, [x])", "jit(x)", 1.5)
    with_request = "exe.execute_for([ifrt.Request(options)], [x])"
    yield compare("the same, with a new `Request` each time", with_request, "jit(x)", 1.5)
    yield compare("and wait", "exe.execute([x], options).wait()", "jit(x).block_until_ready()")
    with ifrt.custom_options({"region": "eu"}):
        yield compare("under ambient options", "exe.execute([x], options)", "jit(x)")
    yield compare("ledger on", observed(ifrt_profiling.Ledger), "jit(x)", 1.3)
    yield compare("an idle sampler", observed(ifrt_profiling.Sampler), "jit(x)", 1.3)
    yield from _bound_weights(client, names)
    yield _threads(names)
    yield from _growth(client)


def _unwrapped_scopes() -> Any:
    """`jax.execution_options` as it is without us, so that the peer does not pay for us."""
    variable = "jax._src.execution_options.execution_options_context_manager"
    return mock.patch(variable, thread_options())


def _bound_weights(client: ifrt.Client, names: dict[str, Any]) -> Iterator[Row]:
    def apply(params: Any, x: Any) -> Any:
        return sum(jax.tree.leaves(params), x)

    weights = {
        f"layer{n}": {"w": np.full(4, n, np.float32), "b": names["host"]} for n in range(100)
    }
    params = client.put(weights)
    model = client.compile(ifrt.Program.from_jax(apply, params, names["x"])).bind(params)
    names = {**names, "model": model, "params": params, "jit": jax.jit(apply)}
    names["raw"], names["flat"] = _raw_call(model), [*model.bound_arrays, names["x"]]
    calls = {"ours": "model.execute([x], options)", "jit": "jit(params, x)", "raw": "raw(flat)"}
    times = interleave({name: timed(call, 200, names) for name, call in calls.items()}, ROUNDS)
    yield ratio_row("200 bound weights and 1 argument", times["ours"], times["jit"], at_most=0.35)
    yield ratio_row("the same, jaxlib's unchecked call alone", times["raw"], times["jit"])


def _raw_call(exe: Any) -> Callable[[list[Any]], object]:
    """The floor: what any caller of jaxlib pays."""
    executable = exe._dispatcher.executable
    execute, handlers = executable.code.loaded.execute_sharded, executable._handlers
    return lambda args: execute(args, True, 1).consume_with_handlers(handlers)


def _threads(names: dict[str, Any]) -> Row:
    def rate(call: str) -> float:
        loop = timed(call, 500, names)
        began = time.perf_counter()
        list(threads.map(lambda _: loop(), range(8)))
        return 8 * 500 / (time.perf_counter() - began)

    calls = {"ours": "exe.execute([x], options)", "jit": "jit(x)"}
    with ThreadPoolExecutor(8) as threads:
        rates = interleave({name: functools.partial(rate, c) for name, c in calls.items()}, 30)
    work = "8 threads, calls a second"
    return ratio_row(work, rates["ours"], rates["jit"], at_least=1.0, show="{:,.0f}".format)


def _growth(client: ifrt.Client) -> Iterator[Row]:
    x = client.put(np.ones(4, np.float32))
    small = client.compile(ifrt.Program.from_jax(increment, x))

    def arguments(count: int) -> Callable[[], object]:
        args = [x] * (count * 2)
        exe = client.compile(ifrt.Program.from_jax(lambda *xs: xs[0] + xs[-1], *args))
        return lambda: exe.execute(args)

    def options(count: int) -> Callable[[], object]:
        values = {f"option{n}": n for n in range(count)}
        return lambda: small.execute([x], ifrt.ExecuteOptions(custom_options=values))

    def keys(count: int) -> Callable[[], object]:
        def record() -> object:
            with ifrt_profiling.Ledger(client) as ledger:
                for key in range(count * 40):
                    small.execute([x], ifrt.ExecuteOptions(custom_options={"profiling_key": key}))
            return ledger.summary(by="profiling_key")

        return record

    for make, calls in ((arguments, 200), (options, 500), (keys, 1)):
        few, many = make(25), make(250)
        times = interleave({"few": timed(few, calls), "many": timed(many, calls)}, 15)
        yield ratio_row(f"10x the {make.__name__}: time", times["many"], times["few"], at_most=11)
        yield memory_row(f"10x the {make.__name__}: Python's peak memory", many, few, at_most=11)
