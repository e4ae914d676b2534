"""This process's part in a job."""

import atexit
import collections
import contextlib
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ifrt_py import Client, FailedPreconditionError, InvalidArgumentError
from ifrt_xla import jaxlib_api, order
from ifrt_xla.distributed import clocks, follower, joining, messages
from ifrt_xla.distributed.leader import Leader
from ifrt_xla.distributed.leader_backend import LeaderBackend
from ifrt_xla.store import Store

# Every process makes the same calls, so counting them gives each call the same place in the store.
_calls: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Job:
    """Made by `initialize`. Every process calls its methods in the same order.

    Attributes:
        process_index: This process's number. Process 0 is the coordinator and the leader.
        process_count: How many there are.
        timeout: Seconds to wait for the others to reach the same call.
        patience: Seconds of silence after which the leader gives a follower up.
    """

    def __init__(self, timeout: float, patience: float) -> None:
        self.process_index, self.process_count = jaxlib_api.job_position()
        self.timeout = timeout
        self.patience = patience

    @property
    def is_leader(self) -> bool:
        """Whether this is process 0."""
        return self.process_index == 0

    def lead(self, client: Client, *shared: Any) -> Client:
        """On the leader: a client like `client` whose work the followers repeat, until it closes.

        `shared` are pytrees of programs and arrays that every process has made for itself and
        passes to `follow`, such as weights. Whatever else the leader uses is sent to them.
        Processes that hold the same part of an array must have the same values in it.
        """
        if not self.is_leader:
            raise FailedPreconditionError(f"process {self.process_index} should call follow")
        store, leaves = self._meet("lead", client, shared)
        leader = Leader(store, self.process_count, self.patience, self.timeout, leaves)
        return Client(LeaderBackend, like=client, leader=leader)

    def follow(self, client: Client, *shared: Any) -> None:
        """On the others: repeats the leader's work on `client`, and returns when it has closed."""
        if self.is_leader:
            raise FailedPreconditionError("process 0 should call lead")
        store, leaves = self._meet("lead", client, shared)
        with order.using(None):  # the leader puts the work in one order
            follower.follow(store, self.process_index, client, leaves)

    @contextlib.contextmanager
    def checking_order(self, *, keys: bool = True) -> Iterator[None]:
        """For finding where processes differ: the usual check, whose errors now quote the keys.

        It compares those only with `keys`. On leaving, it raises if a process has more executions.
        """
        check = order.OrderCheck(_prefix("order"), self.timeout, keys=keys, shows_keys=True)
        with order.using(check):
            yield
        check.compare(list(range(self.process_count)), ["no more executions"])

    def gather(self, data: bytes) -> list[bytes] | None:
        """Every process's `data` on process 0, and None on the others."""
        store = self._store("gather")
        if not self.is_leader:
            store.put(self.process_index, data)
            return None
        others = store.collect(list(range(1, self.process_count)), self.timeout, "call gather")
        store.delete()
        return [data, *others]

    def clock_offsets(self) -> list[tuple[int, int]] | None:
        """On process 0: how many nanoseconds each clock is ahead of its own, and the most that
        this may be wrong by. None on the others."""
        store = self._store("clock")
        if not self.is_leader:
            clocks.answer(store.under(self.process_index), self.timeout)
            return None
        others = range(1, self.process_count)
        return [(0, 0), *(clocks.measure(store.under(p), p, self.timeout) for p in others)]

    def __repr__(self) -> str:
        return f"<Job: process {self.process_index} of {self.process_count}>"

    def _store(self, purpose: str) -> Store:
        return Store(jaxlib_api.coordination_client(), _prefix(purpose))

    def _meet(self, purpose: str, client: Client, shared: Any) -> tuple[Store, list[Any]]:
        """Makes sure that all processes have the same versions, devices and shared values."""
        leaves = jax.tree.leaves(shared)
        own = messages.introduction(client, leaves)
        store = self._store(purpose)
        hello, doing = store.under("hello"), "call lead or follow"
        hello.put_json(self.process_index, own)
        others = list(range(1, self.process_count)) if self.is_leader else [0]
        found = dict(
            zip(others, map(json.loads, hello.collect(others, self.timeout, doing)), strict=True)
        )
        problem = messages.difference(self.process_index, own, found)
        if self.is_leader:  # which alone hears from everyone
            store.under("verdict").put_json(0, problem)
        elif problem is None:
            problem = json.loads(
                store.under("verdict").collect([0], self.timeout, "hear from all")[0]
            )
        if problem is not None:
            raise FailedPreconditionError(problem)
        return store, leaves


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    bind_address: str | None = None,
    local_device_ids: Sequence[int] | None = None,
    cpu_device_count: int | None = None,
    timeout: float = 300,
    patience: float = 10,
    check_order: bool = True,
    compare_keys: bool = True,
) -> Job:
    """Joins a job, before any other use of JAX; or adopts one that `jax.distributed` has joined.

    Joining sets JAX's `jax_enable_recoverability`, so that a lost follower is an error and not an
    abort, and turns off its preemption service, which would take over SIGTERM.

    Args:
        coordinator_address: Process 0's `host:port`. Whoever reaches it controls the job.
        num_processes: How many processes there are.
        process_id: This one's index.
        bind_address: Where process 0 listens. By default, `coordinator_address` alone.
        local_device_ids: The GPUs that this process takes, if not all.
        cpu_device_count: How many CPU devices this process has.
        timeout: Seconds to wait for the others: here, in the job's methods and at a launch.
        patience: Seconds of silence after which the leader gives a follower up.
        check_order: Whether processes that make their own calls compare each execution.
        compare_keys: Whether an execution fails if its profiling key differs between processes.
            That is how requests in different orders are found, if they run the same program.
    """
    for name, seconds in (("timeout", timeout), ("patience", patience)):
        if not isinstance(seconds, int | float) or not 1 <= seconds <= 10**6:
            raise InvalidArgumentError(f"{name} should be from 1 to 1e6 seconds, got {seconds!r}")
    order.DEFAULT.timeout, order.DEFAULT.keys = timeout, compare_keys
    order.CHECKS[0] = order.DEFAULT if check_order else None
    if jax.distributed.is_initialized():
        index, count = jaxlib_api.job_position()
        if process_id not in (None, index) or num_processes not in (None, count):
            raise FailedPreconditionError(f"this process has joined already, as {index} of {count}")
        return Job(timeout, patience)
    if coordinator_address is None or num_processes is None or process_id is None:
        raise InvalidArgumentError(
            "give coordinator_address, num_processes and process_id, "
            "or call jax.distributed.initialize first"
        )
    joining.join(
        coordinator_address,
        num_processes,
        process_id,
        bind_address=bind_address,
        local_device_ids=local_device_ids,
        cpu_device_count=cpu_device_count,
        timeout=timeout,
        patience=patience,
    )
    job = Job(timeout, patience)
    if job.is_leader:
        _outlive_the_others(job)
    return job


def _prefix(purpose: str) -> str:
    return f"ifrt/{purpose}/{next(_calls[purpose])}"


def _outlive_the_others(job: Job) -> None:
    """Has this process wait at exit: the others abort if the coordinator leaves before them."""
    exiting = threading.Event()

    def wait() -> None:
        exiting.wait()
        # This returns when all processes that are still connected have called it: only this one.
        jaxlib_api.coordination_client().get_live_nodes(list(range(job.process_count)))

    def leave() -> None:
        exiting.set()
        waiting.join(job.timeout)

    # Started now, because Python 3.12 starts no thread at exit.
    waiting = threading.Thread(target=wait, name="ifrt-leave", daemon=True)
    waiting.start()
    atexit.register(leave)
