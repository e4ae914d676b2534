"""`--since`, `--until` and `--where`; the table of requests; and who was in a request's way."""

import csv
import json
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py
from benchmarks.simulation import Service
from ifrt_profiling.analysis import moments
from ifrt_profiling.store import schema
from ifrt_profiling.text import duration_text
from ledgers import EPOCH, MS, block, call, ifrt, written

MINUTE = 60_000 * MS


@pytest.mark.parametrize(
    ("minutes", "spellings"),
    [
        (50, ["10m", "10 min", "10M", " 10 minutes ago ", "-10m", "now-10m", "600s", "9m60s"]),
        (30, ["0.5h", ".5 hours", "8:30", "08:30:00.000", "08:30 UTC", "08:30z", "09:30+01:00"]),
        (30, ["2027-01-15 08:30", "2027-01-15T08:30:00Z", "2027-01-15 08:30:00.000 UTC"]),
        (30, ["2027-01-15 8:30", "2027-01-15 03:30 -0500", "1800001800", "1800001800000000000"]),
        (-480, ["2027-01-15"]),
        (120, ["10:00"]),
        (-540, ["23:00"]),
    ],
)
def test_a_time_can_be_spelled_in_many_ways(minutes, spellings):
    found = {text: moments.parse(text).within(EPOCH, EPOCH + 60 * MINUTE) for text in spellings}
    assert found == dict.fromkeys(spellings, EPOCH + minutes * MINUTE)


@pytest.mark.parametrize(
    "text", ["", "10", "10mo", "1,5h", "25:00", "01/02/2027", "2027-01-15+01:00", "9999-01-01"]
)
def test_a_time_that_is_unclear_is_refused(text):
    with pytest.raises(ifrt_py.InvalidArgumentError, match="write 10m"):
        moments.parse(text)


def test_a_time_of_day_that_comes_twice_is_refused_with_a_remedy_that_works():
    two_days = EPOCH, EPOCH + 48 * 60 * MINUTE
    with pytest.raises(ifrt_py.InvalidArgumentError, match="more than one day") as caught:
        moments.parse("09:00").within(*two_days)
    remedy = str(caught.value).split("'")[-2]
    assert moments.parse(remedy).within(*two_days) == EPOCH + 25 * 60 * MINUTE


def test_long_times_have_two_units_and_halves_round_up():
    seconds = {21462: "5 h 58 min", 119.4: "119 s", 119.5: "2 min 0 s", 3599.6: "1 h 0 min"}
    seconds |= {200_000: "2 d 8 h", 1.125: "1.13 s", 0.0009995: "1.00 ms", -0.25: "-250 ms"}
    assert {each: duration_text(round(each * 1e9)) for each in seconds} == seconds


@pytest.fixture
def ledger(tmp_path):
    events = [
        call(1, "early", 0, 0, 900, tenant="acme"),
        call(2, "both", 500, 400, 10, "embed", request=1),
        call(3, "both", 501, 409, 30, "rank", request=1),
        block(1, "both", 500, 445, tenant=7),
        call(4, "early", 2000, 0, 5, tenant="7"),
        block(2, "late", 3000, 1, "deadline", "TimeoutError: no"),
    ]
    return written(tmp_path / "ledger.jsonl", events)


def keys(ledger, *words):
    path = ledger.with_name("requests.csv")
    assert ifrt("report", ledger, "--requests-csv", path, *words).exit_code == 0
    with path.open(newline="") as file:
        return [row["key"] for row in csv.DictReader(file)]


def test_a_view_has_the_requests_that_began_in_it_and_have_its_values(ledger):
    views = {
        ("--since", "08:00:00.5", "--until", "08:00:02"): ["both"],
        ("--since", "1.5s"): ["early", "late"],
        ("--where", "executable=rank"): ["both"],
        ("--where", "tenant=7"): ["both"],
        ("--where", 'tenant="7"'): ["early"],
        ("--where", "tenant=(none)"): ["late"],
        ("--where", "outcome=failures"): ["late"],
        ("--where", "key=early", "--where", "tenant = acme"): ["early"],
    }
    assert {words: keys(ledger, *words) for words in views} == views


def test_explain_chooses_within_the_view_and_still_sees_a_blocker_outside_it(ledger):
    why = json.loads(ifrt("explain", ledger, "--since", "08:00:00.1", "--json").stdout)
    assert (why["key"], why["waited_behind"][0]["key"]) == ("both", "early")
    assert "after 900 ms" in ifrt("explain", ledger, "--key", "early", "--until", "08:00:01").stdout


def test_an_empty_or_impossible_view_says_why(ledger):
    cases = {
        "the files go from 2027-01-15 08:00:00.000 UTC": ["--since", "09:00"],
        "swap them": ["--since", "1s", "--until", "2s"],
        "cannot read 'soon' as a time": ["--until", "soon"],
        "no request has the option 'tennant'; choose from": ["--where", "tennant=acme"],
        "expected NAME=VALUE": ["--where", "acme"],
        "choose from ok,": ["--where", "outcome=late"],
        "the latest with it began at 2027-01-15 08:00:00.500": ["--key", "both", "--since", "1s"],
    }
    for command in ("report", "explain"):
        for message, words in cases.items():
            result = ifrt(command, ledger, *words)
            assert result.exit_code and message in result.stderr


def test_an_executable_has_only_its_own_part_of_a_requests_latency(ledger):
    groups = json.loads(ifrt("report", ledger, "--by", "executable", "--json").stdout)
    found = {each["value"]: each["latency_p99_ns"] / MS for each in groups}
    assert (found["embed"], found["rank"], found["f"]) == (410, 30, 900)


def test_the_table_of_requests_gives_the_reports_figures(tmp_path):
    events = Service(300).events(0)
    events.append(block(1 << 40, "=start", 0, 9000, tenant="acme", **{"ifrt.startup": True}))
    ledger, path = written(tmp_path / "l.jsonl", events), tmp_path / "requests.csv"
    groups = json.loads(ifrt("report", ledger, "--json", "--requests-csv", path).stdout)
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for group in groups:
        own = [row for row in rows if row["option.tenant"] == group["value"]]
        latencies = sorted(int(row["latency_ns"]) for row in own if row["is_counted"] == "True")
        assert latencies[math.ceil(0.99 * len(latencies)) - 1] == group["latency_p99_ns"]
        assert sum(int(row["device_ns"]) for row in own) == group["device_ns"]
        assert sum(row["outcome"] != "ok" for row in own) == group["errors"]
    assert rows[0]["key"] == "'=start"
    table = ifrt_profiling.to_table(ifrt_profiling.load(ledger).requests())
    parts = [column for name, column in table.items() if name.startswith("part.")]
    assert list(table) == list(rows[0]) and np.sum(parts, axis=0).tolist() == table["latency_ns"]


_RUNS = st.tuples(st.integers(0, 30), st.integers(0, 20), st.integers(0, 10), st.sampled_from("ab"))


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(_RUNS, min_size=1, max_size=6))
def test_a_wait_is_idle_while_nothing_runs_on_its_own_device(tmp_path_factory, runs):
    events = [call(n, n, *times) for n, (*times, _) in enumerate(runs, 1)]
    for event, run in zip(events, runs, strict=True):
        event.devices = (run[-1],)
    why = ifrt_profiling.load(written(tmp_path_factory.mktemp("idle") / "l", events)).explain(1)
    start, queue, _, device = runs[0]
    busy = {ms for s, q, r, on in runs if on == device for ms in range(s + q, s + q + r)}
    assert why.idle_ns == len(set(range(start, start + queue)) - busy) * MS
    assert ("nothing that was recorded ran on its device" in str(why)) == (why.idle_ns > 0)


def test_explain_names_the_worker_among_several(tmp_path):
    events = [schema.Writer(1, "node", 11), schema.Writer(2, "node", 12), call(1, "k", 0, 0, 1)]
    events[-1].writer = 2
    path = written(tmp_path / "l", events)
    assert "It was served by process 12 on node." in ifrt("explain", path).stdout
    assert keys(path, "--where", "worker=node:12") == ["k"]
