"""`ifrt report`, in a terminal and in a real browser."""

import json
import random
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_cli import main
from ifrt_profiling.report import write_html
from ifrt_profiling.store.store import Entry


def ifrt_report(*args):
    return CliRunner().invoke(main, ["report", *map(str, args)])


@pytest.fixture
def saved(client, model, awkward_keys, tmp_path):
    with ifrt_profiling.trace(client) as trace:
        for number, key in enumerate(awkward_keys):
            model(
                key, rounds=number + 1, tenant="even" if number % 2 == 0 else key, region="eu"
            ).wait()
    trace.save(tmp_path / "trace.json")
    return tmp_path / "trace.json"


def test_the_terminal_gets_tables_and_no_control_characters(saved):
    result = ifrt_report(saved)
    assert result.stdout.startswith("8 requests, 0 failed")
    assert ["even", "4", "0"] in [line.split()[:3] for line in result.stdout.splitlines()]
    assert r"a\nb\x1b[2J" in result.stdout
    assert "入口/dot_general" in ifrt_report(saved, "--key", "007").stdout
    assert ifrt_report(saved, "--key", "007", "--key", "7").stdout.split()[:3] == [
        "007",
        "7",
        "change",
    ]
    (group,) = json.loads(ifrt_report(saved, "--by", "region", "--json").stdout)
    assert (group["value"], group["count"]) == ("eu", 8)


def test_two_keys_without_ops_get_their_times_and_no_table_of_zeros(client, model, tmp_path):
    with ifrt_profiling.Ledger(client, path=tmp_path / "ledger.jsonl"):
        model("a").wait(), model("b").wait()
    said = ifrt_report(tmp_path / "ledger.jsonl", "--key", "a", "--key", "b").stdout
    assert (said.count("dispatch"), said.count("No ops")) == (2, 2)


def test_json_counts_a_request_on_two_hosts_once_as_the_table_does(saved):
    first = ifrt_profiling.load(saved).records()[0]
    parts = (
        attrs.evolve(first, process_index=n, device_times=(ifrt.DeviceTime(f"cpu:{n}", 1, 1, 0),))
        for n in (0, 1)
    )
    ifrt_profiling.Trace(map(Entry, parts)).save(saved)
    assert ifrt_report(saved).stdout.startswith("1 requests")
    (group,) = json.loads(ifrt_report(saved, "--json").stdout)
    assert (group["count"], group["total_ns"]) == (1, first.run_ns)


def test_mistakes_get_one_line_and_harm_no_file(saved, tmp_path):
    before = saved.read_bytes()
    cases = {
        "is not a ledger or a trace": [__file__],
        "cannot read": [tmp_path / "absent"],
        "no request has the key 'x'": [saved, "--key", "x"],
        "no request has the key 'y'": [saved, "--key", "007", "--key", "y"],
        "holds records": ["--html", saved, __file__],
    }
    for message, args in cases.items():
        result = ifrt_report(*args)
        assert (result.exit_code > 0, result.stderr.count("\n")) == (True, 1)
        assert message in result.stderr
    assert saved.read_bytes() == before


@pytest.mark.slow
def test_the_page_shows_keys_as_text_and_a_click_shows_their_ops(
    page, saved, awkward_keys, tmp_path
):
    assert ifrt_report(saved, "--html", tmp_path / "report.html").exit_code == 0
    page.goto((tmp_path / "report.html").as_uri())
    assert sorted(page.locator("#slowest button").all_text_contents()) == sorted(awkward_keys)
    assert page.locator("img").count() == 0

    page.get_by_role("button", name="請求").click()
    expect(page.locator("#detail h2")).to_have_text("請求")
    products = page.locator("#ops tr", has_text="step/dot_general")
    expect(products.locator("td").nth(3)).to_have_text("4")
    page.select_option("#ops-by", "scope")
    expect(page.locator("#ops")).to_contain_text("loop/step")

    page.select_option("#by", "region")
    expect(page.locator("#costs tbody tr")).to_have_count(1)
    page.fill("#search", "</SCRIPT>")
    expect(page.locator("#slowest button")).to_have_text([awkward_keys[4]])
    page.fill("#search", "nothing like this")
    expect(page.locator("#detail")).to_have_text("No requests to show.")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.click("#theme")
    assert background() != light
    page.emulate_media(color_scheme="dark")
    page.reload()
    assert background() != light


@pytest.mark.slow
def test_the_page_gives_each_device_a_lane_and_names_the_straggler(page, tmp_path):
    trace = ifrt_profiling.load(Path(__file__).parent / "fixtures" / "trace-v1.json")
    write_html(trace, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_role("button", name="(no key)").click()
    expect(page.locator("#devices td.text")).to_have_text(["cpu:0", "cpu:1 (straggler)"])
    expect(page.locator("#detail .error")).to_have_text("ExecutionError: no")


@pytest.mark.long
@pytest.mark.slow
def test_the_page_handles_100_000_records(page, tmp_path):
    chance = random.Random(0)

    def entry(n):
        options = ifrt.CustomOptions({"profiling_key": f"req-{n}", "tenant": f"t{n % 500}"})
        run = 10**10 if n == 77_777 else chance.randrange(10**5, 10**7)
        return Entry(ifrt.ExecutionRecord(n, n, "f", 0, options, n * 10**6, 5000, 10**6, run))

    write_html(ifrt_profiling.Trace(map(entry, range(100_000))), tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#figures dd").first).to_have_text("100,000")
    expect(page.locator("#detail h2")).to_have_text("req-77777")
    assert page.locator("*").count() < 5000

    box = page.locator("#timeline").bounding_box()
    page.mouse.click(box["x"] + 100, box["y"] + 3)
    expect(page.locator("#detail h2")).not_to_have_text("req-77777")
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 3)
    page.mouse.up()
    expect(page.locator("#reset")).to_be_visible()
