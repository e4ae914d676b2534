"""An execution finishes once, and a client closes its backend last."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import ifrt_py as ifrt
import ifrt_xla
from gates import MATRIX, PATIENCE, keyed
from ifrt_py.runtime.execution import client_state
from ifrt_py.runtime.execution.client_state import Phase
from ifrt_py.runtime.execution.state import WAITERS
from own_backends import X, compiled, toy

pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.mark.parametrize("kind", [{}, {"inline": True}, {"asynchronous": True}])
def test_a_run_that_raises_runs_once_and_its_error_is_the_executions(kind):
    runs = []

    def run(args, launch):
        runs.append(launch.id)
        raise RuntimeError("ECC error")

    client, exe = compiled(toy(run, **kind))
    records = []
    client.observe(records.extend)
    result = exe.execute([X], keyed("k"))
    with pytest.raises(ifrt.ExecutionError, match=r"'k'.*ECC error"):
        result.wait()
    client.close()
    assert [record.id for record in records if "ECC" in record.error] == runs
    assert len(runs) == 1


@pytest.fixture
def device():
    """A client whose backend finishes its own launches, and the functions that do it."""
    finishers = []
    name = toy(
        lambda args, launch: finishers.append(launch.finish_later()) or args, asynchronous=True
    )
    client, exe = compiled(name)
    yield client, exe, finishers
    for finish in finishers:
        finish()


def test_a_backend_finishes_a_launch_with_no_thread_waiting_for_it(device, monkeypatch):
    client, exe, finishers = device
    monkeypatch.setattr(WAITERS, "submit", None)
    records = []
    subscription = client.observe(records.extend)
    timed, failed, untimed = (exe.execute([X], keyed(n)) for n in range(3))
    with pytest.raises(ifrt.DeadlineExceededError):
        timed.wait(0)
    finishers[0](timing=ifrt.backend.Timing.of_duration(240, counters={"bytes": 8}))
    threading.Thread(target=finishers[1], args=(MemoryError("full"),)).start()
    finishers[2]()
    finishers[2](RuntimeError("too late to count"))
    assert timed.wait() and untimed.wait()
    with pytest.raises(ifrt.ResourceExhaustedError, match="full"):
        failed.wait()
    subscription.flush()
    records.sort(key=lambda record: record.key)
    assert (records[0].run_ns, records[0].counters) == (240, {"bytes": 8})
    assert [(r.estimated, bool(r.error)) for r in records] == [
        (False, False),
        (True, True),
        (True, False),
    ]


def test_close_waits_for_launches_that_finish_out_of_order(device):
    client, exe, finishers = device
    status = exe.execute([X], ifrt.ExecuteOptions(fill_status=True)).status
    exe.execute([X])
    finishers[1]()
    with ThreadPoolExecutor(1) as threads:
        closing = threads.submit(client.close)
        with pytest.raises(TimeoutError):
            closing.result(0.05)
        finishers[0]()
    assert status.result(PATIENCE) is None


CALLS = {
    "execute": lambda client, exe: exe.execute([X]).wait(),
    "bind": lambda client, exe: exe.bind(X),
    "put": lambda client, exe: client.put(X),
}


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_close_waits_for_a_call_in_progress_and_refuses_new_ones(call, inline):
    log, inside, go = [], threading.Event(), threading.Event()

    def to_device(self, host, device):
        inside.set()
        assert go.wait(PATIENCE)
        log.append("copy")
        return np.array(host)

    def run(args, launch):
        log.append("run")
        return args

    name = toy(run, inline=inline, to_device=to_device, close=lambda _: log.append("close"))
    client, exe = compiled(name)
    with ThreadPoolExecutor(3) as threads:
        calling = threads.submit(CALLS[call], client, exe)
        assert inside.wait(PATIENCE)
        closings = [threads.submit(client.close) for _ in range(2)]
        with pytest.raises(TimeoutError):
            closings[0].result(0.05)
        assert client.runtime.phase is Phase.CLOSING
        with pytest.raises(ifrt.FailedPreconditionError, match="closed"):
            CALLS[call](client, exe)
        go.set()
        for future in (calling, *closings):
            future.result(PATIENCE)
    assert log == ["copy", *["run"] * (call == "execute"), "close"]


@pytest.mark.parametrize("inline", [False, True])
def test_a_close_from_inside_a_call_leaves_the_backend_to_a_later_one(inline):
    log, records = [], []
    name = toy(
        lambda a, _: log.append("run") or a, inline=inline, close=lambda _: log.append("close")
    )
    client, exe = compiled(name)
    client.observe(records.extend, on_request=lambda *_: client.close())
    exe.execute([X]).wait()
    assert (log, "closed" in repr(client)) == (["run"], True)
    client.close()
    assert (log, len(records)) == (["run", "close"], 1)


def test_each_backend_is_closed_once_at_exit_after_its_work(python):
    code = """
        import gc
        from own_backends import X, compiled, toy

        def client_called(label, close=print):
            run = lambda args, launch: print("run", label) or args
            client, exe = compiled(toy(run, close=lambda _: close("close", label)))
            exe.execute([X]).wait()
            return client

        kept = client_called("kept")
        client_called("closed").close()
        client_called("dropped")
        broken = client_called("broken", close=lambda *_: 1 / 0)
        gc.collect()
        print("leaving")
    """
    before, _, after = python(code).partition("leaving\n")
    assert [line for line in before.splitlines() if "run" not in line] == ["close closed"]
    assert sorted(after.splitlines()) == ["close dropped", "close kept"]


@pytest.mark.parametrize("action", ["wait", "close", "flush"])
@pytest.mark.parametrize("where", ["host_callback", "jax.debug.callback", "a stream"])
def test_an_execution_that_waits_for_its_own_client_gets_an_error(where, action):
    errors = queue.SimpleQueue()

    def wait(*_):
        with pytest.raises(ifrt.FailedPreconditionError, match="would wait for itself") as caught:
            getattr(subscription if action == "flush" else client, action)()
        errors.put(caught.value)

    def function(x):
        if where == "host_callback":
            ifrt_xla.host_callback(wait, None, x @ x)
        else:
            jax.debug.callback(wait, x @ x)
        return x

    if where == "a stream":
        (client, exe), x = compiled(toy(lambda args, launch: wait() or args)), X
    else:
        client, x = ifrt.get_client(), MATRIX
        exe = client.compile(ifrt.Program.from_jax(function, x))
    with client, client.observe(len) as subscription:
        for _ in range(2):
            exe.execute([x]).wait(PATIENCE)
        assert errors.qsize() == 2


def test_threads_that_start_together_share_one_set_up(python):
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import jax, numpy as np, ifrt_py as ifrt

        registered, register = [], jax.ffi.register_ffi_target
        def counted(name, *args, **kwargs):
            registered.append(name)
            threading.Event().wait(0.01)  # lets the other threads in
            return register(name, *args, **kwargs)
        jax.ffi.register_ffi_target = counted
        sys.setswitchinterval(1e-6)
        together = threading.Barrier(8)

        def serve(n):
            together.wait()
            options = ifrt.ExecuteOptions(custom_options={"n": n})
            with ifrt.get_client("cpu") as client, client.observe(len):
                return int(client.compile(ifrt.Program.from_jax(abs, 1))(-n, options=options))

        print(*ThreadPoolExecutor(8).map(serve, range(8)), len(registered) == len(set(registered)))
    """
    assert python(code) == "0 1 2 3 4 5 6 7 True\n"


def test_a_client_that_is_collected_late_in_the_exit_raises_nothing(monkeypatch):
    client = ifrt.get_client("reference")
    client.close()
    with monkeypatch.context() as late:
        late.setattr(client_state, "Phase", None)  # as Python does
        client.runtime.__del__()
    assert client.runtime not in client_state._dropped
