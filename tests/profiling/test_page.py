"""The report's page in a real browser, used as someone on call would."""

import contextlib
import json

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, Gate, keyed
from ifrt_cli import main
from ifrt_profiling.store import ledger_lines, schema
from ifrt_profiling.store.store import Entry
from ifrt_profiling.text import duration_text
from ifrt_py import serving

pytestmark = pytest.mark.slow

MS = 10**6
EPOCH = 1_800_000_000 * 10**9  # 2027-01-15 08:00:00


def entry(number, key, start, queue, run, ops=(), executable="f", **options):
    custom = ifrt.CustomOptions({"profiling_key": key, "tenant": "acme", **options})
    times = EPOCH + start * MS, 0, queue * MS, run * MS
    record = ifrt.ExecutionRecord(number, number, executable, 0, custom, *times, devices=("cpu:0",))
    return Entry(record, ops)


def jam():
    """One long run, 150 requests that wait for it, and a calm time after."""
    yield entry(1, "blocker", 0, 0, 1000, executable="export", tenant="acme-eu")
    for n in range(150):
        yield entry(2 + n, f"req-{n}", 1 + n, 999, 1)
    for n, key in enumerate(["req-15911", 42, "42"]):
        yield entry(200 + n, key, 2000 + 2000 * n, 0, 1500 - n, **({"rare": "yes"} if n else {}))


def listed(page):
    return page.locator("#slowest button")


def title(page):
    return page.locator("#detail h2")


def test_its_failures_are_the_errors_that_callers_got_and_it_names_the_blocker(
    client, page, show, tmp_path
):
    gate, got = Gate(client), {}

    @contextlib.contextmanager
    def caller(key):
        try:
            yield keyed(key, tenant="acme", fail=key == "failed")
        except ifrt.Error as error:
            got[key] = f"{type(error).__name__}: {error}"

    with (
        ifrt_profiling.Ledger(client, path=tmp_path / "l.jsonl"),
        serving.Queue(gate.exe, max_in_flight=1, max_waiting=1) as queue,
    ):
        with caller("bad") as options:
            queue.submit([MATRIX[0]], options)
        with caller("failed") as options:
            queue.submit([MATRIX], options).result()
        with caller("blocker"):
            blocker = gate.hold("blocker", tenant="bulk")
        with caller("victim") as options:
            victim = gate.exe.execute([MATRIX], options)
        with caller("gave up") as options:
            gate.exe.execute([MATRIX], options).wait(0.3)
        gate.open("blocker")
        blocker.wait(), victim.wait()
    assert set(got) == {"bad", "failed", "gave up"}

    show(str(tmp_path / "l.jsonl"))
    expect(page.locator("#failures")).to_have_text("3")
    page.click("#failures")
    assert sorted(listed(page).all_text_contents()) == sorted(got)
    for key, error in got.items():
        page.get_by_role("button", name=key, exact=True).click()
        assert page.locator("#detail .error").text_content() == error
    expect(page.locator("#detail strong")).to_contain_text("Missed its deadline")

    page.select_option("#outcome", "")
    page.fill("#search", "victim")
    first = page.locator("#behind tbody tr").first
    expect(first.locator("td").nth(1)).to_have_text("bulk")
    first.get_by_role("link", name="blocker").click()
    expect(title(page)).to_have_text("blocker")


def test_a_search_finds_exactly_what_was_typed(page, show):
    show(jam())
    searches = {
        "req-15": ["req-15"],
        "req-15 ": ["req-15"],
        "REQ-15911": ["req-15911"],
        "acme-eu": ["blocker"],
        "tenant=acme-eu": ["blocker"],
        "42": ["42"],
        '"42"': ['"42"'],
        "rare=yes": ["42", '"42"'],
        "export": ["blocker"],
    }
    for typed, keys in searches.items():
        page.fill("#search", typed)
        expect(listed(page)).to_have_text(keys)
        assert title(page).text_content() in keys
    page.fill("#search", "acme")
    expect(page.locator("#matches")).to_have_text("153 of 154")
    page.fill("#search", "req-15")
    page.get_by_role("button", name="Show 1 more that contain it").click()
    expect(listed(page)).to_have_text(["req-15911", "req-15"])


def test_the_url_holds_the_view_and_back_restores_it(page, show):
    def view():
        fields = [page.input_value(name) for name in ("#search", "#by", "#outcome")]
        return fields, [page.inner_text(name) for name in ("#detail", "#costs", "#matches")]

    show(jam())
    views = [view()]
    for step in (
        lambda: page.fill("#search", "req-7"),
        lambda: page.select_option("#by", "executable"),
        lambda: page.fill("#search", ""),
        lambda: page.select_option("#outcome", "failures"),
    ):
        step()
        views.append(view())
    assert views[3][1][0] == views[1][1][0] != views[0][1][0], "clearing keeps the selection"
    for earlier in views[-2::-1]:
        page.go_back()
        assert view() == earlier
        page.reload()
        assert view() == earlier


def test_a_click_opens_the_bar_under_it_among_150_that_wait(page, show):
    show(jam())
    box = page.locator("#device").bounding_box()
    x = box["x"] + box["width"] * 500 / 7498
    page.mouse.move(x, box["y"] + 30)
    expect(page.locator("#tip")).to_contain_text("blocker\ntenant acme-eu")
    expect(page.locator("#tip")).to_contain_text("from 08:00:00.000")
    page.mouse.click(x, box["y"] + 30)
    expect(title(page)).to_have_text("blocker")
    top = page.locator("#timeline").bounding_box()["y"]
    for lane, key in ((3, "req-2"), (0, "blocker")):
        page.mouse.click(x, top + 6 * lane + 3)
        expect(title(page)).to_have_text(key)


def test_the_keyboard_reaches_the_timeline_and_the_detail(page, show):
    show(jam(), "--key", "req-15")
    expect(title(page)).to_have_text("req-15")
    for _ in range(12):
        if page.evaluate("document.activeElement.id") != "chart":
            page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(title(page)).to_have_text("req-16")
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(title(page)).to_have_text("blocker")


@pytest.mark.parametrize("width", [1280, 390])
def test_long_names_leave_the_figures_in_view(page, show, width):
    name = "long-name-" * 40
    ops = [ifrt.Op("op", name, "cpu:0", EPOCH, MS, MS, f"{name}.py:1", "fusion")]
    page.set_viewport_size({"width": width, "height": 700})
    show([entry(n, f"{name}{n}", 0, n, 1, list(ops), name, tenant=name) for n in range(1, 40)])
    listed(page).nth(5).click()
    expect(title(page)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    boxes = page.evaluate("""[...document.querySelectorAll("td.figure")].map((cell) =>
        [cell.getBoundingClientRect().right, cell.scrollWidth - cell.clientWidth])""")
    assert len(boxes) > 80
    assert all(right <= width and hidden <= 0 for right, hidden in boxes)


def test_an_unsampled_request_does_not_show_the_ops_of_another_with_its_key(page, show):
    ops = [ifrt.Op("op", "layer/dot", "cpu:0", EPOCH, MS, MS, "model.py:7", "fusion")]
    show([entry(1, "k", 0, 0, 1, ops), entry(2, "k", 5, 0, 9)])
    expect(page.locator("#detail")).to_contain_text("No ops")
    listed(page).nth(1).click()
    expect(page.locator("#ops")).to_contain_text("model.py:7")


def test_the_page_the_table_and_the_json_agree(page, show, tmp_path):
    table = show(jam(), "--by", "executable")
    arguments = ["report", str(tmp_path / "trace.json"), "--by", "executable", "--json"]
    groups = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert [group["value"] for group in groups] == ["f", "export"]
    for group, row in zip(groups, page.locator("#costs tbody tr").all(), strict=True):
        cells = row.locator("td").all_text_contents()
        device, p99 = (duration_text(group[name]) for name in ("device_ns", "latency_p99_ns"))
        assert (cells[0], cells[2], cells[-1]) == (group["value"], device, p99)
        (line,) = (line for line in table.splitlines() if line.startswith(f"{group['value']} "))
        assert (device in line, line.endswith(p99)) == (True, True)


def test_the_detail_has_the_causes_that_explain_gives(page, show, tmp_path):
    events = [
        schema.Record(n, n, "<b>f", {}, EPOCH + n * MS, 0, 0, MS, input_shapes=((1, 16),))
        for n in range(9)
    ]
    events += [
        schema.Record(9, 9, "<b>f", {}, EPOCH + 160 * MS, 0, 0, 40 * MS, request_id=1),
        schema.End(1, {"profiling_key": "victim"}, EPOCH, 200 * MS),
        schema.End(2, {"profiling_key": "<i>culprit"}, EPOCH, 170 * MS),
        schema.Compile(1, "wait", "<b>f", EPOCH + 100 * MS, 60 * MS),
        schema.Compile(2, "compile", "<b>f", EPOCH + 95 * MS, 65 * MS, cause="x grew"),
    ]
    events[9].input_shapes = ((1, 512),)
    blocked = {"blocked event loop": 90 * MS}
    look = schema.Look(EPOCH, 90 * MS, blocked, "app.py:12", "", "<u>app.py:31", 2)
    lines = map(ledger_lines.line_of, [*events, schema.Looks(1, (look,))])
    (path := tmp_path / "ledger.jsonl").write_bytes(b"".join(lines))
    show(str(path))
    said = [line.strip() for line in str(ifrt_profiling.load(path).explain()).splitlines()]
    for part, expected in {
        "host": "Request <i>culprit blocked the loop at <u>app.py:31.",
        "compile": "while <i>culprit compiled <b>f, because x grew.",
        "running": "<b>f got [1, 512], not [1, 16], and took 40.0 ms, where 1.00 ms is usual.",
    }.items():
        shown = page.locator(f"#reasons-{part} p").all_inner_texts()
        assert shown[0].endswith(expected) and set(shown) <= set(said)
