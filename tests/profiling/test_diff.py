"""`ifrt diff`, and the steps that a report finds within one ledger."""

import json
import random
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py
from benchmarks.simulation import KINDS, Regression, Service
from ifrt_profiling.analysis.view import View
from ifrt_profiling.report.figures import steps_of
from ifrt_profiling.store import schema
from ifrt_profiling.store.store import Store
from ledgers import EPOCH, MS, block, call, ifrt, run_as_shown, written

SERVICE = Service(requests=700, busy=0.35, spread=0.15)
TARGETS = {"executable": "classify", "op": "embed", "route": "/embed", "tenant": "initech"}


def trace_of(events):
    store = Store()
    store.add(list(events))
    return ifrt_profiling.Trace(store.finish())


def calls(count, run=lambda n: 1, gap=10, seed=0, **options):
    """Calls that never wait, whose runs vary by a tenth."""
    chance = random.Random(seed)
    for n in range(count):
        yield call(n + 1, f"req-{n}", gap * n, 0, run(n) * chance.uniform(0.9, 1.1), **options)


@pytest.fixture(scope="module")
def yesterday():
    return SERVICE.trace(0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    written(folder / "old.jsonl", calls(200))
    written(folder / "same.jsonl", calls(200, seed=1))
    written(folder / "new.jsonl", calls(200, lambda n: 3, seed=2))
    written(folder / "step.jsonl", calls(400, lambda n: 3 if n >= 300 else 1, seed=3))
    written(folder / "few.jsonl", calls(3, lambda n: 9))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_the_planted_cause_is_named_first(yesterday, kind):
    regression = Regression(kind, 2.2, TARGETS.get(kind, ""))
    found = ifrt_profiling.diff(yesterday, SERVICE.trace(1, regression))
    assert found.verdict == "worse" and regression.is_named_by(found.causes[0]), found
    is_other_work = kind in ("larger inputs", "more traffic", "mix", "failures")
    assert found.causes[0].is_same_work != is_other_work
    assert found.causes[0].text.startswith("The same work got slower") != is_other_work
    assert "no change" not in str(found)


@pytest.mark.parametrize("seed", range(2, 5))
def test_noise_is_no_change_and_has_no_step(yesterday, seed):
    today = SERVICE.trace(seed)
    found = ifrt_profiling.diff(yesterday, today)
    assert (found.verdict, found.causes) == ("no change", [])
    assert str(found).startswith("There is no change")
    assert steps_of(View(today._books()), "tenant").found == []


def test_an_op_is_not_blamed_for_being_the_largest(yesterday):
    found = ifrt_profiling.diff(yesterday, SERVICE.trace(1, Regression("route", 3, "/classify")))
    assert "op" not in [cause.kind for cause in found.causes]


def test_an_improvement_has_the_same_cause_the_other_way(yesterday):
    slow = SERVICE.trace(1, Regression("executable", 2.5, "rank"))
    found = ifrt_profiling.diff(slow, yesterday)
    assert (found.verdict, found.moves["latency"], found.moves["cost"]) == (
        "better",
        "fell",
        "fell",
    )
    assert (found.causes[0].name, found.causes[0].ns < 0) == ("rank", True)


def test_a_heavy_tenant_that_grows_or_is_new_changes_the_mix():
    def day(every, seed):
        for n, record in enumerate(calls(400, lambda n: 8 if n % every == 1 else 1, seed=seed)):
            record.custom_options["tenant"] = "bulk" if n % every == 1 else "acme"
            yield record

    for every in (20, 1):
        (cause,) = ifrt_profiling.diff(trace_of(day(every, 0)), trace_of(day(2, 1))).causes
        assert (cause.kind, cause.scope["tenant"], cause.is_same_work) == ("mix", "bulk", False)


def test_one_cold_start_is_no_change_and_neither_hides_nor_inflates_one():
    def day(run, first_ms):
        for n in range(1, 200):
            start = 10 * n + 3000 * (n > 1)
            yield call(n, n, start, 0, run, request=n)
            yield block(n, n, start, run + (first_ms if n == 1 else 1))

    cold, warm = trace_of(day(2, 2000)), trace_of(day(2, 1))
    found = ifrt_profiling.diff(warm, cold)
    assert found.verdict == "no change" and "1 request far slower" in found.notes[0]
    (cause,) = ifrt_profiling.diff(cold, trace_of(day(4, 1))).causes
    assert (cause.kind, cause.ns) == ("executable", 2 * MS)


def test_a_few_stalls_that_recur_are_a_change():
    today = trace_of(calls(300, lambda n: 100 if n % 60 == 30 else 1, gap=200, seed=1))
    found = ifrt_profiling.diff(trace_of(calls(300, gap=200)), today)
    assert (found.verdict, found.causes[0].name) == ("worse", "f")


def test_a_slowdown_at_the_end_of_a_side_is_not_lost_in_its_figures():
    today = trace_of(calls(1000, lambda n: 1.5 if n >= 950 else 1, seed=1))
    found = ifrt_profiling.diff(trace_of(calls(1000)), today)
    assert (found.verdict, found.after.requests) == ("worse", 50)
    assert "a step at 2027-01-15 08:00:09.500 UTC" in found.notes[0]


def test_no_change_among_few_requests_comes_with_a_warning():
    found = ifrt_profiling.diff(trace_of(calls(12)), trace_of(calls(12, seed=1)))
    assert found.verdict == "no change" and "only a large change would show" in str(found)


def test_more_clients_are_blamed_for_the_larger_batches_that_they_make():
    def day(size):
        for n in range(400):
            record = call(n + 1, n, 10 * (n // size), 0, (1 + size) / size)
            record.execution_id, record.batch_size = n // size + 1, size
            record.shared_ns, record.input_shapes = (1 + size) * MS - record.run_ns, ((size, 16),)
            yield record

    found = ifrt_profiling.diff(trace_of(day(1)), trace_of(day(8)))
    assert (found.moves["latency"], found.moves["cost"]) == ("rose", "fell")
    assert [cause.kind for cause in found.causes] == ["traffic"]


def test_longer_outputs_change_the_mix_though_the_host_works_for_each_token():
    def day(tokens):
        for n in range(1, 60):
            record = call(n, n, 1000 * n, 0, tokens, "step", request=n)
            record.counters = {"engine.steps": tokens, "engine.tokens": tokens}
            yield from (record, block(n, n, 1000 * n, 3 * tokens))

    (cause,) = ifrt_profiling.diff(trace_of(day(10)), trace_of(day(60))).causes
    assert (cause.kind, cause.ns) == ("mix", pytest.approx(150 * MS, rel=0.03))
    assert "It has 60.00 runs or tokens of step, not 10.00." in cause.text


def test_a_new_host_is_not_blamed_for_what_only_one_tenant_feels():
    def day(host, slowness):
        yield schema.Writer(1, host, 1)
        for n, record in enumerate(calls(300, lambda n: slowness if n % 3 == 0 else 1)):
            record.writer, record.custom_options["tenant"] = 1, f"t{n % 3}"
            yield record

    found = ifrt_profiling.diff(trace_of(day("pod-1", 1)), trace_of(day("pod-2", 3)))
    assert [(cause.kind, cause.scope["tenant"]) for cause in found.causes] == [("executable", "t0")]
    assert found.notes == ["After ran on another host: pod-2, not pod-1."]


def test_one_slow_host_among_several_is_named():
    def day(slowness):
        yield from (schema.Writer(n, f"node-{n}", 1) for n in (1, 2, 3))
        for n, record in enumerate(calls(300, lambda n: slowness if n % 3 == 2 else 1)):
            record.writer = 1 + n % 3
            yield record

    (cause,) = ifrt_profiling.diff(trace_of(day(1)), trace_of(day(2))).causes
    assert cause.scope == {"executable": "f", "host": "node-3"} and "host node-3" in cause.text


def test_a_short_incident_that_raises_p99_is_a_change_and_has_two_steps():
    today = trace_of(calls(1000, lambda n: 8 if 500 <= n < 540 else 1, seed=1))
    found = ifrt_profiling.diff(trace_of(calls(1000)), today)
    assert (found.verdict, found.causes[0].name) == ("worse", "f")
    steps = steps_of(View(today._books()), "tenant").found
    assert [(s.at_ns - EPOCH, s.change.verdict) for s in steps] == [
        (5000 * MS, "worse"),
        (5400 * MS, "better"),
    ]


def test_slowness_comes_before_the_deadlines_that_it_causes():
    def day(run):
        for n in range(1, 300):
            yield call(n, n, 10 * n, 0, run, request=n)
            is_late = run > 1 and n % 4 == 0
            yield block(n, n, 10 * n, run, *(["deadline", "TimeoutError: late"] * is_late))

    found = ifrt_profiling.diff(trace_of(day(1)), trace_of(day(5)))
    assert [cause.kind for cause in found.causes] == ["executable", "failures"]
    assert "More requests missed their deadline: 24.7%, not 0.0%." in str(found)


def test_the_figures_are_the_reports_and_the_status_says_if_it_got_worse(files):
    old, new = files / "old.jsonl", files / "new.jsonl"
    found = json.loads(ifrt("diff", old, new, "--json").stdout)
    for side, path in (("before", old), ("after", new)):
        (group,) = json.loads(ifrt("report", path, "--json").stdout)
        names = ("latency_p50_ns", "latency_p95_ns", "latency_p99_ns", "device_ns")
        assert [found[side][name] for name in names] == [group[name] for name in names]
    assert found["causes"][0]["ns"] == pytest.approx(2 * MS, rel=0.03)
    statuses = {
        (old, new): 0,
        (old, new, "--check"): 3,
        (old, new, "--check", "--tolerance", "250%"): 0,
        (new, old, "--check"): 0,
        (old, files / "same.jsonl", "--check"): 0,
        (old, files / "few.jsonl", "--check"): 1,
    }
    assert {words: ifrt("diff", *words).exit_code for words in statuses} == statuses
    said = ifrt("diff", old, files / "few.jsonl").stdout
    assert "too few" in said and "no change" not in said and "did not" not in said


def test_a_side_may_be_a_glob_and_a_period_is_compared_with_the_rest(files):
    assert "After: 200 requests" in ifrt("diff", files / "ol*", files / "n?w.jsonl").stdout
    step = files / "step.jsonl"
    for words in ([step], [step, step], [step, "--rest"]):
        found = json.loads(ifrt("diff", *words, "--since", "08:00:03", "--json").stdout)
        assert (found["before"]["requests"], found["after"]["requests"]) == (300, 100)
    assert "no change" in ifrt("diff", files / "old.jsonl", step, "--until", "08:00:02").stdout


def test_the_report_says_when_a_step_came_and_what_it_was(files):
    said = run_as_shown(f"ifrt report {files / 'step.jsonl'}")
    assert "At 2027-01-15 08:00:03.000 UTC it got worse. The same work got slower: f took" in said
    assert "Changes" not in run_as_shown(f"ifrt report {files / 'step.jsonl'} --since 0.9s")


def test_mistakes_get_one_line_that_says_what_to_do(files):
    old, new = files / "old.jsonl", files / "new.jsonl"
    cases = {
        "put each glob in quotes": [old, new, old],
        "--since 10m": [old],
        "no file matches": [old, files / "absent*"],
        "AFTER: ": [old, __file__],
        "BEFORE: there is no request since 2027-01-16": [old, new, "--since", "2027-01-16"],
        "choose a shorter one": [old, "--since", "1h"],
        "a percentage such as 10%": [old, new, "--tolerance", "0.1"],
    }
    for message, words in cases.items():
        result = ifrt("diff", *words)
        assert (result.exit_code in (1, 2), result.stderr.count("\n")) == (True, 1)
        assert message in result.stderr
    with pytest.raises(ifrt_py.InvalidArgumentError, match="load"):
        ifrt_profiling.diff(old, new)


def test_users_text_stays_text_in_the_terminal():
    days = (calls(50, lambda n, run=run: run, executable="a\nb\x1b[2J") for run in (1, 3))
    assert r"a\nb\x1b[2J took" in str(ifrt_profiling.diff(*map(trace_of, days)))


def test_old_files_can_be_compared():
    old = [
        Path(__file__).parent / "fixtures" / name for name in ("ledger-v1.jsonl", "trace-v2.json")
    ]
    assert json.loads(ifrt("diff", *old, "--json").stdout)["verdict"] == "too few"


_TIMES = st.sampled_from([0, 0.001, 1, 1, 50])
_REQUESTS = st.tuples(_TIMES, _TIMES, st.sampled_from(["", "f", "fg"]), st.sampled_from("ooofrd"))
_DAYS = st.lists(st.tuples(_REQUESTS, st.integers(1, 40)), min_size=1, max_size=3)


@hypothesis.settings(max_examples=40)
@hypothesis.given(_DAYS, _DAYS)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_two_ledgers_give_strict_json_and_none_differs_from_itself(first, second):
    def events(day):
        outcomes, now = {"o": "ok", "f": "failed", "r": "refused", "d": "deadline"}, 0
        requests = [request for request, count in day for _ in range(count)]
        for n, (gap, run, names, outcome) in enumerate(requests, 1):
            now += gap
            for k, name in enumerate(names):
                yield call(2 * n + k, n, now, 0, run, name, request=n)
            yield block(n, n, now, run, outcomes[outcome], route=names)

    before, after = trace_of(events(first)), trace_of(events(second))
    found = ifrt_profiling.diff(before, after)
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["verdict"] == found.verdict
    assert "nan" not in str(found).replace("tenant", "")
    assert ifrt_profiling.diff(before, before).verdict in ("no change", "too few")
    moments = [step.at_ns for step in steps_of(View(after._books()), "tenant").found]
    assert moments == sorted(set(moments) - {found.after.first_ns})
