import gzip
import json
import math
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_profiling import report

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1, VERSION_2, VERSION_3 = ([f"ledger-v{n}.jsonl", f"trace-v{n}.json"] for n in (1, 2, 3))
WITH_WRITERS = ["ledger-v3-writers.jsonl", "trace-v3-writers.json"]
FILES = VERSION_1 + VERSION_2 + VERSION_3 + WITH_WRITERS


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_opens_whole(name):
    first, second = ifrt_profiling.load(FIXTURES / name).records()
    options = {"profiling_key": "007", "tenant": "請求", "items": [1, 2], "limit": float("inf")}
    start = 1_800_000_000_000_000_000
    assert first == ifrt.ExecutionRecord(
        1, 1, "embed", -3, ifrt.CustomOptions(options), start, 10, 20, 300, {"bytes": 4}
    )
    assert second == ifrt.ExecutionRecord(
        *(2, 3, "embed", 0, ifrt.CustomOptions(), start + 5, 1, 2, 30),
        error="ExecutionError: no",
        estimated=True,
        batch_size=2,
        shared_ns=70,
        device_times=(
            ifrt.DeviceTime("cpu:0", start + 8, 100, 60),
            ifrt.DeviceTime("cpu:1", start + 8, 100, 5),
        ),
        process_index=1,
    )


@pytest.mark.parametrize("names", [VERSION_2[:1], VERSION_2[1:], VERSION_2], ids=str)
def test_version_2_opens_whole(names):
    loaded = ifrt_profiling.load(*(FIXTURES / name for name in names))
    start, options = 1_800_000_000_000_000_000, {"profiling_key": "007", "tenant": "請求"}
    assert [attrs.astuple(each, recurse=False)[:9] for each in loaded.requests()] == [
        (options, start, 1000, 2, "deadline", "DeadlineExceededError: late", 250, 400, None),
        ({"profiling_key": 7}, start + 450, 152, 1, "ok", None, 100, 0, None),
        ({}, start + 2000, 5, 0, "refused", "InvalidArgumentError: no", 0, 0, None),
    ]
    parts = {"compile": 400, "running": 300, "host": 200, "waiting": 100}
    assert (loaded.request("007").executable, loaded.request("007").parts) == ("embed", parts)
    why = loaded.explain("007")
    assert why.parts == {"compile": 400, "running": 300, "host": 200, "waiting": 100}
    assert [(each.key, each.ns) for each in why.waited_behind] == [(7, 100)]
    assert [record.first_run for record in loaded.records()] == [False, True, False]


@pytest.mark.parametrize("names", [VERSION_3[:1], VERSION_3[1:], VERSION_3], ids=str)
def test_version_3_adds_what_the_files_lack(names):
    loaded = ifrt_profiling.load(*(FIXTURES / name for name in names))
    assert loaded.requests() == ifrt_profiling.load(FIXTURES / VERSION_2[0]).requests()
    assert loaded.gaps == ifrt_profiling.Gaps(
        removed_records=40, removed_requests=20, unwritten=3, unclosed=1
    )


@pytest.mark.parametrize("names", [WITH_WRITERS[:1], WITH_WRITERS[1:], WITH_WRITERS], ids=str)
def test_version_3_says_who_wrote_it_and_more_of_each_record(names):
    loaded = ifrt_profiling.load(*(FIXTURES / name for name in names))
    assert [(each.host, each.pid, each.devices) for each in loaded.writers] == [
        ("web-1", 41, {"gpu:0": "GPU-7f"}),
        ("web-1", 42, {"gpu:1": "GPU-7f"}),
    ]
    assert loaded.writers[0].versions == {"python": "3.11.9", "ifrt-py": "0.1.0", "jax": "0.10.2"}
    (record,), why = loaded.records("queued"), loaded.explain("queued")
    assert (record.input_shapes, record.held_ns, why.held_ns) == (((8, 128), ()), 60, 60)
    assert why.parts == {"running": 200, "waiting": 90, "host": 30, "compile": 0}
    assert [(each.key, each.ns) for each in why.ran_beside] == [("neighbour", 50)]
    assert math.isnan(why.request.custom_options["limit"])
    stopped = loaded.request("stopped")
    assert (stopped.outcome, stopped.error) == ("cancelled", "Stopped: no file \udcff")


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("DeadlineExceededError", "deadline"),
        ("CancelledError", "cancelled"),
        ("KeyError", "failed"),
    ],
)
def test_an_old_record_gets_its_outcome_from_its_errors_class(error, outcome, tmp_path):
    text = (FIXTURES / VERSION_1[0]).read_text().replace("ExecutionError", error)
    (tmp_path / "old").write_text(text)
    assert [each.outcome for each in ifrt_profiling.load(tmp_path / "old").requests()] == [
        "ok",
        outcome,
    ]


def test_a_request_in_a_ledger_and_a_trace_counts_once_with_its_ops():
    for names in (VERSION_1, VERSION_1[::-1]):
        merged = ifrt_profiling.load(*(FIXTURES / name for name in names))
        assert len(merged.records()) == 2
        start = 1_800_000_000_000_000_040
        assert merged.ops("007") == [
            ifrt.Op("fusion.1", "layer/dot", "cpu:0", start, 200, 150, "model.py:7", "fusion")
        ]


VARIATIONS = {
    "BOM and CRLF": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("name", FILES)
def test_ordinary_variations_read_the_same(name, variation, tmp_path):
    (tmp_path / "copy").write_bytes(VARIATIONS[variation]((FIXTURES / name).read_text()))
    loaded = ifrt_profiling.load(tmp_path / "copy")
    assert (loaded.entries(), loaded.dropped) == (ifrt_profiling.load(FIXTURES / name).entries(), 0)
    assert loaded.requests() == ifrt_profiling.load(FIXTURES / name).requests()


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"a,b\n1,2\n", ifrt.InvalidArgumentError, "is not a ledger or a trace"),
        (b'{"a": 1}', ifrt.InvalidArgumentError, "is not a ledger or a trace"),
        (bytes(range(256)), ifrt.InvalidArgumentError, "is not a ledger or a trace"),
        (
            b'{"traceEvents": [{"ph": "X"}]}',
            ifrt.InvalidArgumentError,
            "is not a ledger or a trace",
        ),
        (b'{"traceEvents": [{"ph": "X"', ifrt.DataLossError, "cut short"),
        (b"\x1f\x8b\x08", ifrt.DataLossError, "damaged"),
        (b'{"ifrt_ledger": 4}', ifrt.InvalidArgumentError, "version 4.*upgrade"),
        (
            b'{"traceEvents": [], "metadata": {"ifrt_trace": {"version": 4}}}',
            ifrt.InvalidArgumentError,
            "upgrade",
        ),
    ],
)
def test_another_kind_of_file_is_named_as_such(content, error, message, tmp_path):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(error, match=f"other .*{message}"):
        ifrt_profiling.load(tmp_path / "other")


def places(value, path=()):
    yield path
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for step, child in children:
        yield from places(child, (*path, step))


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.text(max_size=3)
    | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("float"), inner),
    max_leaves=3,
)


@pytest.mark.long
@settings(max_examples=500)
@given(st.sampled_from(FILES), st.integers(1), JUNK)
def test_any_changed_value_gives_a_report_or_one_of_our_errors(
    tmp_path_factory, name, choice, junk
):
    text = (FIXTURES / name).read_text()
    documents = (
        list(map(json.loads, text.splitlines())) if name.endswith("l") else [json.loads(text)]
    )
    candidates = [path for path in places(documents) if path and "traceEvents" not in path]
    *steps, last = candidates[choice % len(candidates)]
    parent = documents
    for step in steps:
        parent = parent[step]
    parent[last] = junk
    path = tmp_path_factory.getbasetemp() / "changed"
    path.write_text("\n".join(map(json.dumps, documents)))
    try:
        loaded = ifrt_profiling.load(path)
    except (ifrt.DataLossError, ifrt.InvalidArgumentError):
        return
    assert report.overview_text(loaded).encode()
    assert all(str(loaded.explain(each.key)) for each in loaded.requests())
    assert sum(each.count for each in loaded.summary().values()) <= len(loaded.records())
    report.write_html(loaded, path)
    ifrt_profiling.write_csv(loaded.records(), path)
    loaded.save(path)
    assert repr(ifrt_profiling.load(path).records()) == repr(loaded.records())
