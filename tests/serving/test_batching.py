import functools
import threading

import jax
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from ifrt_py import serving


def batcher(gate, rows=4, max_in_flight=1, **settings):
    return serving.Queue(gate.compile(rows), max_in_flight, batching=serving.Batching(**settings))


def test_waiting_requests_share_an_execution_and_get_their_own_rows(gate):
    with batcher(gate) as queue:
        gate.occupy(queue)
        values = {"a": [1], "b": [2, 3], "c": [4, 5], "d": [6]}
        tickets = {key: gate.submit(queue, key, rows) for key, rows in values.items()}
        gate.allow()
    assert gate.launches == [["busy"], ["a", "b", "d"], ["c"]]
    for key, ticket in tickets.items():
        (output,) = ticket.result()
        assert output.tolist() == [2 * value for value in values[key]]
        assert output.base is None


def test_nothing_waits_while_the_device_is_idle(gate):
    gate.allow()
    with batcher(gate, max_in_flight=2, max_delay=3600) as queue:
        for key in range(20):
            gate.submit(queue, key).result(30)
    assert gate.launches == [[key] for key in range(20)]


@pytest.mark.parametrize(
    ("settings", "members"),
    [({"max_delay": 3600, "max_size": 2}, ["a", "b"]), ({"max_delay": 0.01}, ["a"])],
)
def test_behind_a_busy_device_a_batch_goes_at_its_size_or_its_delay(gate, settings, members):
    with batcher(gate, max_in_flight=2, **settings) as queue:
        gate.occupy(queue)
        for key in members:
            own = ifrt.ExecuteOptions(execution_stream_id=1, custom_options={"profiling_key": key})
            queue.submit([np.ones(1, np.float32)], own)
        assert gate.started() == members
        gate.allow()


def test_each_member_has_its_own_record_and_the_shares_add_up(gate):
    with batcher(gate) as queue:
        gate.occupy(queue)
        for number, rows in enumerate([[1], [2, 3, 4]]):
            custom = {"profiling_key": number, "tenant": f"t{number}"}
            options = ifrt.ExecuteOptions(launch_id=number + 7, custom_options=custom)
            queue.submit([np.array(rows, np.float32)], options)
        gate.allow()
    small, large = gate.record(0), gate.record(1)
    assert [(r.launch_id, r.custom_options["tenant"]) for r in (small, large)] == [
        (7, "t0"),
        (8, "t1"),
    ]
    assert small.execution_id == large.execution_id and small.batch_size == 2
    whole = small.run_ns + small.shared_ns
    assert small.run_ns + large.run_ns == whole > 0
    assert small.run_ns == whole // 4


def test_options_never_decide_who_is_batched(gate):
    with batcher(gate) as queue:
        gate.occupy(queue)
        for options in [
            None,
            ifrt.ExecuteOptions(custom_options={"profiling_key": "x", "gated.verbose": True}),
            ifrt.ExecuteOptions(3, [0], True, 9, {"profiling_key": "y", "priority": 5}),
        ]:
            queue.submit([np.ones(1, np.float32)], options)
        gate.allow()
    assert gate.launches[1:] == [[None, "x", "y"]]


def test_a_members_deadline_cancellation_or_bad_shape_harms_no_other(gate):
    with batcher(gate) as queue:
        gate.occupy(queue)
        first = gate.submit(queue, "first")
        gate.submit(queue, "cancelled").cancel()
        with pytest.raises(ifrt.DeadlineExceededError):
            gate.submit(queue, "late", timeout=0.01).result()
        with pytest.raises(ifrt.InvalidArgumentError, match="largest bucket has batch 4"):
            gate.submit(queue, "huge", range(5))
        last = gate.submit(queue, "last", [3])
        gate.allow()
    assert gate.launches[1:] == [["first", "last"]]
    assert (first.result()[0], last.result()[0]) == (2, 6)


def test_a_deadline_during_the_batch_ends_that_member_alone(gate):
    with batcher(gate) as queue:
        gate.occupy(queue)
        hasty, patient = gate.submit(queue, "hasty", timeout=0.5), gate.submit(queue, "patient")
        gate.submit(queue, "later", priority=-1, values=range(4))
        gate.allow(1)
        assert "patient" in gate.started()
        with pytest.raises(ifrt.DeadlineExceededError):
            hasty.result()
        gate.allow()
    assert patient.result()[0] == 2


def test_a_member_withdrawn_while_its_batch_is_padded_stays_off_the_device(gate, monkeypatch):
    padding, resume, full = threading.Event(), threading.Event(), np.full

    def slow_full(*args):
        padding.set()
        assert resume.wait(30)
        return full(*args)

    with batcher(gate) as queue:
        gate.occupy(queue)
        monkeypatch.setattr(np, "full", slow_full)
        withdrawn, staying = gate.submit(queue, "withdrawn"), gate.submit(queue, "staying")
        gate.allow()
        assert padding.wait(30) and withdrawn.cancel()
        resume.set()
    assert staying.result()[0] == 2 and gate.launches[1:] == [["staying"]]


def test_values_that_fail_a_batch_fail_only_their_own_request(gate):
    with batcher(gate) as queue:
        gate.occupy(queue)
        with ifrt.custom_options({"tenant": "acme"}):
            good, bad = gate.submit(queue, "good"), gate.submit(queue, "bad", [-1])
        gate.allow()
    assert good.result()[0] == 2
    with pytest.raises(ifrt.ExecutionError, match=r"key 'bad'\) failed"):
        bad.result()
    assert gate.launches[1:] == [["good", "bad"], ["good"], ["bad"]]
    failed, repeated = (record for record in gate.records() if record.key == "good")
    assert failed.error and not repeated.error and failed.id != repeated.id
    assert repeated.custom_options["tenant"] == "acme"


def test_an_input_that_is_still_being_computed_holds_up_no_other_request(gate):
    pending = gate.compile().execute([np.array([-1], np.float32)]).outputs[0]
    gate.started()
    with batcher(gate) as queue:
        blocked = queue.submit([pending])
        gate.submit(queue, "free")
        assert gate.started() == ["free"]
        gate.allow()
    with pytest.raises(ifrt.InvalidArgumentError, match=r"argument 0.*negative input"):
        blocked.result()


def test_no_member_makes_the_others_wider_and_smaller_ones_fill_spare_rows(gate):
    x = serving.Padded(["batch", "length"], "float32")
    sizes = {"batch": [1, 4, 8], "length": [2, 4, 64]}
    buckets = serving.Buckets(gate.client, lambda x: x * 2, x, sizes=sizes)
    with serving.Queue(buckets, 1, batching=serving.Batching()) as queue:
        gate.submit(queue, "busy", [[1]])
        gate.started()
        lengths = {"a": 3, "long": 60, "x": 1, "y": 2, "z": 1, "b": 4}
        tickets = {key: gate.submit(queue, key, [range(n)]) for key, n in lengths.items()}
        gate.allow()
    assert gate.launches[1:] == [["a", "b", "x", "y"], ["long"], ["z"]]
    for key, ticket in tickets.items():
        assert ticket.result()[0].tolist() == [list(range(0, 2 * lengths[key], 2))]


ROWS = np.ones((4, 2), np.float32)


@pytest.mark.parametrize(
    ("fn", "examples", "settings", "message"),
    [
        (lambda x: x.sum(), [ROWS], {}, "output 0.*for each row"),
        (lambda: ROWS, [], {}, "cannot be batched"),
        (lambda x: x, [ROWS], {"max_size": 5}, "at most 4 rows"),
        (lambda x: x, [ROWS], {"max_size": 0}, "max_size should be at least 1"),
        (lambda x: x, [ROWS], {"unchecked": "no"}, "True or False"),
        (lambda x: x, [ROWS], {"max_delay": None}, "max_delay should be"),
    ],
)
def test_what_cannot_be_batched_is_refused_at_the_start(gate, fn, examples, settings, message):
    exe = gate.client.compile(ifrt.Program.from_jax(fn, *examples))
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        serving.Queue(exe, batching=serving.Batching(**settings))


def test_rows_may_be_any_axis_under_any_name(any_client):
    x = serving.Padded([2, "items"], "float32")
    buckets = serving.Buckets(any_client, lambda x: x.T + 1, x, sizes={"items": [8]})
    with pytest.raises(ifrt.InvalidArgumentError, match="among 'items'"):
        serving.Queue(buckets, batching=serving.Batching())
    inputs = [np.arange(2 * n, dtype=np.float32).reshape(2, n) for n in (1, 3, 2, 8, 1)]
    with serving.Queue(buckets, batching=serving.Batching(dimension="items")) as queue:
        tickets = [queue.submit([x]) for x in inputs]
    for x, ticket in zip(inputs, tickets, strict=True):
        np.testing.assert_array_equal(ticket.result()[0], x.T + 1)


def test_sharded_models_are_padded_batched_and_swapped():
    with ifrt.get_client("cpu", device_count=4) as client:
        mesh = jax.sharding.Mesh(np.array(client.devices).reshape(2, 2), ("data", "model"))

        def over(*axes):
            return jax.sharding.NamedSharding(mesh, jax.P(*axes))

        def project(w, x):
            return x @ w

        w = np.arange(12, dtype=np.float32).reshape(3, 4)
        w_spec = jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=over(None, "model"))
        x_spec = jax.ShapeDtypeStruct((4, 3), w.dtype, sharding=over("data"))
        padded = serving.Padded(["batch", 3], w.dtype, sharding=over("data"))
        inputs = [np.full((rows, 3), rows, np.float32) for rows in (1, 3, 2, 4)]
        for model in (
            client.compile(ifrt.Program.from_jax(project, w_spec, x_spec)),
            serving.Buckets(client, project, w_spec, padded, sizes={"batch": [2, 4]}),
            serving.Buckets(client, project, w, padded, sizes={"batch": [2, 4]}),
        ):
            with serving.Queue(model.bind(w), batching=serving.Batching()) as queue:
                for weights in (w, -w):
                    queue.swap_weights(weights)
                    for x, ticket in [(x, queue.submit([x])) for x in inputs]:
                        np.testing.assert_array_equal(ticket.result()[0], x @ weights)
            with serving.Queue(model.bind(w)) as queue:
                (output,) = queue.submit([client.put(inputs[-1], over("data"))]).result()
                np.testing.assert_array_equal(output, inputs[-1] @ w)


def test_a_trace_finds_the_batchs_ops_for_each_member(any_client):
    x = serving.Padded(["batch", 8], "float32")
    buckets = serving.Buckets(any_client, lambda x: jax.nn.softmax(x), x, sizes={"batch": [4]})
    # The queue's lock holds back the launcher until all three are waiting.
    with (
        ifrt_profiling.trace(any_client) as trace,
        serving.Queue(buckets, batching=serving.Batching()) as queue,
        queue._admission.lock,
    ):
        for key in "abc":
            with ifrt.custom_options({"profiling_key": key}):
                queue.submit([np.ones((1, 8), np.float32)])
    assert trace.ops("a") and trace.ops("a") == trace.ops("b") == trace.ops("c")


def batches(served, options, **settings):
    """The keys in each execution, and each request's output."""
    with (
        ifrt_profiling.Ledger(served[0]) as ledger,
        serving.Queue(served[1], batching=serving.Batching(**settings)) as queue,
        queue._admission.lock,
    ):
        tickets = [
            queue.submit(
                [ROWS[:1]], ifrt.ExecuteOptions(custom_options={"profiling_key": i, **own})
            )
            for i, own in enumerate(options)
        ]
    groups = {}
    records = [record for record in ledger.records() if record.key != "isolation check"]
    for record in sorted(records, key=lambda record: record.key):
        groups.setdefault(record.execution_id, []).append(record.key)
    return list(groups.values()), [ticket.result()[0][0, 0] for ticket in tickets]


def test_requests_that_differ_in_an_option_that_may_be_read_are_not_merged():
    def scaled(x):
        return ifrt_xla.host_callback(lambda options, x: x * options.get("scale", 1), x, x)

    client = ifrt.get_client("cpu")
    served = client, client.compile(ifrt.Program.from_jax(scaled, ROWS))
    options = [
        {"scale": 3, "traceparent": "a"},
        {"scale": 4},
        {"scale": 3, "traceparent": "b", "profile": True},
        {"scale": 3, "tenant": "acme"},
        {},
    ]
    merged = functools.partial(batches, served, options, unchecked=True)  # as it has side effects
    assert merged() == ([[0, 2], [1], [3], [4]], [3, 4, 3, 3, 1])
    assert merged(reads=["scale"]) == ([[0, 2, 3], [1], [4]], [3, 4, 3, 3, 1])
    with pytest.raises(ifrt.InvalidArgumentError, match="list of option names"):
        serving.Batching(reads="scale")


def test_a_callback_that_cannot_see_options_stops_no_batch():
    client = ifrt.get_client("cpu")
    program = ifrt.Program.from_jax(lambda x: jax.pure_callback(np.negative, x, x), ROWS)
    served, options = (client, client.compile(program)), [{"mode": 1}, {"mode": True}]
    assert batches(served, options)[0] == [[0, 1]]
    assert batches(served, options, reads=["mode"])[0] == [[0], [1]]
