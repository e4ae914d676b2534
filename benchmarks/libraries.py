"""What `instrument` and a ledger add to ONNX Runtime, and to PyTorch where that is installed."""

import importlib.util
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import psutil  # type: ignore[import-untyped]

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks.harness import Row, duration, interleave, ratio_row
from benchmarks.onnx_backend import TINY
from benchmarks.onnx_peer import FILE, REPOSITORY
from examples.hub import model_folder

IDS = np.full((1, 16), 2000)
TOKENS = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
WATCHED_SECONDS = 5


def rows() -> Iterator[Row]:
    tiny = onnxruntime.InferenceSession(onnx.parser.parse_model(TINY).SerializeToString())
    feed = dict.fromkeys("xy", np.ones((1, 8), np.float32))
    yield from added("a tiny session.run", lambda: tiny.run(None, feed))
    minilm = onnxruntime.InferenceSession(model_folder(REPOSITORY, [FILE]) / FILE)
    yield in_requests("MiniLM 1x16 on ONNX Runtime", lambda: minilm.run(None, TOKENS))
    if importlib.util.find_spec("torch") is not None:
        yield from pytorch()
    yield from watcher()
    yield memory(lambda: tiny.run(None, feed))


def pytorch() -> Iterator[Row]:
    import torch
    import transformers

    with torch.inference_mode():
        linear, x = torch.nn.Linear(8, 8), torch.ones(1, 8)
        yield from added("a tiny module call", lambda: linear(x))
        minilm = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        tokens = {name: torch.from_numpy(value) for name, value in TOKENS.items()}
        yield in_requests("MiniLM 1x16 on PyTorch", lambda: minilm(**tokens))


def seconds_for(call: Callable[[], object], count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def recorded(call: Callable[[], object], count: int, *, has_file: bool, warm_up: int = 1) -> float:
    """With the time that the ledger's threads take to catch up.

    During `warm_up` calls the watcher learns what is usual, as it has in a running service.
    """
    with tempfile.TemporaryDirectory() as folder, ifrt_profiling.instrument():
        path = Path(folder, "ledger.jsonl") if has_file else None
        with ifrt_profiling.Ledger(path=path) as ledger:
            seconds_for(call, warm_up), ledger.flush()
            seconds, began = seconds_for(call, count), time.perf_counter()
            ledger.flush()
            assert len(ledger._records) == count + warm_up
            return seconds + (time.perf_counter() - began) / count


def added(work: str, call: Callable[[], object]) -> Iterator[Row]:
    contenders = {
        "plain": lambda: seconds_for(call, 5000),
        "ledger on": lambda: recorded(call, 5000, has_file=False),
        "with a file too": lambda: recorded(call, 5000, has_file=True),
    }
    times = interleave(contenders, 30)
    for name in list(contenders)[1:]:
        low, more, high = (
            np.percentile(np.subtract(times[name], times["plain"]), [25, 50, 75]) * 1e6
        )
        measured = (
            f"+{more:.1f} us [{low:.1f}, {high:.1f}] on {duration(np.median(times['plain']))}"
        )
        yield Row(f"{work}, {name}", measured, "<= 8 us", more <= 8)


def in_requests(work: str, call: Callable[[], object]) -> Row:
    def request() -> None:
        with ifrt.request("req-42", tenant="acme"):
            call()

    contenders = {
        "ours": lambda: recorded(request, 40, has_file=True, warm_up=20),
        "plain": lambda: (seconds_for(call, 20), seconds_for(call, 40))[1],
    }
    times = interleave(contenders, 40)
    return ratio_row(f"{work}, ledger and watcher on", *times.values(), at_most=1.02)


def watcher() -> Iterator[Row]:
    def load() -> float:
        (thread,) = (each for each in threading.enumerate() if each.name == "ifrt-watch")
        clock = time.pthread_getcpuclockid(thread.ident or 0)
        before = time.clock_gettime(clock)
        time.sleep(WATCHED_SECONDS)
        return (time.clock_gettime(clock) - before) / WATCHED_SECONDS

    with ifrt_profiling.Ledger():
        with ifrt.request("a long wait"):
            time.sleep(2)  # at first it looks often
            busy = load()
        time.sleep(0.5)
        asleep = load()
    yield Row(
        "the watcher, beside a request that has waited for 2 s",
        f"{busy:.2%} of a core",
        "<= 0.5%",
        busy <= 0.005,
    )
    yield Row(
        "the watcher, with no request open", f"{asleep * 1e9:.0f} ns a second", "asleep", not asleep
    )


def memory(call: Callable[[], object]) -> Row:
    def serve(keys: range) -> int:
        for key in keys:
            with ifrt.request(key, route=f"/{key % 5000}"):
                call()
                if key % 1000 == 0:
                    time.sleep(0.012)
        ledger.flush()
        return int(psutil.Process().memory_info().rss)

    with ifrt_profiling.instrument(), ifrt_profiling.Ledger() as ledger:
        full = serve(range(200_000))
        grown = (serve(range(200_000, 1_200_000)) - full) / 1e6
    work = "1,000,000 requests, some of them late, with a full ledger"
    return Row(work, f"{grown:+.1f} MB resident", "flat", grown < 10)
