"""Runs every activity of the workload at once, and fails if anything is lost, wrong or kept."""

import argparse
import collections
import faulthandler
import gc
import importlib
import itertools
import logging
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from ifrt_py.runtime import ids
from ifrt_py.runtime.execution import fast_path
from ifrt_py.serving.admission import fair_share
from ifrt_xla import run_id
from stress.workload import Workload

THREADS = 6
ROUNDS = 10
PATIENCE_SECONDS = 120
WRAP = 2**31 - 1


class Usage(NamedTuple):
    megabytes: int
    objects: int
    threads: int
    files: int

    @classmethod
    def now(cls):
        gc.collect()
        process = psutil.Process()
        megabytes = process.memory_info().rss // 2**20
        return cls(megabytes, len(gc.get_objects()), process.num_threads(), process.num_fds())


# Allocators and pools of waiting threads keep some of what the busiest moment needed.
ALLOWED_GROWTH = Usage(megabytes=32, objects=5000, threads=32, files=0)


def start_ids_at(first):
    """Before the first client: saves the two billion launches that lead to the wrap-around."""
    old, ids.IDS = ids.next_id, itertools.count(first)
    for name, module in list(sys.modules.items()):
        if name.startswith("ifrt_py.") and vars(module).get("next_id") is old:
            module.next_id = ids.IDS.__next__
    importlib.reload(fast_path)  # hands the new sequence to the extension


def work(workload, chance, until):
    done = collections.Counter()
    activities = workload.activities()
    while not done or time.monotonic() < until:
        for activity in chance.sample(activities, len(activities)):
            activity(chance)
            done[activity.__name__] += 1
    return done


def soak(workload, seconds, seed):
    """Gives what the process holds after each round, with nothing in flight."""
    chances = [random.Random(f"{seed}/{thread}") for thread in range(THREADS)]
    books, done, start = workload.books, collections.Counter(), time.monotonic()
    with ThreadPoolExecutor(THREADS) as threads:
        for number in range(1, ROUNDS + 1):
            # Shows every thread's stack and exits, even if the hang holds Python's lock.
            faulthandler.dump_traceback_later(seconds / ROUNDS + PATIENCE_SECONDS, exit=True)
            until = start + seconds * number / ROUNDS
            for job in [threads.submit(work, workload, chance, until) for chance in chances]:
                done += job.result()
            workload.flush()
            assert not books.wrong, f"wrong or repeated records: {books.wrong[:3]}"
            assert not books.owed, f"requests without a record: {list(books.owed)[:10]}"
            usage = Usage.now()
            print(f"{time.monotonic() - start:4.0f} s {books.settled:9,} requests  {usage}")
            yield usage
    print(f"{len(done)} activities, each {min(done.values()):,} times")


def growth(usages):
    """From the rounds after the warm-up to the last ones. A leak raises even the least of them."""
    early, late = zip(*usages[2:5], strict=True), zip(*usages[-3:], strict=True)
    return Usage(*(min(after) - max(before) for before, after in zip(early, late, strict=True)))


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--ignore-growth", action="store_true", help="as under a sanitizer")
    arguments = parser.parse_args(command_line)
    sys.stdout.reconfigure(line_buffering=True)
    print(f"seed {arguments.seed}")
    # The failures are asked for, and so is plain JAX work during a trace.
    for noisy in ("jax._src.callback", "ifrt_py", "ifrt_profiling"):
        logging.getLogger(noisy).disabled = True

    start_ids_at(WRAP - 2000)
    # Each request is a new tenant. Their table must be full by the end of the warm-up, as the
    # ledger is, or its filling would look like a leak.
    fair_share.MAX_IDLE_ACCOUNTS = 1000
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(Path(folder))
        usages = list(soak(workload, arguments.seconds, arguments.seed))
        workload.close()
    faulthandler.cancel_dump_traceback_later()

    books = workload.books
    assert run_id.of_launch(books.last_id) < run_id.of_launch(books.first_id), "ids did not wrap"
    assert workload.broken.errors > 0 and workload.ledger.unwritten == 0
    grown = growth(usages)
    print(f"growth: {grown}")
    flat = all(amount <= allowed for amount, allowed in zip(grown, ALLOWED_GROWTH, strict=True))
    assert flat or arguments.ignore_growth, f"more than {ALLOWED_GROWTH}"
    print("nothing was lost, misdelivered or hung")


if __name__ == "__main__":
    main()
