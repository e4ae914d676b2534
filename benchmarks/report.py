"""`ifrt report --html` and `ifrt diff` on ledgers of a million records."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

import ifrt_py as ifrt
from benchmarks.harness import Row, duration
from ifrt_profiling.store.ledger_file import LedgerFile
from ifrt_profiling.store.schema import Writer

RECORDS = 1_000_000


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        ledger, page = Path(folder) / "ledger.jsonl", Path(folder) / "report.html"
        _write(ledger, 0, slower_from=RECORDS * 3 // 5)
        seconds, mebibytes = _measure("report", ledger, "--html", page)
        megabytes = page.stat().st_size / 1e6
        yield Row(
            f"the report of {RECORDS:,} records",
            f"{duration(seconds)}, {mebibytes:.0f} MiB, a page of {megabytes:.1f} MB",
            "15, 800, 20",
            seconds <= 15 and mebibytes <= 800 and megabytes <= 20,
        )
        if chromium := shutil.which("chromium"):
            times = _use(page, chromium)
            opening = times.pop("opens")
            yield Row("that page opens in Chromium", duration(opening), "<= 2 s", opening <= 2)
            measured = ", ".join(f"{step} {duration(each)}" for step, each in times.items())
            yield Row("its filters answer", measured, "<= 0.3 s", max(times.values()) <= 0.3)
        seconds, mebibytes = _measure("explain", ledger, "--key", "req-500000")
        yield Row("`ifrt explain` on that ledger", f"{duration(seconds)}, {mebibytes:.0f} MiB")
        _write(earlier := Path(folder) / "earlier.jsonl", 1, slower_from=RECORDS + 1)
        seconds, mebibytes = _measure("diff", earlier, ledger)
        yield Row(
            "`ifrt diff` of two such ledgers",
            f"{duration(seconds)}, {mebibytes:.0f} MiB",
            "25, 1229",
            seconds <= 25 and mebibytes <= 1.2 * 1024,
        )


def _write(path: Path, seed: int, slower_from: int) -> None:
    """One device that is busy for 85% of the time, with a key for each request and 500 tenants.

    Before the request `slower_from`, its runs take two thirds of that time.
    """
    writer = Writer(2**47, "host", 1)
    chance, file = random.Random(seed), LedgerFile(path, lambda: writer, 2**40, 1)
    now = free = 1_800_000_000 * 10**9
    for first in range(1, RECORDS, 10_000):
        records = []
        for n in range(first, first + 10_000):
            now += int(chance.expovariate(1 / 3.6e6))
            run = int(chance.lognormvariate(14.6, 0.8) * (1 if n >= slower_from else 2 / 3))
            queue = max(free - now - 5000, 0)
            free = now + 5000 + queue + run
            tenant = f"tenant-{int(chance.paretovariate(0.5)) % 500}"
            options = ifrt.CustomOptions({"profiling_key": f"req-{n}", "tenant": tenant})
            error = "ExecutionError: out of range" if chance.random() < 0.002 else None
            times = now, 5000, queue, run
            records.append(
                ifrt.ExecutionRecord(
                    n, n, "embed", 0, options, *times, {}, error, devices=("cpu:0",)
                )
            )
        file.append(records)
    file.close()


def _measure(*arguments: str | Path) -> tuple[float, float]:
    """The seconds and the most memory of a command."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "ifrt_cli", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def _use(path: Path, chromium: str) -> dict[str, float]:
    """Each step is timed until the page shows its answer."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests, began = page.locator("#figures dd").first, time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("#figures dd")
        times = {"opens": time.perf_counter() - began}
        expect(requests).to_have_text(f"{RECORDS:,}")
        box, costs = page.locator("#plots").bounding_box(), page.locator("#costs a")
        steps = {
            "a key": lambda: page.fill("#search", f"req-{RECORDS}"),
            "no filter": lambda: page.fill("#search", ""),
            "a cost row": lambda: costs.first.dispatch_event("click"),
            "a period": page.mouse.up,
            "failures": lambda: page.dispatch_event("#failures", "click"),
        }
        for name, step in steps.items():
            if name == "a period":
                page.mouse.move(box["x"] + 100, box["y"] + 50)
                page.mouse.down()
                page.mouse.move(box["x"] + 600, box["y"] + 50)
            earlier, began = requests.inner_text(), time.perf_counter()
            step()
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            times[name] = time.perf_counter() - began
            assert requests.inner_text() != earlier, name
    return times
