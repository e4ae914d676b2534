import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import ifrt_py as ifrt
from gates import PATIENCE, keyed
from ifrt_py import extend
from ifrt_py.runtime.events import accounting, delivery
from ifrt_py.runtime.events.recorder import RECORDER
from ifrt_py.system.threads import OwnThread

X = np.arange(4, dtype=np.float32)
ERRORS = [getattr(ifrt, name) for name in ifrt.__all__ if name.endswith("Error")]


def compiled():
    client = ifrt.get_client("reference")
    return client, client.compile(ifrt.Program.from_jax(abs, X))


def keys(events, kind):
    return [each.custom_options.get("profiling_key") for each in events if type(each) is kind]


def test_a_stream_of_the_process_has_all_clients_and_one_of_a_client_only_its_own():
    (client, early), whole, own = compiled(), [], []
    with extend.subscribe(whole.extend) as process, extend.subscribe(own.extend, client) as stream:
        _, late = compiled()
        for key, exe in (("early", early), ("late", late), ("nothing", abs)):
            with ifrt.request(key):
                np.asarray(exe(X))
        process.flush(), stream.flush()
    assert keys(whole, ifrt.ExecutionRecord) == ["early", "late"]
    assert keys(whole, extend.RequestEnd) == ["early", "late", "nothing"]
    assert keys(own, ifrt.ExecutionRecord) == ["early"]
    assert keys(own, extend.RequestEnd) == ["early", "nothing"]
    assert [type(each) is extend.Compile for each in whole].count(True) == 1
    assert extend.Compile not in map(type, own)


def test_a_stream_of_the_process_outlives_a_client_and_keeps_none_alive():
    events = []
    with extend.subscribe(events.extend) as stream:
        client, exe = compiled()
        exe.execute([X], keyed("closed"))
        client.close()
        assert keys(events, ifrt.ExecutionRecord) == ["closed"]
        backend = weakref.ref(client.runtime.backend)
        stream.flush(), stream.flush()
        del client, exe
        gc.collect()
        assert backend() is None and not stream.is_closed


def test_a_stream_gets_no_end_from_before_it():
    first, second = [], []
    with extend.subscribe(first.extend):
        with ifrt.request("before"):
            pass
        with extend.subscribe(second.extend), ifrt.request("after"):
            pass
    assert keys(first, extend.RequestEnd) == ["before", "after"]
    assert keys(second, extend.RequestEnd) == ["after"]


def test_closing_one_clients_stream_leaves_anothers_outcomes_open():
    (client, _), (other, exe), events = compiled(), compiled(), []
    with extend.subscribe(events.extend, other) as stream:
        request = ifrt.Request(keyed("two steps"))
        exe.execute_for([request], [X]).wait()
        extend.subscribe(len, client).close()
        exe.execute_for([request], [X]).wait()
        stream.flush()
    (end,) = (each for each in events if type(each) is extend.RequestEnd)
    assert (end.executions, end.is_revision) == (2, False)


def test_a_fault_in_the_recorder_is_counted_and_stops_nothing(monkeypatch, caplog):
    (client, exe), records = compiled(), []
    with client.observe(records.extend) as subscription:
        with monkeypatch.context() as patch:
            patch.setattr(accounting, "epoch_offset", None)
            subscription.flush(PATIENCE)
        exe(X)
        subscription.flush(PATIENCE)
    assert len(records) == 1 and subscription.dropped > 0
    assert "the recorder lost some events" in caplog.text


def test_a_watcher_hears_of_open_and_later_clients_until_it_stops():
    (closed, _), (early, _), seen = compiled(), compiled(), []
    closed.close()
    stop = extend.watch_clients(seen.append)
    late, _ = compiled()
    stop()
    last, _ = compiled()
    assert [each.runtime in seen for each in (closed, early, late, last)] == [0, 1, 1, 0]


def test_a_foreign_call_is_an_execution_with_its_own_result_and_error():
    client, records = ifrt.get_client("reference"), []
    launcher = extend.ForeignLauncher(client.runtime, "f", client.devices, input_shapes=((2, 3),))
    with client.observe(records.extend), ifrt.request("k") as request:
        assert launcher.call(lambda launch: launch.start() and "answer") == "answer"
        with pytest.raises(ZeroDivisionError):
            launcher.call(lambda launch: launch.start() / 0)
    assert [(r.key, r.request_id, r.outcome, r.estimated, r.input_shapes) for r in records] == [
        ("k", request.request_id, outcome, False, ((2, 3),)) for outcome in ("ok", "failed")
    ]


def test_a_foreign_call_that_ends_later_may_return_a_generator():
    def run(launch):
        return (item for item in [launch.finish_later()])

    client = ifrt.get_client("reference")
    with client.observe(len):
        (finish,) = extend.ForeignLauncher(client.runtime, "f", client.devices).call(run)
        finish()


def test_a_signal_handler_may_flush_while_its_thread_opens_a_subscription():
    def open_and_flush():
        with RECORDER._lock:
            stream.flush()
        flushed.set()

    flushed, stream = threading.Event(), extend.subscribe(len)
    threading.Thread(target=open_and_flush, daemon=True).start()
    assert flushed.wait(PATIENCE)
    stream.close()


def test_a_stuck_observer_of_the_process_delays_only_the_first_client_that_closes(monkeypatch):
    monkeypatch.setattr(delivery, "CLOSE_SECONDS", 0.01)
    release, clients = threading.Event(), [ifrt.get_client("reference") for _ in range(3)]
    with extend.subscribe(lambda events: release.wait(PATIENCE)) as stream:
        with ifrt.request("k"):
            pass
        with mock.patch.object(stream._delivery, "wait", wraps=stream._delivery.wait) as wait:
            for client in clients:
                client.close()
        release.set()
    assert wait.call_count == 1


def test_a_subscription_that_is_interrupted_as_it_opens_is_not_left_open():
    client, _ = compiled()
    interruption = mock.patch.object(
        client.runtime, "expect_observers", side_effect=[None, KeyboardInterrupt]
    )
    with interruption, pytest.raises(KeyboardInterrupt):
        client.observe(len)
    assert client.runtime.inbox is None


def test_an_observers_thread_leaves_if_ctrl_c_comes_as_it_starts(monkeypatch):
    started = []

    def interrupted(work, name):
        started.append(OwnThread(work, name))
        raise KeyboardInterrupt

    monkeypatch.setattr(delivery, "OwnThread", interrupted)
    with pytest.raises(KeyboardInterrupt):
        extend.subscribe(len)
    started[0].join(PATIENCE)
    assert not started[0].is_alive()


def test_a_second_thread_of_the_recorder_takes_no_events(monkeypatch):
    threads, publish = set(), RECORDER._publish

    def noted(asked):
        threads.add(threading.get_ident())
        publish(asked)

    with extend.subscribe(len) as stream:
        OwnThread(RECORDER._serve, "ifrt-record")  # as after Ctrl-C at the start of the first
        monkeypatch.setattr(RECORDER, "_publish", noted)
        for _ in range(50):
            stream.flush()
        assert len(threads) == 1


def test_an_interrupted_foreign_call_leaves_nothing_to_wait_for():
    def interrupted(launch):
        launch.start()
        raise KeyboardInterrupt

    client, records = ifrt.get_client("reference"), []
    client.observe(records.extend)
    with pytest.raises(KeyboardInterrupt):
        extend.ForeignLauncher(client.runtime, "f", client.devices).call(interrupted)
    client.close()
    assert [record.outcome for record in records] == ["cancelled"]


@pytest.mark.parametrize("kind", [kind for kind in ERRORS if kind is not ifrt.Error])
def test_an_error_comes_back_from_its_code(kind):
    error = extend.error_from_code(extend.code_of(kind("text")), "text")
    assert (type(error), str(error)) == (kind, "text")


def test_an_unknown_code_is_an_execution_error():
    assert type(extend.error_from_code("NEWER", "text")) is ifrt.ExecutionError


def test_a_record_keeps_a_bounded_number_of_shapes_and_always_the_last():
    assert extend.recorded_shapes([(2, "batch"), (), (2, 3)]) == ((2, -1), (), (2, 3))
    kept = extend.recorded_shapes([*[(n,) for n in range(100)] * 2, (8, 128)])
    assert (len(kept), kept[-1]) == (16, (8, 128))
    assert extend.recorded_shapes([(4, 4)] * 50 + [(1,)]) == ((4, 4), (1,))
