"""`explain` and the bills, on planted incidents and on generated records."""

import enum
import json
import threading

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from click.testing import CliRunner

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, Gate, keyed
from ifrt_cli import main
from ifrt_profiling import Ledger, Sampler, Trace
from ifrt_profiling.store.store import Entry
from ifrt_py import backend

MS = 10**6


def ifrt_explain(*args):
    return CliRunner().invoke(main, ["explain", *map(str, args)])


def record(number, start, queue, run, key=None, devices=("cpu:0",), tenant=None, **more):
    options = {"profiling_key": number if key is None else key, "tenant": tenant or "t"}
    more = {"execution_id": number, "devices": devices, "dispatch_ns": 0, **more}
    return ifrt.ExecutionRecord(
        id=number,
        executable="f",
        launch_id=0,
        custom_options=ifrt.CustomOptions(options),
        start_ns=start,
        queue_ns=queue,
        run_ns=run,
        **more,
    )


def trace_of(*records):
    return Trace(map(Entry, records))


def test_a_blocker_is_named_live_from_the_file_and_by_the_command(client, tmp_path):
    gate, path = Gate(client), tmp_path / "ledger.jsonl"
    with Ledger(client, path=path) as ledger:
        gate.hold("blocker", tenant="bulk")
        with ifrt.request(42, tenant="acme"):
            result = gate.exe.execute([MATRIX])
            with pytest.raises(ifrt.DeadlineExceededError):
                result.wait(timeout=0.2)
            gate.open("blocker")
            result.wait()
        live = ledger.explain(42)
    assert next(iter(live.parts)) == "waiting"
    (blocker,) = live.waited_behind
    assert (blocker.key, blocker.custom_options["tenant"]) == ("blocker", "bulk")
    assert 190 * MS <= blocker.ns <= live.parts["waiting"] + live.parts["running"]
    assert str(live).startswith("Request 42 (tenant acme) succeeded after ")
    assert "It was behind blocker (tenant bulk) for " in str(live)

    loaded = ifrt_profiling.load(path)
    assert loaded.explain(42) == ledger.explain(42)
    assert loaded.requests() == ledger.requests()
    assert ifrt_explain(path, "--key", "42").stdout == f"{ledger.explain(42)}\n"
    said = json.loads(ifrt_explain(path, "--key", "42", "--json").stdout)
    assert (said["key"], said["outcome"], said["parts"]) == (42, "ok", loaded.explain(42).parts)
    assert said["waited_behind_by"]["tenant"][0]["value"] == "bulk"


def test_a_request_that_is_still_behind_a_blocker_is_waiting(client):
    gate = Gate(client)
    with Ledger(client) as ledger:
        gate.hold("blocker")
        with ifrt.request(42), pytest.raises(ifrt.DeadlineExceededError):
            gate.exe.execute([MATRIX]).wait(timeout=0.2)
        why = ledger.explain(42)
        gate.open("blocker")
    assert (next(iter(why.parts)), why.waited_behind[0].key) == ("waiting", "blocker")


def test_an_unknown_key_is_an_error_and_a_key_keeps_its_type(tmp_path):
    trace = trace_of(record(1, 1, 0, 5, key=42), record(2, 9, 0, 7, key="42"))
    trace.save(path := tmp_path / "trace.json")
    assert (trace.request(42).latency_ns, trace.request("42").latency_ns) == (5, 7)
    typed = [ifrt_explain(path, "--key", key, "--json").stdout for key in ("42", '"42"', "42 ")]
    assert [json.loads(each)["key"] for each in typed[:2]] == [42, "42"]
    assert json.loads(typed[2])["key"] in (42, "42")
    with pytest.raises(ifrt.NotFoundError, match="no request has the key 43"):
        trace.explain(43)
    assert ifrt_explain(path, "--key", "43").exit_code > 0


def test_holders_are_those_on_its_device_and_never_its_own_batch():
    trace = trace_of(
        record(1, 1, 0, 60 * MS, "long", tenant="a"),
        record(2, 1, 60 * MS, 20 * MS, "short", tenant="a"),
        record(3, 1, 0, 90 * MS, "elsewhere", devices=("cpu:1",)),
        *(
            record(n, 1, 80 * MS, 5 * MS, key, execution_id=6, batch_size=2, shared_ns=5 * MS)
            for n, key in ((4, "asked"), (5, "fellow"))
        ),
    )
    why = trace.explain("asked")
    assert why.parts == {"waiting": 80 * MS, "running": 10 * MS, "host": 0, "compile": 0}
    assert [(each.key, each.ns) for each in why.waited_behind] == [
        ("long", 60 * MS),
        ("short", 20 * MS),
    ]
    assert "By tenant, that is a for 80.0 ms." in str(why)
    assert why.request.device_ns == 5 * MS


def test_a_long_key_leaves_room_for_its_tenant():
    trace = trace_of(record(1, 1, 0, MS, "k" * 5000, tenant="bulk"), record(2, 1, MS, 9, "asked"))
    assert "k... (tenant bulk) for 1.00 ms" in str(trace.explain("asked"))


RUNS = st.lists(st.tuples(st.integers(1, 60), st.integers(0, 20), st.integers(0, 30)), min_size=1)


@hypothesis.given(RUNS)
def test_each_moment_is_split_evenly_and_billed_once(runs):
    records = [record(n + 1, *(1000 * ns for ns in run)) for n, run in enumerate(runs)]
    moments = np.arange(120)
    running = np.array([(moments >= s + q) & (moments < s + q + r) for s, q, r in runs])
    fair = 1000 * (running / np.maximum(running.sum(0), 1)).sum(1)
    busy, trace = 1000 * running.any(0).sum(), trace_of(*records)
    billed = [trace.request(each.key).device_ns for each in records]
    assert billed == pytest.approx(fair, abs=2)
    assert busy - 2 * len(runs) <= sum(billed) <= busy


@hypothesis.given(RUNS, st.integers(1, 4))
def test_parts_add_up_and_holders_fit_into_them(runs, requests):
    trace = trace_of(
        *(
            record(n + 1, *run, key=n % requests, request_id=n % requests + 1)
            for n, run in enumerate(runs)
        )
    )
    why = trace.explain(0)
    own = runs[::requests]
    assert why.request.latency_ns == max(map(sum, own)) - min(start for start, _, _ in own)
    assert sum(why.parts.values()) == why.request.latency_ns
    assert why.parts["running"] == len({t for s, q, r in own for t in range(s + q, s + q + r)})
    assert sum(each.ns for each in why.waited_behind) <= why.parts["waiting"] + why.parts["running"]
    assert 0 not in [each.key for each in why.waited_behind]


def test_threads_together_are_billed_no_more_than_the_time_that_passed(client, model):
    def work(tenant):
        for _ in range(10):
            model(None, rounds=50, tenant=tenant).wait()

    with Ledger(client) as ledger:
        threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    requests = ledger.requests()
    passed = max(each.start_ns + each.latency_ns for each in requests) - requests[0].start_ns
    assert len(requests) == 30
    assert 0 < sum(each.device_ns for each in requests) <= passed


def test_a_batchs_counter_counts_once_and_a_trace_gives_each_members_share():
    class Counting(backend.Executable):
        def run(self, args, launch):
            with launch.op("count"):
                launch.report("rows", 8)
            return args

    class Backend(backend.Backend):
        name = "counting"

        def compile(self, program, options):
            return Counting(program)

    with ifrt.Client(Backend) as client, ifrt_profiling.trace(client) as trace:
        exe = client.compile(ifrt.Program.from_jax(lambda x: x, MATRIX))
        exe.execute_for([ifrt.Request(keyed(n), weight=n) for n in (1, 3)], [MATRIX]).wait()
    small, large = trace.records()
    assert (small.counters, large.counters) == ({"rows": 2}, {"rows": 6})
    assert trace.ops(1) == trace.ops(3) != []
    assert (trace.request(1).device_ns, trace.request(3).device_ns) == (small.run_ns, large.run_ns)
    assert "in batches of up to 2" in str(trace.explain(1))


def test_the_op_that_was_slower_than_usual_is_named(client, model, tmp_path):
    with Ledger(client, path=tmp_path / "l.jsonl") as ledger, Sampler(client, rate=1) as sampler:
        for key, rounds in [*enumerate([2] * 5), ("slow", 2000)]:
            with ifrt.request(key):
                model(key, rounds).wait()
        model("unsampled", 2000, profile=False).wait()
        sampler.flush()
        live = ledger.explain("slow")
        assert ledger.explain("unsampled").slow_ops == []
    sampler.trace().save(tmp_path / "samples.json")
    loaded = ifrt_profiling.load(tmp_path / "l.jsonl", tmp_path / "samples.json").explain("slow")
    assert live.slow_ops == loaded.slow_ops
    assert "step" in live.slow_ops[0].source
    assert f"The op {live.slow_ops[0].source} (" in str(live)


@pytest.mark.parametrize("execution_id, blocker_ns", [(2, 800), (3, 300)], ids=["call", "ticket"])
def test_a_wait_shorter_than_the_launch_has_its_blocker(execution_id, blocker_ns):
    asked = record(2, 1, 300, MS, "asked", execution_id=execution_id, dispatch_ns=500)
    why = trace_of(record(1, 1, 0, blocker_ns, "blocker"), asked).explain("asked")
    assert why.parts == {"running": MS, "host": 500, "waiting": 300, "compile": 0}
    assert [(each.key, each.ns) for each in why.waited_behind] == [("blocker", 300)]


def test_a_sharded_run_that_is_held_up_by_one_device_is_waiting():
    times = (
        ifrt.DeviceTime("cpu:1", 1, 101 * MS, 100 * MS),
        ifrt.DeviceTime("cpu:0", 1 + 100 * MS, MS),
    )
    records = [
        record(1, 1, 0, 100 * MS, "blocker"),
        record(2, 1, 0, 101 * MS, "sharded", ("cpu:1", "cpu:0"), device_times=times),
    ]
    why = trace_of(*records).explain("sharded")
    assert (why.parts["waiting"], why.waited_behind[0].key) == (100 * MS, "blocker")
    bills = [trace_of(*records).request(each.key).device_ns for each in records]
    assert bills == pytest.approx([100 * MS, MS], abs=1)


def test_time_that_was_shared_while_running_is_not_told_as_waiting():
    trace = trace_of(
        record(1, 1, 0, 500 * MS, "beside"),
        record(2, 1, 0, 200 * MS, "ahead"),
        record(3, 1, 200 * MS, 200 * MS, "asked"),
    )
    why = trace.explain("asked")
    assert sum(each.waiting_ns for each in why.waited_behind) <= why.parts["waiting"]
    behind, shared = (
        next(line for line in str(why).splitlines() if opening in line)
        for opening in ("It was behind", "It shared the device with")
    )
    assert behind.endswith("beside (tenant t) for 109 ms and ahead (tenant t) for 90.9 ms.")
    assert shared.endswith("with beside (tenant t) for 120 ms.")


def test_with_no_key_the_slowest_request_is_explained(tmp_path):
    trace = trace_of(record(1, 1, 0, MS), record(2, 1, MS, 9 * MS, "slow"), record(3, 9, 0, MS))
    trace.save(tmp_path / "trace.json")
    assert trace.explain() == trace.explain("slow")
    assert ifrt_explain(tmp_path / "trace.json").stdout == f"{trace.explain('slow')}\n"
    with pytest.raises(ifrt.NotFoundError, match="no request was recorded"):
        trace_of().explain()


class Tier(enum.Enum):
    GOLD = "gold"


@pytest.mark.parametrize(
    "key", [np.int64(7), np.str_("k"), np.float32(0.5), np.True_, Tier.GOLD, [1, 2]], ids=repr
)
def test_a_key_is_found_as_it_was_given(client, model, key):
    with Ledger(client) as ledger, Sampler(client, rate=1) as sampler:
        with ifrt.request(key):
            model(key).wait()
        assert model.rounds(sampler.ops(key)) == 1
    for source in ledger, sampler.trace():
        assert source.request(key) == source.explain(key).request
        assert len(source.records(key)) == 1
    assert sampler.trace().compare(key, key).rows
    with pytest.raises(ifrt.InvalidArgumentError, match="should be a str"):
        ledger.request(object())
