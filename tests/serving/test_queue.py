import asyncio
import collections
import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import serving


def affine(weights, x):
    return x * weights["scale"] + weights["shift"]


def weights(value):
    return {"scale": np.full(3, value, np.float32), "shift": np.full(3, value, np.float32)}


def compiled(client):
    return client.compile(ifrt.Program.from_jax(affine, weights(0), np.ones(3, np.float32)))


def queue_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("ifrt-queue")}


def test_a_ticket_gives_the_outputs_of_execute(any_client):
    with serving.Queue(compiled(any_client).bind(weights(2))) as queue:
        for x in (np.arange(3, dtype=np.float32), any_client.put(np.arange(3, dtype=np.float32))):
            (output,) = queue.submit([x]).result()
            assert output.is_ready()
            assert np.asarray(output).tolist() == [2, 4, 6]


def test_to_host_gives_numpy_arrays(any_client):
    with serving.Queue(compiled(any_client).bind(weights(1)), to_host=True) as queue:
        (output,) = queue.submit([np.ones(3, np.float32)]).result()
    assert type(output) is np.ndarray


def test_a_typed_key_goes_from_one_ticket_to_the_next(client):
    key = jax.random.key(0)
    program = ifrt.Program.from_jax(lambda key: jax.random.fold_in(key, 1), key)
    with serving.Queue(client.compile(program), to_host=True) as queue:
        (got,) = queue.submit(queue.submit([key]).result()).result()
    assert got == jax.random.fold_in(jax.random.fold_in(key, 1), 1)


def test_a_host_buffer_is_the_callers_again_when_submit_returns(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        buffer = np.array([5], np.float32)
        tickets = [queue.submit([buffer]) for _ in range(4)]
        buffer[0] = 99
        gate.allow()
    assert [np.asarray(ticket.result()[0]) for ticket in tickets] == [10] * 4


def test_higher_priority_goes_first_and_equals_keep_their_order(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        for key, priority in [("low", -1), ("a", 0), ("high", 5), ("b", 0)]:
            gate.submit(queue, key, priority=priority)
        gate.allow()
    assert gate.launches == [["busy"], ["high"], ["a"], ["b"], ["low"]]


def test_an_expired_request_never_reaches_the_backend_and_has_a_record(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        with pytest.raises(ifrt.DeadlineExceededError, match=r"double.*'late'.*never launched"):
            gate.submit(queue, "late", timeout=0.01).result()
        gate.allow()
    assert gate.launches == [["busy"]]
    record = gate.record("late")
    assert record.error.startswith("DeadlineExceededError")
    assert (record.execution_id, record.run_ns) == (None, 0)
    assert record.queue_ns >= 10_000_000


@pytest.mark.parametrize("timeout", [0, -1.5])
def test_a_deadline_in_the_past_stops_a_request_even_on_an_idle_device(gate, timeout):
    with serving.Queue(gate.compile()) as queue, pytest.raises(ifrt.DeadlineExceededError):
        gate.submit(queue, "late", timeout=timeout).result()
    assert gate.launches == []


def test_an_earlier_deadline_fires_before_a_later_one_that_came_first(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        patient = gate.submit(queue, "patient", timeout=float("inf"))
        with pytest.raises(ifrt.DeadlineExceededError, match="never launched"):
            gate.submit(queue, "hasty", timeout=0.01).result(30)
        gate.allow()
    assert patient.result()


def test_a_deadline_fires_and_names_the_execution_while_the_device_hangs(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        ticket = gate.submit(queue, "stuck", timeout=0.5)
        gate.started()
        with pytest.raises(ifrt.DeadlineExceededError, match=r"double.*'stuck'.*still running"):
            ticket.result()
        assert queue.in_flight == 1
    gate.allow()
    assert gate.record("stuck").execution_id is not None
    with pytest.raises(ifrt.DeadlineExceededError):
        ticket.result()


def test_a_deadline_fires_while_a_transfer_hangs(gate):
    released = threading.Event()
    gate.on_transfer = lambda: released.wait(30)
    with serving.Queue(gate.compile()) as queue:
        tickets = [gate.submit(queue, key, timeout=0.05) for key in "ab"]
        for ticket in tickets:
            with pytest.raises(ifrt.DeadlineExceededError):
                ticket.result()
        released.set()


def test_a_deadline_costs_no_place_in_line_after_a_long_execution(gate, monkeypatch):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        hurried = gate.submit(queue, "hurried", timeout=150)
        gate.submit(queue, "timely", timeout=1000)
        gate.submit(queue, "untimed")
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 100)
        gate.allow()
    assert gate.launches == [["busy"], ["hurried"], ["timely"], ["untimed"]] and hurried.result()


def test_a_cancelled_request_never_reaches_the_backend_and_has_a_record(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        running = gate.occupy(queue)
        ticket = gate.submit(queue, "withdrawn")
        assert "pending" in repr(ticket)
        assert ticket.cancel() and ticket.cancel() and ticket.done()
        assert not running.cancel()
        assert ticket.waited is None and running.waited > 0
        gate.allow()
    with pytest.raises(ifrt.CancelledError, match="'withdrawn'"):
        ticket.result()
    assert running.result() and not running.cancel()
    assert gate.launches == [["busy"]]
    assert gate.record("withdrawn").error.startswith("CancelledError")


def test_a_timeout_of_result_leaves_the_request_alone(gate):
    with serving.Queue(gate.compile()) as queue:
        ticket = gate.occupy(queue)
        with pytest.raises(ifrt.DeadlineExceededError, match="goes on"):
            ticket.result(timeout=0)
        gate.allow()
        assert np.asarray(ticket.result()[0]) == 2


@pytest.mark.parametrize(("max_in_flight", "max_waiting"), [(1, 0), (1, 2), (3, 2)])
def test_a_full_queue_refuses_and_a_withdrawal_makes_room(gate, max_in_flight, max_waiting):
    with serving.Queue(gate.compile(), max_in_flight, max_waiting) as queue:
        tickets = [gate.submit(queue, i) for i in range(max_in_flight + max_waiting)]
        with pytest.raises(ifrt.ResourceExhaustedError, match=f"max_waiting={max_waiting}"):
            gate.submit(queue, "extra")
        assert queue.refused == 1 and queue.in_flight <= max_in_flight
        if max_waiting:
            assert tickets[-1].cancel()
            gate.submit(queue, "extra")
        gate.allow()
    assert len(gate.launches) == max_in_flight + max_waiting


def test_another_stream_overtakes_within_the_places_in_flight(gate):
    with serving.Queue(gate.compile(), max_in_flight=2) as queue:
        gate.occupy(queue)
        options = ifrt.ExecuteOptions(execution_stream_id=1, custom_options={"profiling_key": "b"})
        queue.submit([np.ones(1, np.float32)], options)
        assert gate.started() == ["b"]
        gate.allow()


def test_close_drains_and_then_refuses(gate):
    before = queue_threads()
    queue = serving.Queue(gate.compile(), max_in_flight=1)
    tickets = [gate.submit(queue, i) for i in range(5)]
    threads = queue_threads() - before
    gate.allow()
    queue.close()
    assert all(ticket.done() and ticket.result() for ticket in tickets)
    with pytest.raises(ifrt.FailedPreconditionError, match="closed"):
        gate.submit(queue, "late")
    queue.close()
    for thread in threads:
        thread.join(30)
    assert queue_threads() <= before


def test_close_can_cancel_what_waits_and_finish_what_runs(gate):
    queue = serving.Queue(gate.compile(), max_in_flight=1)
    running, waiting = gate.occupy(queue), gate.submit(queue, "waiting")
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(queue.close, cancel=True)
        with pytest.raises(ifrt.CancelledError, match="closed"):
            waiting.result()
        assert not closing.done()
        gate.allow()
    assert running.result() and gate.launches == [["busy"]]


def test_close_with_a_timeout_ends_every_ticket_on_a_hung_device(gate):
    queue = serving.Queue(gate.compile(), max_in_flight=1)
    running, waiting = gate.occupy(queue), gate.submit(queue, "waiting")
    queue.close(timeout=0.01)
    with pytest.raises(ifrt.DeadlineExceededError, match="'busy'"):
        running.result(0)
    with pytest.raises(ifrt.CancelledError):
        waiting.result(0)


def test_a_dropped_queue_finishes_its_work_and_leaves_no_thread(gate):
    before = queue_threads()
    ticket = gate.submit(serving.Queue(gate.compile()), "orphan")
    gc.collect()
    gate.allow()
    assert ticket.result(30)
    for thread in queue_threads() - before:
        thread.join(30)
    assert queue_threads() <= before


def test_a_kept_ticket_does_not_keep_its_arguments(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        array = gate.client.put(np.ones(1, np.float32))
        ticket, reference = queue.submit([array]), weakref.ref(array)
        del array
        ticket.cancel()
        assert reference() is None
        gate.allow()


def test_a_failure_reaches_its_own_ticket_alone(gate):
    gate.allow()
    with serving.Queue(gate.compile()) as queue:
        bad, good = gate.submit(queue, "bad", [-1]), gate.submit(queue, "good")
    with pytest.raises(ifrt.ExecutionError, match=r"'bad'.*negative input"):
        bad.result()
    assert good.result()
    assert "negative input" in gate.record("bad").error


def test_an_argument_deleted_while_waiting_fails_its_ticket_with_a_record(gate):
    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        array = gate.client.put(np.ones(1, np.float32))
        with ifrt.custom_options({"profiling_key": "gone"}):
            ticket = queue.submit([array])
        array.delete()
        gate.allow()
    with pytest.raises(ifrt.InvalidArgumentError, match="deleted"):
        ticket.result()
    assert "deleted" in gate.record("gone").error


def test_a_queued_request_donates_as_execute_does(client):
    program = ifrt.Program.from_jax(lambda x: x + 1, np.ones(3, np.float32), donate_argnums=0)
    given, kept = client.put([np.ones(3, np.float32)] * 2)
    with serving.Queue(client.compile(program)) as queue:
        queue.submit([given])
        queue.submit([kept], ifrt.ExecuteOptions(non_donatable_input_indices=[0]))
    assert given.is_deleted() and not kept.is_deleted()


ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: q.submit([]), "expected 1 arguments"),
        (lambda q: q.submit(ONE), "should be a list"),
        (lambda q: q.submit([np.ones(1)]), r"float32\[1\], got float64"),
        (lambda q: q.submit([ONE], {"a": 1}), "ExecuteOptions"),
        (lambda q: q.submit([ONE], timeout=float("nan")), "timeout should be"),
        (lambda q: q.submit([ONE], timeout="1"), "timeout should be"),
        (lambda q: q.submit([ONE], priority=1.5), "priority should be"),
        (lambda q: q.submit([ONE], ifrt.ExecuteOptions(0, [3])), "non_donatable"),
        (lambda q: q.close(timeout="soon"), "timeout should be"),
        (lambda q: serving.Queue(q), "LoadedExecutable or Buckets"),
    ],
)
def test_bad_input_is_refused_at_once(gate, call, message):
    with (
        serving.Queue(gate.compile()) as q,
        pytest.raises(ifrt.InvalidArgumentError, match=message),
    ):
        call(q)
    assert gate.records() == []


@pytest.mark.parametrize(
    "settings", [{"max_in_flight": 0}, {"max_waiting": -1}, {"max_waiting": None}, {"batching": 8}]
)
def test_bad_settings_are_refused_by_name(gate, settings):
    with pytest.raises(ifrt.InvalidArgumentError, match=next(iter(settings))):
        serving.Queue(gate.compile(), **settings)


def test_each_tasks_ambient_options_follow_its_request(gate):
    async def ask(queue, number):
        with ifrt.custom_options({"profiling_key": number}):
            ticket = queue.submit([np.array([number], np.float32)])
        return np.asarray((await ticket)[0]).item()

    async def main():
        async with serving.Queue(gate.compile()) as queue:
            return await asyncio.gather(*(ask(queue, number) for number in range(20)))

    gate.allow()
    assert asyncio.run(main()) == list(range(0, 40, 2))
    assert gate.launches == [[number] for number in range(20)]


def test_cancelling_the_task_cancels_the_request(gate):
    async def main(queue):
        ticket = gate.submit(queue, "withdrawn")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ticket, 0.01)
        return ticket

    with serving.Queue(gate.compile(), max_in_flight=1) as queue:
        gate.occupy(queue)
        ticket = asyncio.run(main(queue))
        gate.allow()
    assert "CancelledError" in repr(ticket) and gate.launches == [["busy"]]


def test_tickets_wake_their_own_loops_and_outlive_a_closed_one(gate):
    async def collect(tickets):
        return [np.asarray(outputs[0]).item() for outputs in await asyncio.gather(*tickets)]

    with serving.Queue(gate.compile(4), 1, batching=serving.Batching()) as queue:
        running = gate.occupy(queue)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(running, 0.01))
        tickets = [gate.submit(queue, number, [number]) for number in range(8)]
        with ThreadPoolExecutor() as pool:
            loops = [pool.submit(asyncio.run, collect(tickets[start::2])) for start in (0, 1)]
            gate.allow()
    assert [loop.result() for loop in loops] == [[0, 4, 8, 12], [2, 6, 10, 14]]
    assert running.result()


def test_no_transfer_or_compile_happens_on_the_event_loop(gate):
    x = serving.Padded(["n"], "float32")
    buckets = serving.Buckets(
        gate.client, lambda x: x * 2, x, sizes={"n": [1, 2, 4]}, on_demand=True
    )
    gate.threads.clear()
    gate.allow()

    async def main():
        async with serving.Queue(buckets) as queue:
            return await gate.submit(queue, "new shape", [1, 2, 3])

    assert asyncio.run(main())[0].tolist() == [2, 4, 6]
    assert len(gate.threads) == 2 and threading.current_thread() not in gate.threads


@pytest.mark.parametrize("batching", [None, serving.Batching(max_delay=0.001)])
def test_under_any_mix_of_events_every_ticket_ends_once_with_one_record(gate, batching):
    queue = serving.Queue(gate.compile(4 if batching else 1), 2, 16, batching=batching)
    gate.allow()

    def caller(seed):
        chance, tickets = random.Random(seed), {}
        for number in range(seed * 1000, seed * 1000 + 200):
            timeout = chance.choice([None, 0, 0.0005, 0.005])
            try:
                ticket = tickets[number] = gate.submit(
                    queue, number, [number], timeout=timeout, priority=chance.randrange(3)
                )
                chance.choice([ticket.cancel, ticket.done, ticket.result])()
            except ifrt.Error:
                continue
        if seed == 0:
            queue.close(cancel=True)
        return tickets

    with ThreadPoolExecutor(4) as pool:
        tickets = collections.ChainMap(*pool.map(caller, range(4)))
    launched = [key for keys in gate.launches for key in keys]
    assert len(launched) == len(set(launched))
    assert sorted(record.key for record in gate.records()) == sorted(tickets)
    for number, ticket in tickets.items():
        try:
            assert np.asarray(ticket.result(0)[0]) == 2 * number
        except (ifrt.CancelledError, ifrt.DeadlineExceededError) as error:
            assert ticket.done()
            assert "still running" in str(error) or number not in launched


def test_swapped_weights_are_seen_whole_and_need_no_compile(any_client, monkeypatch):
    x, stop = np.ones(3, np.float32), threading.Event()

    def load(queue):
        seen = []
        while not stop.is_set() or not seen:
            seen.append(np.asarray(queue.submit([x]).result()[0])[0])
        return seen

    queue = serving.Queue(compiled(any_client).bind(weights(1)))
    monkeypatch.setattr(ifrt.Client, "compile", None)
    with queue, ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(load, queue) for _ in range(2)]
        try:
            for version in range(3, 60, 2):
                queue.swap_weights(weights(version))
                assert np.asarray(queue.submit([x]).result()[0])[0] == 2 * version
        finally:
            stop.set()
    for seen in (future.result() for future in loads):
        assert seen == sorted(seen)
        assert all(value % 4 == 2 for value in seen)  # a mix of neighbours gives a multiple of 4


def test_rebind_leaves_the_old_executable_and_shares_arrays_without_a_copy(any_client):
    old, x = compiled(any_client).bind(weights(1)), np.ones(3, np.float32)
    new = old.rebind(weights(2))
    assert [np.asarray(exe(x))[0] for exe in (old, new)] == [2, 4]
    again = old.rebind(dict(zip(["scale", "shift"], new.bound_arrays, strict=True)))
    assert list(map(id, again.bound_arrays)) == list(map(id, new.bound_arrays))


def test_bad_weights_are_refused_and_the_old_ones_stay(client):
    with serving.Queue(compiled(client).bind(weights(1))) as queue:
        with pytest.raises(ifrt.InvalidArgumentError, match=r"weights\['shift'\]"):
            queue.swap_weights({**weights(5), "shift": np.ones(4, np.float32)})
        with pytest.raises(ifrt.InvalidArgumentError, match="1 arguments are bound"):
            queue.swap_weights()
        assert np.asarray(queue.submit([np.ones(3, np.float32)]).result()[0])[0] == 2


@pytest.mark.slow
def test_a_process_exits_cleanly_with_work_in_its_queue_and_a_child_is_refused(python):
    output = python(
        """
        import os, sys, warnings
        import numpy as np
        import ifrt_py as ifrt

        assert ifrt.serving.Queue and "jax" not in sys.modules
        x = np.ones((600, 600), np.float32)
        exe = ifrt.get_client("cpu").compile(ifrt.Program.from_jax(lambda x: x @ x @ x, x))
        queue = ifrt.serving.Queue(exe)
        tickets = [queue.submit([x]) for _ in range(30)]
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            try:
                queue.submit([x])
            except ifrt.FailedPreconditionError as error:
                queue.close()
                print(error, flush=True)
            os._exit(0)
        os.wait()
        tickets = [queue.submit([x]) for _ in range(30)]
    """,
        fresh=True,
    )
    assert "forked" in output


def test_an_interrupted_submit_leaves_nothing_for_close_to_wait_for(client, monkeypatch):
    from ifrt_py.serving.admission.admission import Admission

    def interrupt(*_):
        raise KeyboardInterrupt

    queue = serving.Queue(client.compile(ifrt.Program.from_jax(abs, 1)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Admission, "enqueue", interrupt)
        queue.submit([1])
    assert queue.submit([-2]).result(60)[0] == 2
    queue.close()


def test_under_overload_a_request_short_of_time_is_not_launched_behind_running_work(gate):
    with serving.Queue(gate.compile(), max_in_flight=2) as queue:
        scheduler = queue._scheduler
        gate.occupy(queue)
        with queue._admission.lock:
            ticket = gate.submit(queue, "hurried", timeout=600)
            (job,) = queue._admission.backlog
            for _ in range(2):
                queue._admission.backlog.note_execution([job], 500, now=job.deadline + 1)
            assert (queue.waiting, scheduler._choose()) == (1, ([], 0))
        gate.allow()
        assert np.asarray(ticket.result(60)[0]) == 2
