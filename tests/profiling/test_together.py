"""Files that are read together: each process keeps its figures, and neighbours are named."""

import json
import shutil
from pathlib import Path

import attrs
import hypothesis
import hypothesis.strategies as st
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_profiling import report
from ifrt_profiling.store.ledger_file import LedgerFile
from ifrt_profiling.store.schema import Writer
from ifrt_profiling.store.store import Entry

MS = 10**6
FIXTURES = Path(__file__).parent / "fixtures"


def record(number, key, start, dispatch, queue, run, device="gpu:0", **more):
    options = ifrt.CustomOptions({"profiling_key": key, "tenant": "acme"})
    times = (ms * MS for ms in (start, dispatch, queue, run))
    return ifrt.ExecutionRecord(number, number, "f", 0, options, *times, devices=(device,), **more)


def written(path, number, records, host="one", devices=None):
    writer = Writer(number, host, 100 + number, devices=devices or {"gpu:0": "A", "gpu:1": "B"})
    path.unlink(missing_ok=True)
    file = LedgerFile(path, lambda: writer)
    file.append(records)
    file.close()
    return path


def as_version_2(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    kept = [line | {"ifrt_ledger": 2, "writer": 0} for line in lines if "event" not in line]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in kept))


def figures(trace, key):
    why = trace.explain(key)
    return why.request, why.parts, why.waited_behind, why.held_ns


RUN = st.tuples(
    *(st.integers(1, 40), st.integers(0, 3), st.integers(0, 20), st.integers(0, 30)),
    st.sampled_from(["gpu:0", "gpu:1"]),
)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(st.lists(RUN, min_size=1, max_size=4), min_size=2, max_size=3), st.booleans()
)
def test_reading_files_together_changes_no_requests_figures(tmp_path_factory, processes, is_old):
    folder, paths = tmp_path_factory.getbasetemp(), []
    for process, runs in enumerate(processes, 1):
        records = [record(n, f"{process}-{n}", *run) for n, run in enumerate(runs, 1)]
        paths.append(written(folder / f"worker-{process}.jsonl", process, records))
        if is_old:
            as_version_2(paths[-1])
    together = ifrt_profiling.load(*paths, paths[0])
    together.save(folder / "together.json")
    saved = ifrt_profiling.load(folder / "together.json")
    for alone in map(ifrt_profiling.load, paths):
        for key in alone.keys():  # noqa: SIM118 - a trace is no dict
            assert figures(alone, key) == figures(together, key) == figures(saved, key)
    cost = sum(ifrt_profiling.load(path).summary()["acme"].total_ns for path in paths)
    assert together.summary()["acme"].total_ns == cost


@pytest.mark.parametrize(
    ("host", "devices", "is_beside"),
    [
        ("one", {"gpu:0": "B", "gpu:1": "A"}, True),
        ("one", {"gpu:0": "A", "gpu:1": "B"}, False),
        ("two", {"gpu:0": "B", "gpu:1": "A"}, False),
    ],
    ids=["the same device under another label", "another device", "another host"],
)
def test_another_process_on_the_same_physical_device_ran_beside(tmp_path, host, devices, is_beside):
    own = written(tmp_path / "a", 1, [record(1, "asked", 1, 0, 50, 100)])
    other = written(tmp_path / "b", 2, [record(1, "rival", 1, 0, 0, 80, "gpu:1")], host, devices)
    why = ifrt_profiling.load(own, other).explain("asked")
    assert (why.waited_behind, why.request.device_ns) == ([], 100 * MS)
    assert [(each.key, each.ns) for each in why.ran_beside] == [("rival", 30 * MS)] * is_beside
    said = "It ran beside rival (tenant acme) of process 102 on one for 30.0 ms."
    assert (said in str(why)) == is_beside


@pytest.mark.slow
def test_the_page_keeps_waiting_sharing_and_other_processes_apart(page, tmp_path):
    runs = [("ahead", 1, 0, 0, 50), ("asked", 1, 0, 50, 100), ("fellow", 101, 0, 0, 20)]
    own = written(tmp_path / "a", 1, [record(n, *run) for n, run in enumerate(runs, 1)])
    other = written(tmp_path / "b", 2, [record(1, "rival", 1, 0, 0, 80)])
    report.write_html(ifrt_profiling.load(own, other), tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    rows = [
        page.locator(f"#{name} td").all_inner_texts() for name in ("behind", "shared", "beside")
    ]
    assert rows == [
        ["ahead", "acme", "50.0 ms"],
        ["fellow", "acme", "10.0 ms"],
        ["rival", "acme", "30.0 ms"],
    ]


def test_an_old_ledgers_rotated_files_are_one_writers(tmp_path):
    lines = (FIXTURES / "ledger-v2.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "l.1").write_text("".join(lines[:2]))
    (tmp_path / "l").write_text("".join(lines[2:]))
    whole = ifrt_profiling.load(FIXTURES / "ledger-v2.jsonl").explain("007")
    assert ifrt_profiling.load(tmp_path / "l", tmp_path / "l.1").explain("007") == whole
    shutil.move(tmp_path / "l.1", tmp_path / "replica")
    assert not ifrt_profiling.load(*tmp_path.iterdir()).explain("007").waited_behind


@pytest.mark.parametrize("order", [1, -1])
def test_a_sample_keeps_the_bill_that_its_ledger_gives_it(tmp_path, order):
    records = [record(1, "sampled", 1, 0, 0, 100), record(2, "other", 1, 0, 0, 100)]
    ops = (ifrt.Op("dot", "dot", "gpu:0", MS, MS),)
    ifrt_profiling.Trace([Entry(records[0], ops)]).save(tmp_path / "samples.json")
    paths = written(tmp_path / "l", 1, records), tmp_path / "samples.json"
    together = ifrt_profiling.load(*paths[::order])
    assert [each.device_ns for each in together.requests()] == [50 * MS] * 2
    assert (together.ops("sampled"), [each.pid for each in together.writers]) == ([*ops], [101])


@pytest.mark.parametrize("first_traced", [0, 1])
def test_traced_steps_of_a_stream_are_not_billed_beside_their_merged_record(tmp_path, first_traced):
    steps = [
        record(n, "stream", 10 * n, 0, 0, 10, request_id=7, counters={"engine.tokens": 1})
        for n in (1, 2, 3)
    ]
    counters = {"engine.tokens": 3, "engine.steps": 3}
    ledger = written(tmp_path / "l", 1, [attrs.evolve(steps[0], run_ns=30 * MS, counters=counters)])
    entries = [Entry(each, (ifrt.Op("dot", "dot", "gpu:0", each.start_ns, MS),)) for each in steps]
    ifrt_profiling.Trace(entries[first_traced:]).save(tmp_path / "trace.json")
    together = ifrt_profiling.load(tmp_path / "trace.json", ledger)
    assert figures(together, "stream") == figures(ifrt_profiling.load(ledger), "stream")
    assert len(together.ops("stream")) == 3 - first_traced


def test_the_report_says_how_many_processes_it_covers(tmp_path):
    hosts = enumerate(["one", "one", "two"], 1)
    paths = [written(tmp_path / f"w{n}", n, [record(1, n, 1, 0, 0, 1)], host) for n, host in hosts]
    assert "3 processes on 2 hosts" in report.overview_text(ifrt_profiling.load(*paths))
