"""The page's figures follow its view, and it shows each request truly, in a real browser."""

import json
import random
import re

import pytest
from playwright.sync_api import expect

import ifrt_profiling
from benchmarks.simulation import Regression, Service
from ifrt_profiling.report import all_requests, rivals
from ifrt_profiling.report import page as page_module
from ifrt_profiling.store import schema
from ifrt_profiling.text import duration_text, percent_text
from ledgers import EPOCH, MS, block, call, ifrt, run_as_shown, written

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    path, service = tmp_path_factory.mktemp("incident") / "a ledger.jsonl", Service(900, 0.07)
    return service.write(path, 0, Regression("executable", 3, "classify"), after=0.6)


@pytest.fixture
def ledger(show, tmp_path):
    return lambda events: show(written(tmp_path / "ledger.jsonl", events))


@pytest.fixture
def small_list(monkeypatch):
    """A page as that of a huge ledger: packed, and with few of its requests and keys."""
    monkeypatch.setattr(page_module, "MAX_LISTED", 40)
    monkeypatch.setattr(page_module, "_MAX_PLAIN_BYTES", 0)
    monkeypatch.setattr(all_requests, "MAX_VALUES", 50)


def cells(page, selector):
    script = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.eval_on_selector_all(f"{selector} tbody tr", script)


def listed(page):
    return page.locator("#slowest button").all_text_contents()


def inked(page, canvas, colour, top, bottom):
    """For each column of pixels of a canvas, how many between two heights have a colour."""
    script = """([id, name, top, bottom]) => {
        const canvas = document.getElementById(id);
        const probe = new OffscreenCanvas(1, 1).getContext("2d");
        probe.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${name}`);
        probe.fillRect(0, 0, 1, 1);
        const wanted = probe.getImageData(0, 0, 1, 1).data, counts = Array(canvas.width).fill(0);
        const { data } = canvas.getContext("2d").getImageData(0, top, canvas.width, bottom - top);
        for (let at = 0; at < data.length; at += 4) {
            const isSame = [0, 1, 2, 3].every((n) => data[at + n] === wanted[n]);
            counts[(at / 4) % canvas.width] += isSame;
        }
        return counts;
    }"""
    return page.evaluate(script, [canvas, colour, top, bottom])


def assert_the_terminal_agrees(page):
    """Runs the command that the page shows for its view. Gives the number of requests."""
    command = page.inner_text("#command code")
    said, groups = run_as_shown(command), json.loads(run_as_shown(f"{command} --json"))
    requests, failed, device, *latencies = page.locator("#figures dd").all_text_contents()
    assert said.startswith(f"{requests} requests, {failed} failed")
    assert "Latency p50 {}, p95 {}, p99 {}; device time {}\n".format(*latencies, device) in said
    whole = sum(group["device_ns"] for group in groups)
    expected = [
        [
            *(group["value"], "", duration_text(group["device_ns"])),
            *(percent_text(group["device_ns"], whole), f"{group['count']:,}", str(group["errors"])),
            *(duration_text(group[f"latency_p{rank}_ns"]) for rank in (50, 99)),
        ]
        for group in groups
    ]
    assert cells(page, "#costs") == expected
    lines = [re.split(r"  +", line) for line in said.splitlines()]
    for name, _, cost, share, count, failures, p50, p99 in expected[:10]:
        assert [name, count, failures, cost, share, p50, p99] in [[*x[:6], x[-1]] for x in lines]
    return int(requests.replace(",", ""))


def test_the_page_the_terminal_and_the_json_agree_on_each_view(page, show, incident, small_list):
    show(incident)
    box, sizes = page.locator("#plots").bounding_box(), [assert_the_terminal_agrees(page)]
    before = page.locator("#plots").screenshot()
    page.mouse.move(box["x"] + 200, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 50)
    page.mouse.up()
    sizes.append(assert_the_terminal_agrees(page))
    assert page.locator("#plots").screenshot() != before
    page.locator("#costs tr", has_text="globex").locator("td").nth(2).click()
    page.select_option("#by", "executable")
    sizes.append(assert_the_terminal_agrees(page))
    page.fill("#search", "globex executable=rank")
    sizes.append(assert_the_terminal_agrees(page))
    assert sizes[0] == 900 and sizes == sorted(set(sizes), reverse=True)


def test_times_of_every_size_print_as_in_the_terminal(page, ledger):
    chance = random.Random(0)
    runs = [1.125, 0.9995, 119_500, 3_599_600, *(10 ** chance.uniform(-5, 8.5) for _ in range(90))]
    starts = [sum(runs[:n]) + n for n in range(len(runs))]
    ledger(call(n + 1, n, starts[n], 0, run, tenant=f"t{n}") for n, run in enumerate(runs))
    assert assert_the_terminal_agrees(page) == 94


def test_a_step_is_shown_and_its_comparison_points_at_the_executable(page, show, incident):
    step = show(incident).split("Changes\n")[1].splitlines()[0]
    expect(page.locator("#steps")).to_have_text(f"{step} Compare")
    # The device is mostly idle, and its lane must look it.
    assert 0.02 < sum(lane := inked(page, "device", "running", 21, 41)) / len(lane) / 20 < 0.12
    books = ifrt_profiling.load(incident)._books()
    busy = percent_text(books.device.sum(), (books.start + books.latency).max() - books.start[0])
    assert page.get_attribute("#plots", "aria-label").endswith(f"Device busy: {busy}")

    page.get_by_role("link", name="Compare").click()
    first = cells(page, "#costs")[0]
    assert first[0] == "classify" and 2.5 < float(first[5][:-1]) < 3.5
    found = json.loads(run_as_shown(page.inner_text("#command code") + " --json"))
    compared = {name: values[:2] for name, *values in cells(page, "#comparison")}
    sides = found["before"], found["after"]
    assert compared["Requests"] == [str(side["requests"]) for side in sides]
    assert compared["Latency p99"] == [duration_text(side["latency_p99_ns"]) for side in sides]


def test_a_link_opens_the_one_that_blocked_and_its_url_outlasts_the_report(page, ledger):
    events = [call(1, "job", 100, 0, 2), call(2, "job", 101, 1, 50), call(3, "victim", 101, 51, 9)]
    ledger(events)
    page.locator("#behind a").click()
    expect(page.locator("#detail strong")).to_have_text("Succeeded after 51.0 ms.")
    url = page.url
    for more, shown in ((events, "job"), (events[2:], "This report does not list the request")):
        ledger([call(9, "earlier", -5000, 0, 99), *more])
        page.goto(url)
        expect(page.locator("#detail")).to_contain_text(shown)
        assert ("after 51.0 ms" in page.inner_text("#detail")) == (shown == "job")


def test_a_key_that_was_left_out_opens_no_other(page, ledger, small_list):
    ledger(call(n, f"req-{n}", 10 * n, 0, n / 100) for n in range(1, 200))
    page.fill("#search", "req-19")
    expect(page.locator("#detail")).to_have_text("No requests to show.")
    assert run_as_shown(page.inner_text("#search-note code")).startswith("Request req-19 succ")
    page.get_by_role("button", name="Show 10 that contain it").click()
    assert listed(page) == [f"req-{n}" for n in range(199, 189, -1)]


def test_a_report_that_is_too_large_keeps_the_latest_and_says_so(page, ledger, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_REQUESTS", 30)
    ledger(call(n, n, 10 * n, 0, 1, tenant="acme") for n in range(1, 101))
    expect(page.locator("#period")).to_contain_text(
        "since 2027-01-15 08:00:00.710 UTC, and leaves out 70"
    )
    assert assert_the_terminal_agrees(page) == 30


def test_everyone_in_a_backlog_has_what_it_waited_behind(page, ledger, monkeypatch):
    monkeypatch.setattr(rivals, "MAX_COMPARISONS", 2000)
    backlog = [call(2 + n, f"req-{n}", n / 100, 500 + n - n / 100, 1) for n in range(600)]
    ledger([call(1, "export", 0, 0, 500), *backlog])
    data = json.loads(page.text_content("#data"))
    firsts = {data["texts"][rows[1]] for _, rows, _, _ in data["behind"].values()}
    assert (len(data["behind"]), firsts) == (600, {"export"})
    page.fill("#search", "req-300")
    assert cells(page, "#behind")[0] == ["export", "(none)", "497 ms"]
    command = page.locator("#detail p", has_text="some of the longest").locator("code").inner_text()
    assert "It was behind export for 497 ms" in run_as_shown(command)

    page.fill("#search", "")
    page.click("#more")
    assert page.evaluate("document.activeElement.textContent") == listed(page)[100]
    page.click("#theme")
    page.reload()
    assert (len(listed(page)), page.get_attribute("html", "data-theme")) == (600, "dark")
    page.goto(page.url.partition("#")[0] + "#from=0001-01-01 00:00&to=9999-01-01 00:00")
    page.focus("#chart")
    page.keyboard.type("-")
    page.keyboard.type("++")
    assert "from=" in page.url
    page.keyboard.type("-----")
    assert "from=" not in page.url


def test_search_takes_outcomes_any_executable_and_several_terms_and_back_skips_none(page, ledger):
    ledger(
        [
            call(1, "a", 0, 0, 1, "embed", request=1),
            call(2, "a", 1, 0, 1, "rank", request=1),
            block(1, "a", 0, 9, tenant="big co"),
            call(3, "b", 10, 0, 1, "rank", request=2),
            block(2, "b", 10, 8, "deadline", "TimeoutError: too late", tenant="acme"),
            block(3, "c", 20, 7, "failed", "ValueError: <b>no", tenant="acme"),
            block(4, "d", 30, 6, "failed", "OSError: no", **{"ifrt.startup": True}),
            call(4, None, 40, 0, 1, "embed"),
        ]
    )
    searches = {
        "outcome=deadline": ["b"],
        "executable=rank": ["a", "b"],
        "rank acme": ["b"],
        'tenant="big co" executable = embed': ["a"],
        "big co": ["a"],
        "too late": ["b"],
        "key=(none)": ["embed (no key)"],
    }
    for typed, keys in searches.items():
        page.fill("#search", typed)
        assert (listed(page), page.inner_text("#detail h2") in keys) == (keys, True), typed
    page.fill("#search", "")
    page.keyboard.type("acme")
    for typed in ["", *reversed(searches)]:
        page.go_back()
        assert page.input_value("#search") == typed
    page.go_back()
    page.click("#failures")
    assert (page.inner_text("#failures"), listed(page)) == ("2", ["b", "c"])
    errors = page.locator("#slowest .error").all_text_contents()
    assert errors == ["TimeoutError: too late", "ValueError: <b>no"]


def test_the_detail_counts_what_it_leaves_out_and_names_the_worker_and_nested_requests(
    page, ledger, tmp_path
):
    events = [block(1, "outer", 0, 500), call(1, "outer", 200, 100, 5, request=1)]
    events += [block(2 + n, f"inner-{n}", 10 * n, 1 + n, parent=1) for n in range(7)]
    for event in events:
        event.writer = 7
    events += [
        schema.Compile(1, "compile", f"f{n % 10}", EPOCH + (100 + 5 * n) * MS, 5 * MS)
        for n in range(20)
    ]
    ledger([schema.Writer(7, "node", 42), *events])
    said, detail = ifrt("explain", tmp_path / "ledger.jsonl").stdout, page.inner_text("#detail")
    assert "compiling f0 for 10.0 ms" in said and "7 others for 70.0 ms" in said
    assert cells(page, "#compiles")[0] == ["compiling f0", "10.0 ms"]
    assert "… and 2 more for 20.0 ms" in detail and "… and 2 more for 3.00 ms" in detail
    assert page.inner_text("#idle").startswith("For 100 ms") and page.inner_text("#idle") in said
    assert "Served by process 42 on node" in detail
    page.locator("#nested a").first.click()
    expect(page.locator("#detail h2")).to_have_text("inner-6")
    expect(page.locator("#detail")).to_contain_text("Made by outer")


def test_merged_steps_are_drawn_with_no_stall_and_every_real_stall_is_counted(page, ledger):
    def prefill(number, key, start):
        record = call(number, key, start, 0, 10, "prefill", request=number)
        record.counters = {"engine.prompt_tokens": 3, "engine.tokens": 1}
        return record

    merged, last = call(20, "s", 10, 400, 500, "step", 1), call(21, "s", 910, 70, 9, "step", 1)
    merged.counters, last.counters = (
        {"engine.steps": 100, "engine.tokens": 100},
        {"engine.tokens": 1},
    )
    others = [prefill(2 + n, f"other-{n}", 910 + 10 * n) for n in range(7)]
    ledger([prefill(1, "s", 0), merged, last, block(1, "s", 0, 1000), *others])
    waiting = inked(page, "timeline", "waiting", 5, 6)
    assert not any(waiting[: len(waiting) * 9 // 10]) and any(waiting)
    expect(page.locator("#legend")).to_contain_text("merged steps")
    detail = page.inner_text("#detail")
    assert len(cells(page, "#stalls")) == 5 and "… and 2 more for 20.0 ms" in detail
    assert "It had 101 steps, and the longest gap between two tokens was 79.0 ms." in detail


def test_time_on_the_wire_is_drawn_where_it_was(page, ledger):
    remote = block(1, "remote", 0, 100)
    remote.wire = (50 * MS, 100 * MS)
    ledger([remote])
    wire = inked(page, "timeline", "wire", 5, 6)
    assert not any(wire[: len(wire) // 2 - 2]) and sum(wire) > 0.45 * len(wire)


def test_names_of_ops_and_tenants_are_not_cut(page, ledger):
    source, tenant = "encoder/layer_11/attention/output/dense/dot_general", "contoso-europe-prod"
    op = ("dot", source, "cpu:0", EPOCH, MS, MS, "/app/modeling_bert.py:412", "dot")
    events = [call(1, "a", 0, 0, 5, tenant=tenant), call(2, "b", 1, 4, 5, tenant=tenant)]
    ledger([*events, schema.Sample(2, EPOCH + MS, [op])])
    is_cut = """(boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth ||
        box.scrollHeight > box.clientHeight).map((box) => box.textContent)"""
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        for table, name in (("#ops", source), ("#costs", tenant), ("#behind", tenant)):
            expect(page.locator(table).get_by_text(name)).to_be_visible()
        assert page.eval_on_selector_all("td, td .lines", is_cut) == []
