"""The causes of host time, planted in real threads and event loops. Here a sleep is the subject."""

import asyncio
import contextlib
import contextvars
import gc
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio.to_thread
import pytest
import uvloop
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks import incidents
from benchmarks.incidents import planted_line
from gates import PATIENCE
from ifrt_profiling import Ledger
from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.collect.host import open_requests, stacks, usual, watcher
from ifrt_profiling.store import schema
from ifrt_profiling.store.store import Store
from ifrt_py.core import native

pytestmark = pytest.mark.skipif(
    native.extension("ifrt_profiling") is None, reason="needs the extension"
)

MS = 10**6


@pytest.fixture
def ledger(monkeypatch):
    monkeypatch.setattr(watcher, "MAX_LOAD", 1)  # under a sanitizer, it would pause to save CPU
    gc.freeze()  # or a collection of what other tests have left could outlast what is planted
    with ifrt_profiling.instrument(), Ledger() as ledger:
        yield ledger
    gc.unfreeze()


def first_cause(why):
    """Other tests may be using the cores."""
    return next(each for each in why.host_causes if each.cause != "waiting for a core")


@pytest.mark.parametrize(
    "kind", [kind for kind in incidents.Service().kinds() if not kind.startswith("no core")]
)
def test_a_planted_cause_is_named_with_its_line(ledger, kind):
    service = incidents.Service()
    service.usual(20)
    planted = service.kinds()[kind]("slow", 0.25)
    why = ledger.explain("slow")
    assert sum(each.ns for each in why.host_causes) == why.parts["host"]
    assert next(iter(why.parts)) == planted.part, why
    if planted.part == "running":
        assert planted.cause in [each.cause for each in why.run_causes], why
        assert "Its inputs were larger than usual: layers got [24000, 256], not [64, 256]" in str(
            why
        )
        return
    found = first_cause(why)
    assert (found.cause, found.blocker_key) == (planted.cause, planted.blocker), why
    assert {found.before, found.after} == {"layers", None}
    if planted.culprit is not None:
        assert found.location == planted_line(planted.culprit), why
        assert found.location in str(why)
    assert "What to try: " in str(why)


@pytest.mark.slow
def test_a_host_without_a_free_core_is_named(ledger):
    service = incidents.Service()
    service.usual(20)
    for key, plant in service.kinds().items():
        if key.startswith("no core"):
            assert plant(key, 0.2).is_named_by(ledger.explain(key)), ledger.explain(key)
    assert "The process was starved of CPU" in str(ledger.explain("no core for the model"))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_it_finds_the_work_of_a_request_in_other_tasks_and_threads(ledger, run):
    async def serve():
        with ifrt.request("task"):
            await asyncio.wait([asyncio.create_task(incidents.await_slowly(0.2))])
        with ifrt.request("anyio"):
            await anyio.to_thread.run_sync(incidents.sleep, 0.2)
        with ifrt.request("executor"):
            await asyncio.get_running_loop().run_in_executor(None, incidents.sleep, 0.2)
        with ifrt.request("its own fault"):
            incidents.sleep(0.2)

    run(serve())
    found = [first_cause(ledger.explain(each.key)) for each in ledger.requests()]
    assert [(each.cause, each.location) for each in found] == [
        ("awaiting", planted_line(incidents.await_slowly)),
        *[("blocked", planted_line(incidents.sleep))] * 3,
    ]


@pytest.mark.parametrize("where", ["task", "child task", "pool"])
def test_a_call_that_holds_the_gil_is_found_though_other_threads_get_it_first(ledger, where):
    """Its request may be over before the watcher has the GIL."""
    is_over, variables = threading.Event(), [contextvars.ContextVar("own") for _ in range(100)]

    def rival():
        while not is_over.wait(0.0005):
            pass

    async def in_task():
        incidents.backtrack(1)

    async def serve(key):
        [each.set(object()) for each in variables[: 20 * key]]
        with ifrt.request(key):
            if where == "pool":
                await anyio.to_thread.run_sync(incidents.backtrack, 1)
            else:
                await (in_task() if where == "task" else asyncio.create_task(in_task()))

    [threading.Thread(target=rival).start() for _ in range(8)]
    try:
        [asyncio.run(serve(key)) for key in range(6)]
    finally:
        is_over.set()
    found = [first_cause(ledger.explain(key)) for key in range(6)]
    assert {(each.cause, each.location) for each in found} == {
        ("computing", planted_line(incidents.backtrack))
    }


@pytest.mark.parametrize("kind", ["a thread's call into C", "a blocked loop"])
def test_a_culprit_is_named_though_it_is_on_time_for_its_own_route(ledger, kind, monkeypatch):
    def late_at(self, request):
        return request.received_ns + (10**12 if request.custom_options["route"] == "/other" else MS)

    monkeypatch.setattr(usual.Usual, "late_at", late_at)
    service = incidents.Service()
    monkeypatch.setattr(service._chance, "choice", lambda _: incidents.backtrack)
    planted = service.kinds()[kind]("slow", 0.25)
    found = first_cause(ledger.explain("slow"))
    assert (found.blocker_key, found.location) == ("beside slow", planted_line(planted.culprit))


def test_work_on_the_side_that_nobody_waits_for_is_not_blamed(ledger):
    async def audit():
        await asyncio.sleep(0.3)

    async def serve():
        with ifrt.request("task"):
            side = asyncio.create_task(audit()), pool.submit(incidents.sleep, 0.3)
            await asyncio.gather(incidents.await_slowly(0.2))
        await side[0]

    with ThreadPoolExecutor() as pool:
        asyncio.run(serve())
        with ifrt.request("thread"):
            pool.submit(incidents.sleep, 0.3)
            incidents.wait_for_lock(0.2)
    assert [first_cause(ledger.explain(key)).location for key in ("task", "thread")] == [
        planted_line(each) for each in (incidents.await_slowly, incidents.wait_for_lock)
    ]


def test_a_handler_is_found_behind_middleware_that_runs_it_in_another_task(ledger):
    async def handler():
        side = asyncio.create_task(asyncio.sleep(0.3))
        await incidents.await_slowly(0.2)
        side.cancel()

    async def passing(request, call_next):
        return await call_next(request)

    (app := FastAPI()).get("/")(handler)
    app.middleware("http")(passing), app.middleware("http")(passing)
    TestClient(app).get("/", headers={"X-Request-ID": "k"})
    assert planted_line(incidents.await_slowly) in str(ledger.explain("k")), ledger.explain("k")


def test_an_idle_uvloop_is_not_blocked_whoever_started_it(ledger):
    async def serve():
        with ifrt.request("k"):
            await incidents.await_slowly(0.2)

    with contextlib.closing(uvloop.new_event_loop()) as loop:
        loop.run_until_complete(serve())
    assert first_cause(ledger.explain("k")).cause == "awaiting"


def test_it_gives_no_advice_on_a_line_when_more_time_went_unseen():
    look = schema.Look(240 * MS, 110 * MS, {"blocked": 110 * MS}, "app.py:6")
    (store := Store()).add([schema.End(1, {}, 0, 350 * MS), schema.Looks(1, (look,))])
    said = str(Trace(store.finish()).explain())
    assert "240 ms has no known cause" in said and "What to try" not in said


def test_a_peek_reads_any_letters_of_a_name():
    peeker = native.extension("ifrt_profiling").Peeker(ifrt.extend.REQUEST)
    source = "def größe(wait):\n    return wait()"
    found = []

    def wait():
        while not found:
            peeker.expect_watcher(1), time.sleep(0.01), found.extend(peeker.take())

    exec(compile(source, "/srv/服务/😀.py", "exec"), names := {})
    with ifrt.request("k") as request:
        names["größe"](wait)
    peeker.stop()
    _, threads = found[0]
    ((_, _, address, stack),) = (each for each in threads if each[0] == threading.get_ident())
    assert address == id(request) and ("/srv/服务/😀.py", "größe", 2) in stack


def test_a_long_await_is_not_blamed_on_a_block_of_the_loop_in_its_middle(ledger):
    async def victim():
        with ifrt.request("victim"):
            await incidents.await_slowly(0.6)

    async def culprit():
        await asyncio.sleep(0.05)
        incidents.sleep(0.35)

    async def both():
        await asyncio.gather(victim(), culprit())

    asyncio.run(both())
    why = ledger.explain("victim")
    assert first_cause(why).cause == "awaiting" and first_cause(why).ns > 450 * MS, why


def test_no_stack_is_read_for_a_request_that_is_usual_for_its_route(ledger, monkeypatch):
    for _ in range(17):
        with ifrt.request("learning", route="/slow"):
            incidents.sleep(0.04)
    ledger.explain()
    monkeypatch.setattr(usual, "_MARGIN", 100)
    for _ in range(16):  # with that margin, so that a busy machine makes nothing late
        with ifrt.request("learning", route="/slow"):
            incidents.sleep(0.02)
    ledger.explain()
    for route in ("/slow", "/other"):
        with ifrt.request(route, route=route):
            incidents.sleep(0.1)
    assert [each.cause for each in ledger.explain("/slow").host_causes] == ["unseen"]
    assert first_cause(ledger.explain("/other")).cause == "blocked"
    hint = f"the main cause was blocked at {planted_line(incidents.sleep)}"
    assert hint in str(ledger.explain("/slow"))


def test_a_request_that_hangs_has_its_line_in_the_file_before_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(open_requests, "_HELD_NS", 50 * MS)
    go_on, path = threading.Event(), tmp_path / "ledger.jsonl"

    def hang():
        secret = "hunter2"
        with ifrt.request("hung"):
            go_on.wait(PATIENCE)
        return secret

    with Ledger(path=path):
        (thread := threading.Thread(target=hang)).start()
        while thread.is_alive() and '"looks"' not in path.read_text():
            thread.join(0.01)
        assert thread.is_alive()
        go_on.set(), thread.join()
    found = first_cause(ifrt_profiling.load(path).explain("hung"))
    assert found.location.endswith(f"test_host_causes.py:{hang.__code__.co_firstlineno + 3}")
    assert found.inside == "Condition.wait (threading.py)"
    assert "hunter2" not in path.read_text() and str(Path.cwd()) not in path.read_text()


def test_memory_files_traces_and_json_give_the_same_causes(tmp_path, python):
    with Ledger(path=tmp_path / "ledger.jsonl") as ledger, ifrt.request("slow"):
        incidents.sleep(0.1)
    loaded = ifrt_profiling.load(*[tmp_path / "ledger.jsonl"] * 2)
    loaded.save(tmp_path / "trace.json")
    views = ledger, loaded, ifrt_profiling.load(tmp_path / "trace.json")
    (causes,) = {tuple(view.explain("slow").host_causes) for view in views}
    printed = python("from ifrt_cli import main; main(['explain', '--json'])")
    assert [each["ns"] for each in json.loads(printed)["host_causes"]] == [c.ns for c in causes]
    assert planted_line(incidents.sleep) in [each.location for each in causes]


def test_the_last_request_before_an_exit_keeps_its_causes(tmp_path, python):
    python("""
        import time, ifrt_profiling, ifrt_py as ifrt
        ledger = ifrt_profiling.Ledger(path="ledger.jsonl")
        with ifrt.request("last"):
            time.sleep(0.2)
    """)
    why = ifrt_profiling.load(tmp_path / "ledger.jsonl").explain()
    assert first_cause(why).location == "script.py:5"


def test_a_forked_child_has_a_watcher_of_its_own(python):
    printed = python("""
        import os, time, ifrt_profiling, ifrt_py as ifrt
        parents = ifrt_profiling.Ledger()
        if os.fork() == 0:
            with ifrt_profiling.Ledger() as ledger, ifrt.request("child"):
                time.sleep(0.2)
            print([each.location for each in ledger.explain().host_causes], flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "script.py:6" in printed


def test_the_watcher_sleeps_while_no_request_is_open_and_goes_with_the_last_ledger(python):
    python("""
        import gc, threading, time, ifrt_profiling, ifrt_py as ifrt
        from ifrt_profiling.collect.host import watch
        callbacks = gc.callbacks[:]
        with ifrt_profiling.Ledger(), ifrt_profiling.Ledger():
            with ifrt.request("one"):
                pass
            running = watch._watchers()._running
            while running._open.entered or not running._is_asleep:
                time.sleep(0.001)
            assert running._planned_ns == float("inf")
            assert [t.name for t in threading.enumerate()].count("ifrt-watch") == 1
        assert gc.callbacks == callbacks and not running._thread.is_alive()
    """)


def test_it_survives_threads_and_collections_that_come_and_go(ledger, caplog, monkeypatch):
    class Finalized:
        def __del__(self):
            time.sleep(0)

    def deep(depth):
        garbage = Finalized()
        garbage.cycle = garbage
        return deep(depth - 1) if depth else time.sleep(0.012)

    def serve():
        with ifrt.request("busy"):
            deep(40)

    monkeypatch.setattr(watcher, "PERIOD_NS", 10_000)
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(5, 50, 10**6), sys.setswitchinterval(1e-5)
    try:
        for _ in range(20):
            threads = [threading.Thread(target=serve) for _ in range(8)]
            [each.start() for each in threads], [each.join() for each in threads]
    finally:
        gc.set_threshold(*thresholds), sys.setswitchinterval(interval)
    assert len(ledger.requests()) == 160 and ledger._looks and not caplog.records


def test_a_ledger_keeps_a_bounded_number_of_looks():
    with Ledger(capacity=1) as ledger:
        for number in range(100):
            ledger._keep([schema.Looks(number, (schema.Look(number, 1, {"blocked": 1}),))])
    assert [event.request_id for event in ledger._looks] == list(range(66, 100))


def test_an_installed_service_goes_by_its_innermost_line_outside_python_itself():
    files = [
        threading.__file__,
        "/venv/site-packages/shop/api.py",
        "/venv/site-packages/flask/a.py",
    ]
    stack = [(file, "<module>", line) for line, file in enumerate(files)]
    assert stacks.place_of(stack, is_in_loop=False).location == "api.py:1"
    stack.append(("/srv/ifrt_project/app.py", "handle", 7))
    assert stacks.place_of(stack, is_in_loop=False) == ("app.py:7", "<module> (api.py)", True)


SPANS = st.tuples(st.integers(0, 1200), st.integers(0, 400))
TIMES = st.dictionaries(st.sampled_from(["computing", "blocked event loop"]), st.integers(0, 500))


@given(st.lists(SPANS, max_size=4), st.lists(st.tuples(SPANS, TIMES), max_size=6))
def test_the_causes_add_up_to_the_host_time_whatever_a_file_says(runs, looks):
    events = [
        schema.Record(n, n, "f", {}, start, 0, 0, ns, request_id=1)
        for n, (start, ns) in enumerate(runs)
    ]
    events.append(schema.End(1, {}, 100, 1000))
    events.append(schema.Looks(1, tuple(schema.Look(*span, times) for span, times in looks)))
    (store := Store()).add(events)
    why = Trace(store.finish()).explain()
    times = [each.ns for each in why.host_causes]
    assert sum(times) == why.parts["host"] and times == sorted(times, reverse=True)


def test_a_stored_ledger_gives_its_causes_and_its_sample():
    loaded = ifrt_profiling.load(Path(__file__).with_name("fixtures") / "ledger-v3-causes.jsonl")
    first = loaded.explain("victim").host_causes[0]
    assert (first.cause, first.ns, first.location) == ("blocked event loop", 90 * MS, "app.py:31")
    assert (first.waited_at, first.blocker_key, first.before) == ("app.py:12", "culprit", "model")
    assert [op.source for op in loaded.ops("victim")] == ["encoder/MatMul"] and not loaded.dropped
