"""`ifrt report --html` on a ledger of a million records."""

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
        _write(ledger)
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
            measured = ", ".join(f"{step} {duration(each)}" for step, each in times.items())
            yield Row("that page in Chromium", measured, "<= 2 s", max(times.values()) <= 2)
        seconds, mebibytes = _measure("explain", ledger, "--key", "req-500000")
        yield Row("`ifrt explain` on that ledger", f"{duration(seconds)}, {mebibytes:.0f} MiB")


def _write(path: Path) -> None:
    """One device that is busy for 85% of the time, with a key for each request and 500 tenants."""
    writer = Writer(2**47, "host", 1)
    chance, file = random.Random(0), LedgerFile(path, lambda: writer, 2**40, 1)
    now = free = 1_800_000_000 * 10**9
    for first in range(1, RECORDS, 10_000):
        records = []
        for n in range(first, first + 10_000):
            now += int(chance.expovariate(1 / 3.6e6))
            run, queue = int(chance.lognormvariate(14.6, 0.8)), max(free - now - 5000, 0)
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
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        times = [time.perf_counter()]
        page.goto(path.as_uri())
        expect(page.locator("#figures dd").first).to_have_text(f"{RECORDS:,}")
        times.append(time.perf_counter())
        page.fill("#search", f"req-{RECORDS}")
        expect(page.locator("#detail h2")).to_have_text(f"req-{RECORDS}")
        times.append(time.perf_counter())
        page.click("#failures")
        expect(page.locator("#detail .error")).to_be_visible()
        times.append(time.perf_counter())
    steps = ("opens", "searches", "filters")
    return {step: times[n + 1] - times[n] for n, step in enumerate(steps)}
