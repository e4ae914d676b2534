"""Queues, buckets and batches of programs whose dimensions are open."""

import contextlib
import threading

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_onnxruntime.executable import SessionExecutable
from ifrt_py import serving
from onnx_models import ADD, COUNT, FOREVER, SHARES, keyed, program

SIZES = {"batch": (1, 2, 8), "length": (2, 4)}


@contextlib.contextmanager
def held_back(queue, first):
    """Keeps the device busy with `first`, so that the block's requests wait together."""

    entered, go, run = threading.Event(), threading.Event(), SessionExecutable.run
    shapes = []

    def held(self, args, launch):
        entered.set()
        assert go.wait(60)
        shapes.append(args[0].shape)
        return run(self, args, launch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SessionExecutable, "run", held)
        queue.submit(first)
        assert entered.wait(60)
        yield shapes, go.set
        go.set()


def batching_queue(served, **options):
    return serving.Queue(served, 1, batching=serving.Batching(**options))


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("padded", [False, True])
@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=9))
def test_each_request_gets_what_it_would_alone(padded, shapes):
    with ifrt.get_client("onnxruntime") as client:
        alone = client.compile(program(SHARES))
        served = serving.Buckets(client, program(SHARES), sizes=SIZES) if padded else alone
        inputs = [
            n + np.arange(1, a * b + 1, dtype="f4").reshape(a, b) for n, (a, b) in enumerate(shapes)
        ]
        with batching_queue(served) as queue, held_back(queue, [ones(1, 2)]) as (_, release):
            tickets = [queue.submit({"x": x}) for x in inputs]
            release()
            for x, ticket in zip(inputs, tickets, strict=True):
                for got, expected in zip(ticket.result(60), alone(x), strict=True):
                    np.testing.assert_array_equal(got, np.asarray(expected), strict=True)


def test_equal_shapes_are_merged_with_no_padding_up_to_64_rows(client):
    shares = client.compile(program(SHARES, batch="rows"))
    with batching_queue(shares) as queue, held_back(queue, [ones(1, 1)]) as (shapes, release):
        sizes = [(30, 5), (1, 3), (30, 5), (30, 5), (2, 3), (100, 5)]
        tickets = [queue.submit([ones(*size)]) for size in sizes]
        release()
        assert [ticket.result(60)[1].shape for ticket in tickets] == sizes
    assert shapes == [(1, 1), (60, 5), (3, 3), (30, 5), (100, 5)]


def test_buckets_pad_with_the_fill_and_leave_other_dimensions_alone(client):
    least = "f (float[b,n] x) => (float[b,1] y) <int64[1] a = {1}> { y = ReduceMin(x, a) }"
    example = serving.Padded(("b", "n"), np.float32, fill=np.inf)
    buckets = serving.Buckets(client, program(least), example, sizes={"n": (4, 8)})
    assert buckets.sizes == {"n": (4, 8)}
    np.testing.assert_array_equal(buckets(x=ones(3, 5) * 7), ones(3, 1) * 7)
    with batching_queue(buckets) as queue:
        np.testing.assert_array_equal(queue.submit([ones(70, 3)]).result(60)[0], ones(70, 1))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"\(x\) has n 9.*largest bucket"):
        buckets(ones(1, 9))


def test_weights_that_are_inputs_are_bound_and_swapped(client):
    scale = program("f (float[3] w, float[batch,3] x) => (float[batch,3] y) { y = Mul(w, x) }")
    buckets = serving.Buckets(client, scale, sizes={"batch": (4,)})
    for served in (client.compile(scale), buckets):
        with batching_queue(served.bind(ones(3))) as queue:
            queue.swap_weights(ones(3) * 5)
            np.testing.assert_array_equal(
                queue.submit({"x": ones(2, 3)}).result()[0], ones(2, 3) * 5
            )


def test_what_cannot_be_cut_apart_is_refused(client):
    where = program("f (float[batch] x) => (int64[1,?] at) { at = NonZero(x) }")
    with pytest.raises(
        ifrt.InvalidArgumentError, match=r"cannot be batched: output 0 \(at\).*leave batching out"
    ):
        batching_queue(client.compile(where))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"cannot be padded.*pads nothing"):
        serving.Buckets(client, where, sizes={"batch": (4,)})
    unnamed = "f (float[?,3] x) => (float[?,3] y) { y = Neg(x) }"
    with pytest.raises(ifrt.InvalidArgumentError, match=r"has no name.*dims=\{'x'"):
        batching_queue(client.compile(program(unnamed)))
    with batching_queue(client.compile(program(unnamed, x=("n", 3), y=("n", 3)))) as queue:
        np.testing.assert_array_equal(queue.submit([ones(2, 3)]).result()[0], -ones(2, 3))


def test_a_model_that_declares_a_wrong_shape_is_not_cut(client):
    twice = program("f (float[batch] x) => (float[batch] y) { y = Concat<axis = 0>(x, x) }")
    with pytest.raises(ifrt.ExecutionError, match="not what the model declares"):
        serving.Buckets(client, twice, sizes={"batch": (4,)})(ones(3))
    with (
        batching_queue(client.compile(twice)) as queue,
        held_back(queue, [ones(1)]) as (_, release),
    ):
        tickets = [queue.submit([ones(1) * n]) for n in range(3)]
        release()
        assert [np.asarray(t.result(60)[0]).tolist() for t in tickets] == [[0, 0], [1, 1], [2, 2]]


def test_strings_are_batched(client):
    join = program("f (string[batch] a) => (string[batch] b) { b = StringConcat(a, a) }")
    with batching_queue(client.compile(join)) as queue:
        with held_back(queue, [["-"]]) as (shapes, release):
            tickets = [queue.submit([words]) for words in (["a", "b"], np.array(["long"]))]
            release()
            assert [t.result(60)[0].tolist() for t in tickets] == [["aa", "bb"], ["longlong"]]
        assert shapes == [(1,), (3,)]


def test_a_bad_request_is_refused_when_it_is_submitted(client):
    for made in (program(ADD), program(ADD, batch=2)):
        with batching_queue(client.compile(made)) as queue:
            with pytest.raises(ifrt.InvalidArgumentError, match=r"\(y\) has batch 1"):
                queue.submit([ones(2, 3), ones(1, 3)])
            with pytest.raises(ifrt.InvalidArgumentError, match="takes no input 'z'"):
                queue.submit({"x": ones(2, 3), "z": ones(2, 3)})


def test_a_deadline_or_a_cancellation_stops_a_running_request(client, entered):
    count = client.compile(program(COUNT))
    with ifrt_profiling.Ledger(client) as ledger, serving.Queue(count) as queue:
        cancelled = queue.submit([FOREVER], keyed("cancelled"))
        assert entered.acquire(timeout=60)
        assert cancelled.cancel()
        with pytest.raises(ifrt.CancelledError):
            cancelled.result(60)
        with pytest.raises(ifrt.DeadlineExceededError, match="it was stopped"):
            queue.submit([FOREVER], keyed("late"), timeout=0.5).result(60)
        np.testing.assert_array_equal(queue.submit([np.int64([3])], keyed("ok")).result(60)[0], [3])
        queue.close()
        outcomes = [ledger.explain(key).request.outcome for key in ("cancelled", "late", "ok")]
    assert outcomes == ["cancelled", "deadline", "ok"]


def test_a_batch_is_stopped_only_when_no_member_wants_it(client, entered):
    with batching_queue(client.compile(program(COUNT)), unchecked=True) as queue:
        for n, leaving in ((300_000, 1), (FOREVER[0], 2)):
            ahead = queue.submit([FOREVER])
            assert entered.acquire(timeout=60)
            members = [queue.submit([np.int64([n])]) for _ in range(2)]
            ahead.cancel()
            assert entered.acquire(timeout=60)
            for ticket in members[:leaving]:
                ticket.cancel()
            for ticket in members[leaving:]:
                assert ticket.result(60)[0].tolist() == [n]
    client.wait()
    assert not entered.acquire(blocking=False)


def test_closing_with_cancel_stops_what_runs(client, entered):
    queue = serving.Queue(client.compile(program(COUNT)))
    ticket = queue.submit([FOREVER])
    assert entered.acquire(timeout=60)
    queue.close(cancel=True)
    client.wait()
    with pytest.raises(ifrt.CancelledError, match="queue was closed"):
        ticket.result(0)


def test_a_batch_never_pads_a_dimension_that_has_no_sizes(client):
    mean = "f (float[batch,n] x) => (float[batch,1] y) <int64[1] a = {1}> { y = ReduceMean(x, a) }"
    buckets = serving.Buckets(client, program(mean), sizes={"batch": (4, 16)})
    with batching_queue(buckets) as queue, held_back(queue, [ones(1, 1)]) as (_, release):
        tickets = [queue.submit([ones(1, n)]) for n in (8, 4, 8, 1)]
        release()
        assert [ticket.result(60)[0].tolist() for ticket in tickets] == [[[1]]] * 4


@pytest.mark.parametrize("declared", [(3,), ("other",)])
def test_padding_never_leaks_through_a_wrong_declaration(client, declared):
    graph = "f (float[n] x, float[other] unused) => (float[n] y) { y = Neg(x) }"
    buckets = serving.Buckets(client, program(graph, y=declared), sizes={"n": (8,)})
    with pytest.raises(ifrt.ExecutionError, match="not what the model declares"):
        buckets(ones(3), ones(3))


def test_a_bound_input_with_rows_cannot_be_batched(client):
    with pytest.raises(ifrt.InvalidArgumentError, match=r"bound input x .* fixes its batch"):
        batching_queue(client.compile(program(ADD)).bind(ones(1, 3)))


def test_a_queues_run_can_be_stopped_however_short_the_last_was(client, monkeypatch):
    monkeypatch.setattr("ifrt_onnxruntime.executable._INSTANT_SECONDS", 60)
    monkeypatch.setattr("ifrt_onnxruntime.graph.time_follows_from_shapes", lambda *_: True)
    with serving.Queue(client.compile(program(COUNT))) as queue:
        queue.submit([np.int64([1])]).result(60)
        with pytest.raises(ifrt.DeadlineExceededError):
            queue.submit([FOREVER], timeout=0.2).result(60)
        assert np.asarray(queue.submit([np.int64([2])]).result(60)[0]).tolist() == [2]
