"""A program's own PyTorch, under `instrument`."""

import collections.abc
import copy
import inspect
import json
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_profiling import Ledger, Sampler

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())

    def forward(self, x, rounds=1, extras=None):
        for _ in range(rounds):
            x = self.layers(x)
        return x


@pytest.fixture
def ledger():
    torch.compiler.reset()
    with ifrt_profiling.instrument(), Ledger() as ledger:
        yield ledger
    torch.compiler.reset()


def records(ledger):
    ledger.flush()
    return [(record.executable, record.input_shapes) for record in ledger.records()]


@pytest.mark.parametrize("order", ["before its import", "before Dynamo's", "last"])
def test_results_errors_and_graphs_are_the_same_as_without_it(python, order):
    program = Path(__file__).with_name("differential.py").read_text()
    plain, ours = (
        json.loads(python(program, env={"INSTRUMENT": when}, fresh=True, timeout=400))
        for when in ("never", order)
    )
    assert ours.pop("records") > 20 and plain.pop("records") == 0
    assert ours == plain


def test_an_outermost_call_is_one_execution_with_its_shapes(ledger):
    net, x = Net(), torch.ones(2, 4)
    scripted, traced = (
        torch.jit.script(net.layers),
        torch.jit.trace(net.layers, x, check_trace=False),
    )
    exported = torch.export.export(net, (x,)).module()
    assert records(ledger) == []
    with ifrt.request("k"):
        net(x, extras={"mask": [torch.ones(3)], "text": "ignored"})
        scripted(x), traced(x), exported(x), net.forward(x)
    names = ["Sequential", "Sequential", "GraphModule", "Sequential"]
    assert records(ledger) == [("Net", ((2, 4), (3,))), *((name, ((2, 4),)) for name in names)]
    why = ledger.explain("k")
    assert why.parts["running"] == why.request.device_ns > 0
    assert not any(record.estimated for record in ledger.records())


def test_a_failed_call_is_recorded_and_its_tensors_are_let_go_at_once(ledger):
    x = torch.ones(2, 5)
    reference = weakref.ref(x)
    try:
        Net()(x)
    except RuntimeError:
        del x
    assert reference() is None
    assert (
        records(ledger) == [("Net", ((2, 5),))] and "shapes cannot be" in ledger.records()[0].error
    )


def test_generate_is_one_execution(ledger):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=8, vocab_size=50, eos_token_id=None
    )
    model, prompt = (
        transformers.GPT2LMHeadModel(config).eval(),
        torch.ones((1, 3), dtype=torch.long),
    )
    with Sampler() as sampler, ifrt.request("k", profile=True):
        assert model.generate(prompt, max_new_tokens=5, do_sample=False).shape == (1, 8)
    assert records(ledger) == [("GPT2LMHeadModel.generate", ((1, 3),))]
    assert [op.source for op in sampler.ops("k")].count("lm_head/Linear") == 5
    assert ledger.records()[0].counters == {"generate.tokens": 5}

    def worker():
        for _ in range(2):
            model.generate(input_ids=prompt, max_new_tokens=2)

    with ifrt.request("streamed"):
        (thread := threading.Thread(target=worker)).start(), thread.join()
    assert [(each.key, each.executions) for each in ledger.requests()[1:]] == [
        ("streamed", 1),
        (None, 1),
    ]


def test_it_runs_none_of_the_programs_code_and_holds_no_input(ledger):
    class Lazy(collections.abc.Mapping):
        __getitem__ = __iter__ = __len__ = None

    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Freeing(torch.nn.Module):
        def forward(self, inputs, *others):
            return weakref.ref(inputs.pop())() is None

    seen, inputs = [], ([torch.ones(2)], Lazy(), collections.UserDict(ids=torch.ones(3)))
    with Seeing():
        assert Freeing()(*inputs)
    assert (seen, records(ledger)) == ([], [("Freeing", ((2,), (3,)))])


def test_concurrent_requests_each_get_their_own_modules_as_ops(ledger):
    net, together = Net(), threading.Barrier(6)

    def serve(key):
        with ifrt.request(key, profile=key % 2 == 1):
            together.wait(PATIENCE)
            net(torch.ones(2, 4), rounds=key)

    with Sampler() as sampler, ThreadPoolExecutor(6) as pool:
        list(pool.map(serve, range(1, 19)))
    for key in range(1, 19):
        inner = ["layers/Sequential", "layers/0/Linear", "layers/1/Tanh"] * key
        assert [op.source for op in sampler.ops(key)] == ["Net", *inner] * (key % 2)
    whole, *_, last = ops = sampler.ops(3)
    assert sum(op.self_ns for op in ops) == whole.duration_ns <= ledger.records(3)[0].run_ns
    assert last.location == f"{__file__}:{Net.forward.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compile_is_billed_and_explained_and_is_no_run_time(ledger, backend):
    @torch.compile(backend=backend, dynamic=False)
    def double(x):
        return x * 2

    for key, size in (("first", 2), ("again", 2), ("other", 3)):
        with ifrt.request(key):
            double(torch.ones(size))
    assert records(ledger) == [("double", ((size,),)) for size in (2, 2, 3)]
    first, again, other = map(ledger.explain, ("first", "again", "other"))
    assert (first.compile_causes, again.compile_causes) == (
        ["double: it was the first call seen"],
        [],
    )
    assert other.compile_causes == [
        "double: a guard failed: tensor 'x' size mismatch at index 0. expected 2, actual 3"
    ]
    assert other.parts["compile"] == pytest.approx(other.request.compile_ns, abs=10**4)
    assert other.request.device_ns + other.request.compile_ns <= other.request.latency_ns


def test_a_plain_call_pays_for_its_compiles_and_the_limit_is_named(ledger):
    net = torch.compile(Net(), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(1, 5):
            net(torch.ones(size, 4))
    assert [(each.executions, each.compile_ns > 0) for each in ledger.requests()] == [
        *[(1, True)] * 3,
        (1, False),
    ]
    assert "now run uncompiled" in ledger._compiles[-1].cause


def test_a_request_that_waited_for_a_compile_names_whose_it_was(ledger, monkeypatch):
    is_compiling, is_waiting = threading.Event(), threading.Event()
    noting = torch._dynamo.convert_frame.compile_lock

    class Telling:
        release = noting._lock.release

        def acquire(self, blocking=True, acquire=noting._lock.acquire):
            return acquire(False) or (blocking and (is_waiting.set() or acquire()))

    def slowly(graph, inputs):
        is_compiling.set(), is_waiting.wait(PATIENCE)
        return graph

    def serve(key):
        with ifrt.request(key):
            compiled(torch.ones(2))

    monkeypatch.setattr(noting, "_lock", Telling())
    compiled = torch.compile(lambda x: x + 1, backend=slowly)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(serve, "first")
        is_compiling.wait(PATIENCE), serve("second"), first.result()
    assert [each.key for each in ledger.explain("second").compiled_by] == ["first"]


def test_close_puts_everything_back_and_what_was_made_meanwhile_goes_on():
    import torch._dynamo

    dynamo = torch._dynamo
    owners = torch.nn.Module, dynamo.convert_frame, dynamo.utils, dynamo.variables.nn_module
    names = "__call__", "compile_lock", "unpatched_nn_module_call", "unpatched_nn_module_call"
    now = lambda: [dynamo.eval_frame._TorchDynamoContext.__call__, *map(getattr, owners, names)]  # noqa: E731
    before, x = now(), torch.ones(2, 4)
    with Ledger() as ledger:
        with ifrt_profiling.instrument():
            net, compiled = Net(), torch.compile(lambda x, y=1: x + y, backend="eager")
            call, copies = net.__call__, [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
            assert str(inspect.signature(compiled)) == "(x, y=1)"
        assert now() == before
        assert all(each(x).equal(call(x)) for each in copies) and compiled(x).sum() == 16
    assert ledger.records() == []
