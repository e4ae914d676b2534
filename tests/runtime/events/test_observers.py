import gc
import logging
import queue
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ifrt_py as ifrt
import ifrt_xla
from gates import MATRIX, PATIENCE, Gate, keyed
from ifrt_py.runtime.events import delivery
from ifrt_py.runtime.execution.state import WAITERS
from ifrt_xla.platforms import CpuBackend
from own_backends import X, compiled, toy


@pytest.fixture
def exe(client):
    return client.compile(ifrt.Program.from_jax(abs, MATRIX))


def test_an_observer_gets_one_record_for_each_execution_while_it_is_attached(client, exe):
    records = []
    exe.execute([MATRIX], keyed("before"))
    with client.observe(records.extend):
        exe.execute(
            [MATRIX], ifrt.ExecuteOptions(launch_id=-5, custom_options={"profiling_key": "007"})
        )
        client.wait()
    exe.execute([MATRIX], keyed("after"))
    client.wait()
    (record,) = records
    assert (record.key, record.launch_id, record.executable, record.error) == (
        "007",
        -5,
        "abs",
        None,
    )


def test_an_observer_that_raises_is_logged_once_and_counted(client, exe, caplog):
    records = []
    broken = client.observe(lambda _: 1 / 0, on_request=lambda *_: 1 / 0)
    client.observe(records.extend)
    for key in range(3):
        exe.execute([MATRIX], keyed(key)).wait()
        broken.flush()
    client.close()
    assert (broken.errors, len(records), len(caplog.records)) == (6, 3, 1)


def test_an_observer_that_blocks_holds_up_nobody_and_its_drops_are_counted(
    client, exe, monkeypatch
):
    monkeypatch.setattr(delivery, "MAX_BACKLOG", 4)
    release, late, prompt = threading.Event(), [], []
    stuck = client.observe(lambda batch: release.wait(60) and late.extend(batch))
    other = client.observe(prompt.extend)
    for key in range(10):
        exe.execute([MATRIX], keyed(key)).wait()
        other.flush()
    with pytest.raises(ifrt.DeadlineExceededError):
        stuck.flush(timeout=0)
    release.set()
    stuck.flush()
    assert (len(prompt), len(late), stuck.dropped) == (10, 4, 6)


def test_members_of_a_batch_get_shares_that_add_up(client, exe):
    records = []
    requests = [ifrt.Request(keyed(n, tenant="same"), weight=n) for n in (1, 2, 4)]
    with client.observe(records.extend) as subscription:
        exe.execute_for(requests, [MATRIX])
        subscription.flush()
    whole = {record.run_ns + record.shared_ns for record in records}
    assert [record.key for record in records] == [1, 2, 4]
    assert whole == {sum(record.run_ns for record in records)}
    assert abs(records[2].run_ns - whole.pop() * 4 / 7) <= 1


def test_a_second_observer_gets_nothing_that_was_launched_before_it_came(client, exe):
    gate, first, second = Gate(client), [], []
    client.observe(first.extend)
    gate.hold("running", stream=1)
    exe.execute([MATRIX], keyed("ended")).wait()
    client.observe(second.extend)
    exe.execute([MATRIX], keyed("later"))
    gate.open("running")
    client.close()
    assert {"running", "ended", "later"} <= {record.key for record in first}
    assert [record.key for record in second] == ["later"]


def test_a_result_that_is_kept_does_not_keep_the_executions_after_it():
    opened, payloads = threading.Event(), []

    class Completion:
        def block_until_ready(self):
            assert opened.wait(PATIENCE)

    class Untimed(ifrt.backend.Executable):
        asynchronous = True

        def run(self, args, launch):
            launch.completion = Completion()
            payloads.append(weakref.ref(launch.completion))
            return []

    class Slow(ifrt.backend.Backend):
        name = "slow"

        def compile(self, program, options):
            return Untimed(program)

    with ifrt.Client(Slow) as client, client.observe(len) as subscription:
        exe = client.compile(ifrt.Program.from_jax(lambda: ()))
        kept = exe.execute([])
        for _ in range(10):
            exe.execute([])
        opened.set()
        subscription.flush()
    WAITERS.drain()
    gc.collect()
    assert kept.wait() == [] and [payload() for payload in payloads[1:-1]] == [None] * 9


def test_a_program_with_kernels_has_a_run_time_on_a_device_without_probes():
    class LikeAGpu(CpuBackend):
        has_probes = False

    records = []
    with ifrt.Client(LikeAGpu) as client:
        gate = Gate(client)
        client.observe(records.extend)
        gate.hold("held")
        held_since = time.monotonic_ns()
        gate.exe.cost_analysis()  # anything, for time to pass
        held_ns = time.monotonic_ns() - held_since
        gate.open("held")
    assert records[-1].estimated and records[-1].run_ns >= held_ns


def test_each_batch_of_records_is_in_the_order_of_the_launches(client):
    arguments = [np.ones(4, "f4"), np.ones((200, 200), "f4")]
    pairs = [(client.compile(ifrt.Program.from_jax(lambda x: x @ x, x)), x) for x in arguments]
    batches = []
    with client.observe(batches.append) as subscription:
        for exe, x in pairs * 20:
            exe.execute([x]).wait()
        subscription.flush()
    ids = [[record.id for record in batch] for batch in batches]
    assert sum(map(len, ids)) == 40
    assert ids == [sorted(batch) for batch in ids]


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize(
    "reading",
    [ConnectionError("peer went away"), SystemExit(), None, ("a", "b", None, ()), (1, 2, 3, 4)],
)
def test_a_probe_that_fails_stops_no_other_record(reading, caplog):
    class Probe:
        def __init__(self, is_broken):
            self.reading = reading if is_broken else ifrt.backend.Timing.of_duration(1)

        def read(self):
            if isinstance(self.reading, BaseException):
                raise self.reading
            return self.reading

    def run(args, launch):
        launch.probe = Probe(launch.custom_options["profiling_key"] == 1)
        return args

    client, exe = compiled(toy(run, asynchronous=True))
    records = []
    with client.observe(records.extend) as subscription:
        for key in range(3):
            exe.execute([X], keyed(key))
            subscription.flush()
    middle = [] if reading == (1, 2, 3, 4) else [(1, True)]
    assert [(r.key, r.estimated) for r in records] == [(0, False), *middle, (2, False)]
    assert (subscription.dropped, len(caplog.records)) == (1 - len(middle), 2 - len(middle))


def test_executions_that_nobody_waits_for_are_measured_and_ready_when_recorded(client):
    x = np.ones((128, 128), np.float32)
    exe, results, seen = (
        client.compile(ifrt.Program.from_jax(lambda x: x @ x, x)),
        [],
        queue.Queue(),
    )
    with client.observe(lambda batch: [seen.put(record) for record in batch]):
        results += [exe.execute([x], keyed(n)) for n in range(100)]
        for _ in results:
            record = seen.get(timeout=PATIENCE)
            assert results[record.key].outputs[0].is_ready()
            assert record.estimated == (client.name != "cpu" or not ifrt_xla.has_probes())


def uses_every_lock(client, exe, serving_queue):
    """Does on another thread what would wait for each of our locks, if this thread held it."""

    def work():
        client.observe(len).close()
        client.compile(exe.program)
        ifrt.set_options(client.name, {})
        serving_queue.submit([X]).result()
        return True

    return ThreadPoolExecutor(1).submit(work).result(PATIENCE)


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize("code", ["hook", "hook of a failure", "observer", "status", "warning"])
def test_users_code_runs_under_no_lock_of_ours(code, monkeypatch):
    name = toy()
    client, exe = compiled(name)
    serving_queue, free, first = ifrt.serving.Queue(exe), queue.SimpleQueue(), threading.Lock()

    def users_code(*_, **__):
        if first.acquire(blocking=False):
            free.put(uses_every_lock(client, exe, serving_queue))

    if code == "observer":
        client.observe(users_code)
    elif code.startswith("hook"):
        client.observe(len, on_request=users_code)
    if code == "hook of a failure":
        serving_queue.submit([X], timeout=0)
    elif code == "warning":
        monkeypatch.setattr(warnings, "warn", users_code)
        ifrt.set_options(name, {"share": 0.9})
    else:
        status = exe.execute([X], ifrt.ExecuteOptions(fill_status=True)).status
        status.add_done_callback(users_code if code == "status" else id)
    assert free.get(timeout=PATIENCE)
    serving_queue.close()
    client.close()


def test_a_drop_is_logged_under_no_lock(client, exe, monkeypatch):
    def handle(_):
        other = ThreadPoolExecutor(1).submit(subscription._delivery.count_dropped, 0)
        free.append(other.exception(PATIENCE) is None)

    free, subscription = [], client.observe(len)
    monkeypatch.setattr(delivery, "MAX_BACKLOG", 0)
    monkeypatch.setattr(logging.getLogger("ifrt_py"), "handle", handle)
    exe.execute([MATRIX])
    subscription.flush()
    assert (free, subscription.dropped) == ([True], 1)
