"""The books of an engine's requests."""

import attrs
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ifrt_profiling
import ifrt_py as ifrt
import toy_model as toy
from gates import PATIENCE, keyed
from ifrt_profiling import report
from ifrt_profiling.opentelemetry import SpanExporter
from ifrt_profiling.store.merged_steps import StepMerger
from ifrt_profiling.store.store import Entry, Store
from ifrt_py import serving
from ifrt_py.extend import RequestEnd

MS = 10**6


def execution(number, start, run, members, name="step", **counters):
    """Its records. Each was launched a millisecond before it started."""
    return [
        ifrt.ExecutionRecord(
            *(100 * number + member, number, name, 0, keyed(member, tenant="acme").custom_options),
            *((start - 1) * MS, 0, MS, run * MS // len(members), counters or {"engine.tokens": 1}),
            batch_size=len(members),
            shared_ns=run * MS - run * MS // len(members),
            request_id=member,
            devices=("cpu:0",),
        )
        for member in members
    ]


def merged(*batches):
    passed = []
    merger = StepMerger(lambda events: passed.extend(events))
    for batch in batches:
        merger(batch)
    return merger, passed


def test_steps_are_merged_while_they_have_the_same_members_and_the_device_to_themselves():
    steps = [execution(n, 10 * n, 10, [1, 2]) for n in range(1, 4)]
    steps += [execution(4, 40, 5, [3], "other", tokens=1), execution(5, 45, 10, [1, 2])]
    steps += [execution(6, 55, 10, [1]), execution(7, 68, 10, [1])]
    merger, passed = merged(*steps)
    merger.release()
    found = [(r.request_id, r.run_ns / MS, r.shared_ns / MS, r.counters) for r in passed]
    last = passed[-1]
    assert (last.dispatch_ns, last.queue_ns, last.start_ns + last.total_ns) == (
        2 * MS,
        2 * MS,
        78 * MS,
    )
    assert found == [
        (3, 5, 0, {"tokens": 1}),
        (1, 15, 15, {"engine.steps": 3, "engine.tokens": 3}),
        (2, 15, 15, {"engine.steps": 3, "engine.tokens": 3}),
        (1, 5, 5, {"engine.tokens": 1}),
        (2, 5, 5, {"engine.tokens": 1}),
        (1, 20, 0, {"engine.steps": 2, "engine.tokens": 2}),
    ]


def test_nothing_of_a_request_is_held_after_its_end_and_a_failed_step_stands_alone():
    end = RequestEnd(1, keyed(1).custom_options, 0, 20 * MS)
    steps = [execution(n, 10 * n, 10, [1]) for n in range(1, 4)]
    assert merged(steps[0], [end], steps[1])[1] == [*steps[0], end, *steps[1]]
    failed = [attrs.evolve(steps[1][0], error="ExecutionError: no")]
    assert merged(steps[0], failed)[1] == [*steps[0], *failed]


@pytest.mark.parametrize("where", ["run", "queue", "host"])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_freeze_is_not_merged_away(where, is_released):
    prefill = execution(1, 1, 9, [1], "prefill", **{"engine.prompt_tokens": 3, "engine.tokens": 1})
    steps = [execution(n, 10 * n + 2000 * (n > 20), 10, [1]) for n in range(2, 40)]
    (usual,) = steps[18]
    field = {"run": "run_ns", "queue": "queue_ns", "host": "start_ns"}[where]
    steps[18] = [attrs.evolve(usual, **{field: getattr(usual, field) + 2000 * MS})]
    merger, passed = merged(prefill, *steps[:18])
    if is_released:  # as a ledger's file does after a second
        merger.release()
    for step in steps[18:]:
        merger(step)
    merger.release()
    end = RequestEnd(1, keyed(1).custom_options, 0, 2400 * MS, executable="step", executions=39)
    why = ifrt_profiling.Trace(Store().add_live(map(Entry, passed), [end]).finish()).explain(1)
    made = why.request.generation
    assert (len(passed), made.steps, made.longest_gap_ns) == (4, 38, 2010 * MS)
    assert "It had 38 steps, and the longest gap between two tokens was 2.01 s." in str(why)
    assert why.request.executable == "prefill"


@pytest.fixture
def books(client, tmp_path):
    """A stream that another's prompt holds up, and a third request that waits for a slot."""
    controls, sizes = toy.Controls(), {"slots": [2], "context": [1024], "chunk": [8]}
    functions = controls.watched(toy.prefill), toy.step
    engine, every = serving.Engine(client, toy.WEIGHTS, *functions, toy.STATE, sizes=sizes), []
    with (
        client.observe(every.extend),
        ifrt_profiling.Ledger(client, path=tmp_path / "ledger.jsonl") as ledger,
        engine,
    ):
        entered, opened = controls.hold("prefill")
        stalled = engine.generate([1, 2, 3], 1000, options=keyed("stalled", tenant="acme"))
        assert entered.wait(PATIENCE)
        with ifrt.request("long prompt", tenant="globex"):
            other = engine.generate([4] * 100, 50)
            last = engine.generate([5], 2)
            opened.set()
            list(other), list(last)
        list(stalled)
    return ledger, ifrt_profiling.load(tmp_path / "ledger.jsonl"), every, stalled


def test_a_long_generation_has_few_records_that_add_up_to_its_steps(books):
    ledger, saved, every, stream = books
    own = [record for record in every if record.key == "stalled"]
    assert len(own) > 1000 and len(ledger.records("stalled")) < 30
    for source in ledger, saved:
        summary = source.request("stalled")
        made = summary.generation
        assert (summary.outcome, summary.executions) == ("ok", len(own))
        assert (made.prompt_tokens, made.tokens) == (3, 1000)
        assert made.slot_wait_ns < made.first_token_ns <= stream.time_to_first_token * 1e9
        assert made.first_token_ns + 999 * made.token_ns <= summary.latency_ns
        assert "unrecorded" not in source.explain("stalled").parts
        billed = sum(each.device_ns for each in source.requests())
        assert 0.98 <= billed / sum(record.run_ns for record in every) <= 1


def test_explain_says_whose_prefill_stalled_a_stream(books):
    for source in books[:2]:
        why = source.explain("stalled")
        assert [holder.key for holder in why.stalled_behind] == ["long prompt"]
        assert sum(why.parts.values()) == why.request.latency_ns
        assert "stalled behind the prefill of long prompt (tenant globex) for " in str(why)
        assert "It read 3 tokens and computed 1,000, one every " in str(why)
        assert source.request("long prompt").generation.prompt_tokens == 101


def test_the_report_says_so_too(books, page, tmp_path):
    report.write_html(books[1], tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("#slowest button", has_text="stalled").click()
    assert "computed 1,000" in page.locator("#stream").inner_text()
    assert "long prompt" in page.locator("#stalls").inner_text()
    detail = page.locator("#detail").inner_text()
    assert "It had 999 steps" in detail and "engine.steps = 999" in detail
    assert f"the first of {books[1].records('stalled')[0].executable}" in detail
    assert books[1].records("stalled")[0].counters["engine.prompt_tokens"] == 3


def test_a_stream_outside_any_block_is_one_trace(client):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    sizes = {"slots": 1, "context": 8, "chunk": [8]}
    engine = serving.Engine(client, toy.WEIGHTS, toy.prefill, toy.step, toy.STATE, sizes=sizes)
    with SpanExporter(client, tracer_provider=provider), engine:
        list(engine.generate([1], 5))
    found = spans.get_finished_spans()
    assert [span.name for span in found].count("execute step") == 4
    assert len({span.context.trace_id for span in found}) == 1
