"""A queue merges only rows that are shown to be independent."""

import ast
import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_py.serving.isolation.subject import Subject
from onnx_models import program

pytestmark = pytest.mark.filterwarnings("error:each request to")
ROWS = np.ones((4, 2), np.float32)
NOISE = jax.random.key(0)


@pytest.fixture(scope="module")
def cpu():
    with ifrt.get_client("cpu") as client:
        yield client


@pytest.fixture(scope="module")
def onnx():
    with ifrt.get_client("onnxruntime") as client:
        yield client


def together(client, queue, requests):
    """The tickets of requests that all wait at once, and the members of each execution."""
    with ifrt_profiling.Ledger(client) as ledger, queue, queue._admission.lock:
        tickets = [queue.submit(args) for args in requests]
    members = collections.Counter(record.execution_id for record in ledger.records())
    return tickets, sorted(members.values())


def batching(served, **settings):
    return serving.Queue(served, batching=serving.Batching(**settings))


def limited(x):
    return np.asarray(x) / max(1, np.abs(x).max() / 1e4)


def centred(x):
    return x - np.mean(x, 0)


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("reduce_max", lambda x: x / x.max()),
        ("dot_general", lambda x: x @ x.T @ x),
        ("dot_general", lambda x: jnp.eye(4) @ x),  # which would pass a neighbour's NaN on
        ("sort", lambda x: jnp.sort(x, 0)),
        ("rev", lambda x: x[::-1]),
        ("slice", lambda x: jnp.roll(x, 1, 0)),
        ("add", lambda x: x + jnp.arange(4.0)[:, None]),
        ("add", lambda x: x + jax.random.normal(NOISE, x.shape)),
        ("gather", lambda x: x[x[:, 0].astype(int)]),
        ("scatter", lambda x: x.at[x[:, 0].astype(int)].set(0)),
        ("reduce_or", lambda x: jax.lax.cond((x == 4321).any(), jnp.zeros_like, jnp.abs, x)),
        ("add", lambda x: jax.lax.scan(lambda h, row: (h + row,) * 2, x[0] * 0, x)[1]),
        ("slice", lambda x: jnp.tile(x, (1, 3)).reshape(-1)[::7]),
        ("pure_callback", lambda x: jax.pure_callback(centred, x, x)),
        ("pure_callback", lambda x: jax.pure_callback(limited, x, x)),
        ("pure_callback", lambda x: jax.pure_callback(lambda x: x * np.isfinite(x).all(), x, x)),
    ],
)
def test_what_mixes_rows_runs_alone_and_one_warning_names_the_op(cpu, op, fn):
    exe = cpu.compile(ifrt.Program.from_jax(fn, ROWS))
    with pytest.warns(
        RuntimeWarning, match=r"runs alone, as the \w+ at .*test_rows.py:\d+"
    ) as said:
        queue = batching(exe)
    assert len(said) == 1 and (op in str(said[0].message) or op in ("add", "rev"))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"should be float32\[4,2\]"):
        queue.submit([ROWS[:2]])  # as rows of zeros would change its answer
    (ticket,), _ = together(cpu, queue, [[ROWS]])
    np.testing.assert_array_equal(ticket.result()[0], exe(ROWS))


def residual_block(x):
    def convolved(x):
        return jax.lax.conv(x, jnp.ones((3, 3, 3, 3)) / 9, (1, 1), "SAME")

    x = jax.nn.relu(x + convolved(jax.nn.relu(convolved(x) - 0.1)))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: residual_block(x).mean((2, 3)),
        lambda x: jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
        lambda x: jax.lax.top_k(x, 2)[1],
        lambda x: jax.lax.map(jnp.cumsum, x),
        lambda x: jax.vmap(lambda row: row.at[row.argmax() % 3].set(0))(x),
        lambda x: jnp.linalg.eigvalsh(x @ x.swapaxes(2, 3)),
        lambda x: jax.vmap(lambda row: jnp.linalg.solve(np.tri(4), row[0, 0]))(x),
        jax.grad(lambda x: residual_block(x).sum()),
        lambda x: jnp.fft.rfft(x).real,
        lambda x: jnp.log2(jnp.exp2(x) + jax.nn.gelu(x, approximate=False) ** 2),
        lambda x: jax.image.resize(x, (len(x), 3, 8, 8), "bilinear"),
        lambda x: jax.vmap(lambda n: jax.random.normal(jax.random.key(n)))(x[:, 0, 0, 0].view("i")),
    ],
)
def test_independent_rows_are_merged(cpu, fn):
    arrays = np.random.default_rng(0).normal(size=(2, 1, 3, 4, 4)).astype("f4")
    exe = cpu.compile(ifrt.Program.from_jax(fn, np.zeros((4, 3, 4, 4), "f4")))
    tickets, members = together(cpu, batching(exe), [[x] for x in arrays])
    assert members == [2]
    for x, ticket in zip(arrays, tickets, strict=True):
        np.testing.assert_allclose(ticket.result()[0], jax.jit(fn)(x), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("op", "graph"),
    [
        (
            "DynamicQuantizeLinear",
            "q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)",
        ),
        (
            "RNN",  # whose first axis is time
            """w = Constant<value = float[1,1,1] {1}>() axis = Constant<value = int64[1] {1}>()
            all = RNN<hidden_size = 1>(x, w, w) y = Squeeze(all, axis)""",
        ),
        (
            "Range",  # as in a voice, whose output is as long as the longest in its batch
            """most = ReduceMax<keepdims = 0>(x) one = Constant<value = float {1}>()
            steps = Range(one, most, one) total = ReduceSum(steps) y = Add(x, total)""",
        ),
        *(
            (
                "Add",  # at only some numbers of rows
                f"""n = Size(x) some = Constant<value = int64 {{{some}}}>() k = {op}(n, some)
                more = Cast<to = 1>(k) y = Add(x, more)""",
            )
            for op, some in [("Div", 5), ("Equal", 6), ("Mod", 61)]
        ),
        ("MeanVarianceNormalization", "y = MeanVarianceNormalization<axes = [0]>(x)"),
    ],
)
def test_an_onnx_model_that_mixes_rows_gives_each_request_its_own_answer(onnx, op, graph):
    exe = onnx.compile(program(f"f (float[n,1,1] x) => (float[n,1,1] y) {{ {graph} }}"))
    with pytest.warns(RuntimeWarning, match=f"runs alone, as the {op}"):
        queue = batching(exe)
    arrays = [np.float32([1, 3]).reshape(2, 1, 1) * scale for scale in (1, 1000, 0.5)]
    tickets, members = together(onnx, queue, [[x] for x in arrays])
    assert members == [1, 1, 1]
    for x, ticket in zip(arrays, tickets, strict=True):
        np.testing.assert_array_equal(ticket.result()[0], exe(x))


@pytest.mark.parametrize(
    ("op", "graph"),
    [
        ("ReduceMax", "late = Slice(x, far, end, one) most = ReduceMax(late) y = Max(x, most)"),
        (
            "ReduceMax",
            """n = Shape<start = 1>(x) is_long = Greater(n, far) y = If(is_long) <
            then_branch = a () => (float[b,n] z) { most = ReduceMax(x) z = Div(x, most) },
            else_branch = b () => (float[b,n] z) { z = Identity(x) }>""",
        ),
        ("Reshape", "s = Shape(x) r = Reshape(x, eights) p = Softmax(r) y = Reshape(p, s)"),
    ],
)
def test_an_onnx_model_may_mix_rows_only_at_some_lengths(onnx, op, graph):
    model = program(f"""f (float[b,n] x) => (float[b,n] y) <int64[1] far = {{600}},
        int64[1] end = {{{2**62}}}, int64[1] one = {{1}}, int64[2] eights = {{-1, 8}}>
        {{ {graph} }}""")
    with pytest.warns(RuntimeWarning, match=f"runs alone, as the {op}"):
        batching(onnx.compile(model)).close()


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda x: x / x.max() if x.shape[1] > 2 else x, [1, 4]),
        (lambda x: jax.pure_callback(lambda x: np.asarray(x) / len(x), x, x), [1, 2]),
    ],
)
def test_each_bucket_counts(cpu, fn, rows):
    x, sizes = serving.Padded(["batch", "n"], "f4"), {"batch": rows, "n": [2, 3]}
    with pytest.warns(RuntimeWarning, match="runs alone"):
        batching(serving.Buckets(cpu, fn, x, sizes=sizes, unchecked=True)).close()


def test_rows_need_not_be_the_first_axis_of_a_recurrent_model(onnx):
    exe = onnx.compile(
        program("""f (float[time,batch_size,1] x) => (float[time,1,batch_size,1] y)
            <float[1,1,1] w = {1}> { y = RNN<hidden_size = 1>(x, w, w) }""")
    )
    arrays = [np.full((3, 1, 1), value, "f4") for value in (0, 0.7)]
    tickets, members = together(onnx, batching(exe), [[x] for x in arrays])
    assert members == [2]
    for x, ticket in zip(arrays, tickets, strict=True):
        np.testing.assert_allclose(ticket.result()[0], exe(x), 1e-6)


def test_an_input_without_rows_is_shared_by_the_requests_that_agree_on_it(onnx):
    exe = onnx.compile(
        program("f (float[2] gain, float[batch,2] x) => (float[batch,2] y) { y = Mul(x, gain) }")
    )
    gains = np.float32([[1, 2], [3, 4], [1, 2]])
    tickets, members = together(onnx, batching(exe), [[gain, ROWS[:1]] for gain in gains])
    assert members == [1, 2]
    assert [np.asarray(ticket.result()[0])[0].tolist() for ticket in tickets] == gains.tolist()


@pytest.mark.parametrize(
    ("graph", "serve"),
    [
        ("f (float[?,2] x) => (float[?,2] y) { y = Relu(x) }", "queue"),
        ("f (float[?,2] x) => (float[2,?] y) { y = Transpose(x) }", "queue"),
        ("f (float[batch,2] x) => (float[other,2] y) { y = Relu(x) }", "queue"),
        ("f (float[batch,2] x) => (float[?,?] y) { y = Relu(x) }", "buckets"),
    ],
)
def test_advice_about_dims_works_as_printed(onnx, graph, serve):
    def queue(**dims):
        model = program(graph, **dims)
        if serve == "buckets":
            return batching(serving.Buckets(onnx, model, sizes={"batch": [4]}))
        return batching(onnx.compile(model))

    with pytest.raises(ifrt.InvalidArgumentError, match="name its axes") as refusal:
        queue()
    dims = ast.literal_eval(re.search(r"dims=(\{.*\})", str(refusal.value))[1])
    tickets, members = together(onnx, queue(**dims), [[ROWS[:1]], [ROWS[:2]]])
    assert members == [2] and [ticket.result()[0].size for ticket in tickets] == [2, 4]


def test_a_side_effect_happens_once_for_a_request_and_never_for_a_check(cpu):
    charged = collections.Counter()

    def charge(ids):
        for each in filter(None, np.asarray(ids).tolist()):
            if each < 0:
                raise ValueError("no such account")
            charged[each] += 1
        return ids

    exe = cpu.compile(ifrt.Program.from_jax(lambda x: io_callback(charge, x, x), np.int32([0] * 4)))
    with pytest.warns(RuntimeWarning, match="io_callback at .* has side effects"):
        batching(exe).close()
    assert not charged
    requests = [[np.int32([each])] for each in (7, 8, -1)]
    tickets, _ = together(cpu, batching(exe, unchecked=True), requests)
    assert charged == {7: 1, 8: 1}
    for ticket in tickets:
        with pytest.raises(ifrt.ExecutionError, match="shared with other requests") as failure:
            ticket.result()
        assert "account" not in str(failure.value) and failure.value.__cause__ is None


def test_no_tenant_pays_for_a_probe(cpu):
    exe = cpu.compile(ifrt.Program.from_jax(lambda x: jax.pure_callback(np.negative, x, x), ROWS))
    with ifrt_profiling.Ledger(cpu) as ledger, ifrt.request("mine", tenant="acme"):
        batching(exe).close()
    options = [dict(record.custom_options) for record in ledger.records()]
    probe = {"profiling_key": "isolation check", "ifrt.startup": True}
    assert options and all(each == probe for each in options)


def test_the_cache_keeps_what_was_shown_and_no_request_repeats_it(cpu, tmp_path, monkeypatch):
    runs, evaluate = [], Subject._evaluate
    monkeypatch.setattr(Subject, "_evaluate", lambda *args: runs.append(1) or evaluate(*args))
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path / "cache"))

    def queue(fn):
        x, sizes = serving.Padded(["batch", "n"], "f4"), {"batch": [1, 4], "n": [8]}
        return batching(serving.Buckets(cpu, fn, x, sizes=sizes, options=options))

    first = queue(lambda x: x.sum(1) / 8)
    assert runs
    runs.clear()
    for each in first, queue(lambda x: x.sum(1) / 8):
        tickets, members = together(cpu, each, [[ROWS[:1]], [ROWS[:2, :1]]])
        assert members == [2] and tickets[0].result()[0] == 0.25 and not runs
    # In its buckets this is the same program.
    with pytest.raises(ifrt.InvalidArgumentError, match="cannot be cut out"):
        queue(lambda x: x.sum(1) / x.shape[1])
