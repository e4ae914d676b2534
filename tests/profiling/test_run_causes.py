"""Why runs were slow, whose compile a request waited for, and the samples that nobody asked for."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_profiling import Ledger, Sampler, Trace
from ifrt_profiling.collect import slowdowns
from ifrt_profiling.store import schema
from ifrt_profiling.store.store import Entry, Store
from ifrt_py import extend

MS = 10**6


def run(number, ms, length, name="model", **more):
    options = ifrt.CustomOptions({"profiling_key": number})
    shapes = ((512, 512), (1, length))
    times = number * 10**9, 0, 0, int(ms * MS)
    return ifrt.ExecutionRecord(
        number, number, name, 0, options, *times, input_shapes=shapes, **more
    )


def sampled(record):
    op = ifrt.Op("dot", "attend/dot", "cpu:0", record.start_ns, record.run_ns)
    return Entry(record, (op,))


def test_usual_is_for_the_same_shapes():
    runs = [run(n, 2, 16) for n in range(10)] + [run(n, 30, 256) for n in range(10, 16)]
    trace = Trace(map(sampled, [*runs, run(20, 20, 16), run(21, 90, 256), run(22, 60, 512)]))

    def causes(key):
        why = trace.explain(key)
        found = [(each.cause, each.ns // MS, each.usual_ns // MS) for each in why.run_causes]
        return found, [op.usual_ns // MS for op in why.slow_ops]

    assert causes(3) == ([], [])
    assert causes(12) == ([("larger inputs", 28, 2)], [])
    assert causes(20) == ([("slower than usual", 18, 2)], [2])
    assert causes(21) == ([("slower than usual", 60, 30), ("larger inputs", 28, 2)], [30])
    assert causes(22) == ([("larger inputs", 58, 2)], [])
    assert "model got [1, 512], not [1, 16], and took 60.0 ms" in str(trace.explain(22))
    assert "model took 20.0 ms, where 2.00 ms is usual for the same shapes" in str(
        trace.explain(20)
    )


@pytest.mark.parametrize(
    ("ms", "length", "expected"),
    [
        (110, 16, [("waiting for the GIL", 80)]),
        (200, 256, [("larger inputs", 90), ("waiting for the GIL", 80)]),
        (30, 16, []),  # as on a device, which runs on while the host waits
    ],
)
def test_a_run_that_waited_for_the_gil_names_who_held_it(ms, length, expected):
    def record(number, ms, length):
        times, shapes = (number * 10**9, 0, 0, ms * MS), ((1, length),)
        options = {"profiling_key": number}
        return schema.Record(
            number, number, "f", options, *times, request_id=number, input_shapes=shapes
        )

    times = {"waiting for the GIL": min(80, ms) * MS}
    look = schema.Look(9 * 10**9, ms * MS, times, "a.py:1", blocker_location="a.py:2", blocker_id=1)
    events = [*(record(n, 30, 16) for n in range(1, 9)), record(9, ms, length)]
    (store := Store()).add([*events, schema.Looks(9, (look,))])
    why = Trace(store.finish()).explain(9)
    assert [(each.cause, round(each.ns / MS)) for each in why.run_causes] == expected
    said = "It waited 80.0 ms for the GIL at a.py:1. Request 1 held the GIL at a.py:2."
    assert (said in str(why)) == bool(expected)


def test_inputs_are_not_larger_if_every_request_has_a_small_run_and_a_large():
    sizes = [(2, 16), (2, 16), (30, 256)]
    runs = [
        run(3 * n + i, *size, request_id=n + 1) for n in range(9) for i, size in enumerate(sizes)
    ]
    assert not Trace(map(Entry, runs)).explain(0).run_causes


def test_a_longer_output_is_a_cause_and_is_no_slowdown():
    def made(number, tokens):
        return run(number, 10 * tokens, 16, counters={"generate.tokens": tokens})

    runs = [made(number, 2 if number < 9 else 30) for number in range(12)]
    why = Trace(map(Entry, runs)).explain(10)
    assert [(each.cause, each.ns) for each in why.run_causes] == [("longer output", 280 * MS)]
    assert "model made 30 tokens, not 2, and took 300 ms, where 20.0 ms is usual" in str(why)
    (watch := slowdowns.Slowdowns()).note(runs)
    assert not watch.wanted


def test_a_few_runs_or_a_first_run_say_nothing_of_what_is_usual():
    few = [run(0, 2, 16), run(1, 2, 16), run(2, 50, 256)]
    assert not Trace(map(Entry, few)).explain(2).run_causes
    many = [run(0, 50, 16, first_run=True), *(run(n, 2, 16) for n in range(1, 9))]
    assert not Trace(map(Entry, many)).explain(0).run_causes


def test_a_slowdown_is_sampled_a_few_times_at_a_bounded_rate(monkeypatch):
    now, watch = [0.0], slowdowns.Slowdowns()
    monkeypatch.setattr(slowdowns.time, "monotonic", lambda: now[0])

    def taken(ms, count=20, length=16, name="model"):
        total = 0
        for number in range(count):
            total += watch.take(name)
            watch.note([run(number, ms, length, name)])
        return total

    assert taken(2) + taken(2, name="other") + taken(40, length=256) == 0
    assert taken(9, count=2) + taken(2) == 0  # a hiccup
    assert (taken(9, count=500), taken(2)) == (3, 3)
    assert taken(9, count=5, name="other") == 0
    now[0] += slowdowns.PAUSE_SECONDS
    assert (taken(9, count=5), taken(9, name="other"), taken(2)) == (0, 3, 0)
    now[0] += slowdowns.OWN_PAUSE_SECONDS
    assert taken(9) == 3


def test_a_sampler_has_the_ops_of_an_incident_that_nobody_marked():
    client = ifrt.get_client("reference")
    launcher = extend.ForeignLauncher(client.runtime, "model", client.devices)

    def serve(key, seconds, **options):
        def work(launch):
            with launch.op("attend"):
                time.sleep(seconds)
            launch.finish(None, ifrt.backend.Timing.of_duration(int(seconds * 1e9)))

        with ifrt.request(key, **options):
            launcher.call(work)
        sampler.flush()

    with client, Ledger(client) as ledger, Sampler(client) as sampler:
        for number, seconds in enumerate([0.001] * 10 + [0.1] * 3):
            serve(number, seconds)
        serve("opted out", 0.1, profile=False)
        for number, seconds in enumerate([0.1] * 4 + [0.001] * 8, 13):
            serve(number, seconds)
    assert sampler.trace().keys() == [13, 14, 15, 20, 21, 22]
    assert [op.source for op in ledger.explain(14).slow_ops] == ["attend"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_function_that_is_jitted_in_each_request_is_called_that(backend):
    def serve(key):
        with ifrt.request(key):
            ifrt.jit(lambda x: x + 1, client=client)(np.ones(key))

    with ifrt.get_client(backend) as client, Ledger(client) as ledger:
        serve(3), serve(3), serve(4)
    line = serve.__code__.co_firstlineno + 2
    for key in (3, 4):
        (cause,) = ledger.explain(key).compile_causes
        assert f"jitted anew, from a new function object (test_run_causes.py:{line})" in cause


def test_other_functions_and_eager_ops_are_first_calls(python):
    printed = python("""
        import jax, jax.numpy as jnp, ifrt_profiling, ifrt_py as ifrt
        with ifrt_profiling.instrument(), ifrt_profiling.Ledger() as ledger, ifrt.request(1):
            x = jax.jit(lambda: jnp.ones(3))()
            x = jax.jit(lambda x: x + 1)(x)
            jax.lax.sin(x), jax.lax.cos(x), x > x, x < x, x[1:], x.reshape(1, 3), x.reshape(3, 1)
        print(*ledger.explain(1).compile_causes, sep="\\n")
    """)
    assert "lambda: it was the first call seen" in printed and "anew" not in printed


def test_a_request_that_waited_for_a_compile_names_whose_it_was(monkeypatch):
    from ifrt_xla.jit import compiling

    is_compiling, is_waiting = threading.Event(), threading.Event()
    compiled, of_computation = compiling._compiled, compiling.Codes.of_computation

    def slowly(*args):
        is_compiling.set(), is_waiting.wait(PATIENCE)
        return compiled(*args)

    def arriving(*args, **kwargs):
        if is_compiling.is_set():
            is_waiting.set()
        return of_computation(*args, **kwargs)

    def embed(x):
        return jnp.tanh(x @ x.T)

    def serve(key, length):
        with ifrt.request(key, tenant=key.upper()):
            jitted(np.ones((length, 4))).block_until_ready()

    with ifrt.get_client("cpu") as client, Ledger(client) as ledger, ThreadPoolExecutor() as pool:
        jitted = ifrt.jit(embed, client=client)
        serve("warm", 2)
        monkeypatch.setattr(compiling, "_compiled", slowly)
        monkeypatch.setattr(compiling.Codes, "of_computation", arriving)
        first = pool.submit(serve, "first", 3)
        is_compiling.wait(PATIENCE), serve("second", 3), first.result()
    why, cause = ledger.explain("second"), "x was float32[3,4], not float32[2,4]"
    assert [each.key for each in why.compiled_by] == ["first"] and not why.request.compile_ns
    assert f"while first (tenant FIRST) compiled embed, because {cause}." in str(why)
    assert why.compile_causes == ledger.explain("first").compile_causes == [f"embed: {cause}"]
