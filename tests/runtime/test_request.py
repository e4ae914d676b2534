"""`ifrt.request`: one summary for a block, whatever ran inside it."""

import asyncio
import contextlib
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from gates import MATRIX, PATIENCE, Callback, Gate, keyed
from ifrt_profiling import Ledger
from ifrt_py import serving


@pytest.fixture
def exe(client):
    return client.compile(ifrt.Program.from_jax(lambda x: x @ x, MATRIX))


@pytest.fixture
def ledger(client):
    with Ledger(client) as ledger:
        yield ledger


def summaries(ledger):
    ledger.flush()
    return [(each.key, each.outcome, each.executions) for each in ledger.requests()]


def test_a_block_is_one_request_and_a_call_outside_is_its_own(exe, ledger):
    x = exe(MATRIX)
    with serving.Queue(exe) as queue, ifrt.request("block", tenant="acme") as request:
        exe(x), exe.execute([MATRIX]), exe.execute_for([ifrt.Request()], [x]).wait()
        queue.submit([x]).result()
    exe.execute([x], keyed("after"))
    assert summaries(ledger) == [(None, "ok", 1), ("block", "ok", 4), ("after", "ok", 1)]
    summary, records = ledger.request("block"), ledger.records("block")
    assert summary.custom_options == request.custom_options == records[0].custom_options
    assert summary.custom_options["tenant"] == "acme"
    assert len({record.id for record in records}) == 4
    assert 0 < summary.device_ns <= sum(record.run_ns for record in records)
    assert sum(ledger.explain("block").parts.values()) == summary.latency_ns


def test_threads_and_tasks_keep_their_executions_apart(exe, ledger):
    together = threading.Barrier(4)

    def in_thread(number):
        with ifrt.request(f"thread-{number}"):
            together.wait(PATIENCE)
            for _ in range(number):
                exe.execute([MATRIX]).wait()

    async def step():
        await asyncio.to_thread(exe, MATRIX)

    async def in_task(number):
        with ifrt.request(f"task-{number}"):
            await asyncio.gather(*(step() for _ in range(number)))

    async def main():
        threads = [asyncio.to_thread(in_thread, number) for number in range(4)]
        await asyncio.gather(*threads, *map(in_task, range(4)))

    asyncio.run(main())
    expected = [(f"{kind}-{n}", "ok", n) for kind in ("task", "thread") for n in range(4)]
    assert sorted(summaries(ledger)) == expected


def test_an_inner_block_is_a_request_of_its_own_with_the_outer_options(exe, ledger):
    with ifrt.request("outer", tenant="acme"):
        exe.execute([MATRIX]).wait()  # or its run could outlast the inner block, and count first
        with ifrt.request("inner"):
            exe(MATRIX), exe(MATRIX)
        exe.execute([MATRIX], keyed("a step with its own key"))
    assert summaries(ledger) == [("outer", "ok", 2), ("inner", "ok", 2)]
    assert ledger.request("inner").custom_options["tenant"] == "acme"
    why = ledger.explain("outer")
    assert 0 < why.parts["nested"] <= ledger.request("inner").latency_ns
    assert "That was inner (tenant acme) for " in str(why)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyError("k"), "failed"),
        (ifrt.InvalidArgumentError("bad"), "refused"),
        (ifrt.CompileError("bad"), "failed"),
        (ifrt.ResourceExhaustedError("no memory"), "failed"),
        (ifrt.DeadlineExceededError("late"), "deadline"),
        (TimeoutError("late"), "deadline"),
        (ifrt.CancelledError("gone"), "cancelled"),
        (asyncio.CancelledError("gone"), "cancelled"),
        (KeyboardInterrupt("stop"), "cancelled"),
    ],
    ids=repr,
)
def test_the_exception_that_leaves_a_block_is_its_outcome(exe, ledger, error, outcome):
    with pytest.raises(type(error)), ifrt.request("k"):
        exe.execute([MATRIX]).wait()
        raise error
    assert summaries(ledger) == [("k", outcome, 1)]
    assert ledger.request("k").error == f"{type(error).__name__}: {error}"


def test_a_failure_that_the_block_handles_is_not_its_outcome(client, ledger):
    callback = Callback(client)
    with ifrt.request("k"):
        with contextlib.suppress(ifrt.ExecutionError), ifrt.custom_options({"fail": True}):
            callback.exe.execute([MATRIX]).wait()
        callback.exe.execute([MATRIX]).wait()
    assert summaries(ledger) == [("k", "ok", 2)]
    assert [record.error is None for record in ledger.records("k")] == [False, True]


def test_a_call_with_bad_input_is_refused_and_still_has_no_record(exe, ledger):
    with pytest.raises(ifrt.InvalidArgumentError) as raised:
        exe.execute([MATRIX[:3]], keyed("flat"))
    with pytest.raises(ifrt.InvalidArgumentError), ifrt.custom_options({"profiling_key": "tree"}):
        exe(MATRIX, MATRIX)
    assert summaries(ledger) == [("flat", "refused", 0), ("tree", "refused", 0)]
    assert ledger.request("flat").error == f"InvalidArgumentError: {raised.value}"
    assert ledger.records() == []


@pytest.mark.parametrize(("returns", "outcome"), [(False, "deadline"), (True, "ok")])
def test_a_wait_that_times_out_is_the_outcome_unless_the_caller_returns(
    client, ledger, returns, outcome
):
    gate = Gate(client)
    result = gate.hold("k")
    with pytest.raises(ifrt.DeadlineExceededError):
        result.wait(timeout=0)
    assert ledger.request("k").outcome == "deadline"
    gate.open("k")
    assert summaries(ledger) == [("k", "deadline", 1)]
    if returns:
        result.wait()
    assert summaries(ledger) == [("k", outcome, 1)]


def test_a_reused_request_has_a_record_for_each_step_and_waits_once(exe, ledger):
    first, second = ifrt.Request(keyed("first")), ifrt.Request(keyed("second"), weight=3)
    for members in ([first], [first, second], [second, first]):
        exe.execute_for(members, [MATRIX]).wait()
    assert summaries(ledger) == [("first", "ok", 3), ("second", "ok", 2)]
    steps = ledger.records("first")
    assert steps[0].id == first.id
    assert len({record.id for record in ledger.records()}) == 5
    assert all(record.start_ns > steps[0].start_ns + steps[0].queue_ns for record in steps[1:])
    runs = sum(record.run_ns for record in ledger.records())
    assert sum(each.device_ns for each in ledger.requests()) <= runs


def test_a_request_cannot_be_entered_twice():
    with ifrt.request("k") as request:
        pass
    with pytest.raises(ifrt.FailedPreconditionError, match="entered before"), request:
        pass


def test_a_compile_is_billed_to_the_request_that_caused_it(client, ledger, tmp_path):
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path))
    for key in ("compiles", "loads"):
        with ifrt.request(key):
            exe = client.compile(ifrt.Program.from_jax(jnp.tanh, MATRIX), options)
            exe.execute([MATRIX]).wait()
    with ifrt.request("neither"):
        exe.execute([MATRIX]).wait()
    why = ledger.explain("compiles")
    assert next(iter(why.parts)) == "compile"
    assert why.request.compile_ns == why.parts["compile"]
    assert ("compiling tanh" in str(why), "The first run of tanh" in str(why)) == (True, True)
    loaded = str(ledger.explain("loads"))
    assert ("loading tanh" in loaded, "compiling tanh" in loaded) == (True, False)
    assert ledger.request("neither").compile_ns == 0


@pytest.mark.parametrize("queued", [False, True])
def test_a_new_bucket_is_billed_to_its_request_and_warmed(client, ledger, queued):
    padded = serving.Padded(["n"], np.float32)
    buckets = serving.Buckets(client, jnp.tanh, padded, sizes={"n": [4, 8]}, on_demand=True)
    with serving.Queue(buckets) as queue:
        for key in ("new", "known"):
            with ifrt.custom_options({"profiling_key": key}):
                x = np.ones(7, np.float32)
                queue.submit([x]).result() if queued else buckets(x)
    assert summaries(ledger) == [("new", "ok", 1), ("known", "ok", 1)]
    assert next(iter(ledger.explain("new").parts)) == "compile"
    assert ledger.request("new").compile_ns > 0 == ledger.request("known").compile_ns
    assert [record.first_run for record in ledger.records()] == [False, False]


@pytest.mark.parametrize("way", ["execute_for", "status"])
@pytest.mark.parametrize(("returns", "outcome"), [(False, "deadline"), (True, "ok")])
def test_any_wait_that_times_out_is_an_outcome(client, ledger, way, returns, outcome):
    gate = Gate(client)
    held = gate.hold("ahead")
    options = ifrt.ExecuteOptions(fill_status=True, custom_options={"profiling_key": "k"})
    if way == "status":
        wait = gate.exe.execute(held.outputs, options).status.result
    else:
        wait = gate.exe.execute_for([ifrt.Request(options)], held.outputs).wait
    with pytest.raises(TimeoutError):
        wait(0)
    gate.open("ahead")
    ledger.flush()
    if returns:
        wait()
    assert summaries(ledger)[1:] == [("k", outcome, 1)]
