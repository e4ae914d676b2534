"""From the start of the chat server's process to its first answer, and its memory.

`IFRT_BASELINE` names a checkout of d7e6b8a, in which `make .venv/installed-server` has been run.
"""

import contextlib
import functools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import Row, ratio_row
from benchmarks.llama_cpp_peer import REPOSITORY

ROUNDS, CHATS = 3, 8
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Start(NamedTuple):
    """Seconds, and resident bytes after eight chats at once: right away, and with all compiled."""

    first_answer: float
    compiled: float
    early_bytes: int
    late_bytes: int


def rows() -> Iterator[Row]:
    ifrt = Path(sys.executable).with_name("ifrt")
    commands = {"ours": (Path.cwd(), f"{ifrt} serve --chat {REPOSITORY} --http")}
    if baseline := os.environ.get("IFRT_BASELINE"):
        commands["peer"] = Path(baseline), ".venv/bin/python -m examples.chat_server --port"
    starts: dict[tuple[str, str], list[Start]] = {}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for how in "without", "with":
                for name, command in commands.items():
                    starts.setdefault((name, how), []).append(_start(*command, Path(folder, name)))
    for how, target in ("without", 0.3), ("with", 0.25):
        ours, work = starts["ours", how], f"the first answer, {how} its cache / d7e6b8a's"
        times = [[each.first_answer for each in starts[name, how]] for name in commands]
        if baseline:
            yield ratio_row(work, *times, at_most=target)
        else:
            yield Row(work, f"{statistics.median(times[0]):.1f} s; IFRT_BASELINE is not set")
        yield Row("all shapes are ready", f"{statistics.median(s.compiled for s in ours):.1f} s")
        for when, field in ("right away", "early_bytes"), ("with all shapes", "late_bytes"):
            own, *peer = (max(getattr(s, field) for s in starts[name, how]) for name in commands)
            shown = " / ".join(f"{each / 1e9:.2f} GB" for each in (own, *peer))
            yield Row(
                f"the most memory after eight chats, {when}", shown, "<= 1.1 GB", own <= 1.1e9
            )


def _start(folder: Path, command: str, cache: Path) -> Start:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments, began = [*command.split(), str(port), "--cache", str(cache)], time.perf_counter()
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(port):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.02)
            first_answer, early = time.perf_counter() - began, _after_chats(port, process.pid)
            while not re.search(r"\b(\d+) of \1 shapes", Path(log.name).read_text()):
                time.sleep(0.1)
            compiled = time.perf_counter() - began
            return Start(first_answer, compiled, early, _after_chats(port, process.pid))
        finally:
            process.terminate()


def _answers(port: int) -> bool:
    with contextlib.suppress(OSError):
        return "Paris" in _chat(port, "What is the capital of France?")
    return False


def _after_chats(port: int, pid: int) -> int:
    topics = (f"Tell me about the number {time.monotonic_ns() % 997 + n}." for n in range(CHATS))
    with ThreadPoolExecutor(CHATS) as pool:
        list(pool.map(functools.partial(_chat, port), topics))
    return int(psutil.Process(pid).memory_info().rss)


def _chat(port: int, text: str) -> str:
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 64}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps({"model": "any", **body}).encode(),
        {"Content-Type": "application/json"},
    )
    with _OPENER.open(request) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])
