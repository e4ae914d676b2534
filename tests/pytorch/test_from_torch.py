"""`make test-torch` runs these."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_py import serving
from torch_modules import assert_close, module_of

torch = pytest.importorskip("torch")
nn = torch.nn
BATCH = {0: "batch"}


def conv_net():
    block = collections.OrderedDict(
        conv=nn.Conv2d(3, 16, 3), norm=nn.BatchNorm2d(16), act=nn.ReLU()
    )
    layers = collections.OrderedDict(
        stem=nn.Sequential(block),
        pool=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        head=nn.Linear(16, 4),
    )
    return nn.Sequential(layers).eval()


def test_a_conv_net_takes_any_batch_and_its_ops_have_module_paths(client):
    net = conv_net()
    program = ifrt.Program.from_torch(net, torch.rand(2, 3, 8, 8), dynamic_shapes=(BATCH,))
    assert [str(spec) for spec in (*program.inputs, *program.outputs)] == [
        "float32[batch,3,8,8]",
        "float32[batch,4]",
    ]
    assert __file__.encode() not in program.bytecode and b"site-packages" not in program.bytecode
    executable = client.compile(program)
    with ifrt_profiling.trace(client) as trace, ifrt.request("k"):
        for rows in (1, 5):
            assert_close(executable(x := torch.rand(rows, 3, 8, 8, requires_grad=True)), net(x))
    scopes = {op.kind: op.source.rpartition("/")[0] for op in trace.ops("k")}
    assert (scopes["Conv"].split("/")[0], scopes["Gemm"]) == ("stem", "head")


def test_a_transformer_is_batched_by_a_queue(client):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    shapes = {"src": {0: "batch", 1: "length"}}
    program = ifrt.Program.from_torch(layer, torch.rand(2, 3, 16), dynamic_shapes=shapes)
    inputs = [torch.rand(rows, length, 16) for rows in (1, 2, 3) for length in (1, 7)]
    with serving.Queue(client.compile(program), batching=serving.Batching()) as queue:
        for x, ticket in [(x, queue.submit([x])) for x in inputs]:
            assert_close(ticket.result()[0], layer(x))


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def structured(self, pair, extra, scale=None, shift=None):
    total = pair[0] - pair[1] * extra["z"] + extra["a"]
    return {"total": total * scale - shift, "pair": Pair(pair[0], total), "rest": [None, (total,)]}


def test_the_modules_structures_are_kept_also_when_saved(client, tmp_path):
    net, t = module_of(structured), [torch.rand(3) for _ in range(6)]
    same = t[0]  # which must not become one input
    program = ifrt.Program.from_torch(
        net, (same, same), {"z": same, "a": same}, shift=same, scale=same
    )
    program.save(tmp_path / "net.ifrt")
    args = (t[0], t[1]), {"a": t[2], "z": t[3]}
    expected = net(*args, t[4], t[5])
    for executable in (client.compile(program), client.load(tmp_path / "net.ifrt")):
        for got in (executable(*args, t[4], t[5]), executable(*args, shift=t[5], scale=t[4])):
            assert list(got) == ["total", "pair", "rest"] and got["rest"][0] is None
            assert_close(got["total"], expected["total"])
            assert_close(got["pair"].low, t[0])
            assert_close(got["pair"].high, expected["pair"].high)
            assert_close(got["rest"][1][0], expected["pair"].high)
        with pytest.raises(
            ifrt.InvalidArgumentError, match=r"argument 1 should have the keys \['z', 'a'\]"
        ):
            executable(args[0], {"a": t[0]}, t[4], t[5])


def test_an_unused_input_and_none_keep_their_places(client):
    net = module_of(lambda self, a, unused, nothing, b: a - b)
    a, b = torch.rand(2), torch.rand(2)
    executable = client.compile(ifrt.Program.from_torch(net, a, torch.rand(5), None, b))
    assert_close(executable(a, torch.rand(5), None, b), a - b)


def test_a_saved_program_runs_without_torch(tmp_path, python):
    net, x = conv_net(), torch.ones(2, 3, 8, 8)
    ifrt.Program.from_torch(net, x).save(tmp_path / "net.ifrt")
    code = """
        import sys
        sys.modules.update(torch=None, onnxscript=None, onnx=None, jax=None)
        import numpy as np, ifrt_py as ifrt
        executable = ifrt.get_client("onnxruntime").load("net.ifrt")
        np.save("y", executable(np.ones((2, 3, 8, 8), "f4")))
    """
    python(code, fresh=True)
    assert_close(np.load(tmp_path / "y.npy"), net(x))


def test_a_new_program_has_the_weights_as_they_are_now(client):
    net, x = nn.Linear(2, 2).eval(), torch.rand(1, 2)
    before, expected = ifrt.Program.from_torch(net, x), net(x)
    assert before == ifrt.Program.from_torch(net, x)
    net.bias.data += 1
    assert_close(client.compile(before)(x), expected)
    assert_close(client.compile(ifrt.Program.from_torch(net, x))(x), net(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int64"])
def test_tensors_go_in_as_they_are_on_any_backend(client, dtype):
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    program = ifrt.Program.from_torch(module_of(lambda self, x: x.to(torch.int32)), x)
    assert np.asarray(client.compile(program)(x)).tolist() == x.tolist()
    with ifrt.get_client("cpu") as cpu:
        placed = cpu.put(x)
        assert (placed.dtype.name, np.asarray(placed).tolist()) == (dtype, x.tolist())


def counting(self, x):
    self.calls += 1
    return x + self.calls


def with_buffer(forward):
    net = module_of(forward)
    net.register_buffer("calls", torch.zeros(()))
    return net


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_buffer(counting), "changes calls when it is called"),
        (lambda: module_of(lambda self, x: x.add_(1) * 2), "changes x when it is called"),
        (lambda: nn.BatchNorm1d(3), r"changes .*module\.eval\(\)"),
        (lambda: nn.Dropout(0.5), "dropout in training mode"),
        (lambda: module_of(lambda self, x: x if x.sum() > 0 else -x), "could not export it"),
        (
            lambda: module_of(lambda self, x: (x + 1, 3)),
            "returns the constant 3|could not export it",
        ),
    ],
)
def test_what_a_program_cannot_do_is_refused(make, message):
    with pytest.raises(ifrt.CompileError, match=message):
        ifrt.Program.from_torch(make(), torch.rand(2, 3))


@pytest.mark.parametrize("dimension", [str, torch.export.Dim])
def test_a_dimension_that_the_module_fixes_is_an_error(dimension):
    with pytest.raises(ifrt.CompileError, match=r"'width' did not stay open|could not export"):
        ifrt.Program.from_torch(
            nn.Linear(3, 3).eval(), torch.rand(2, 3), dynamic_shapes=({1: dimension("width")},)
        )


def test_bad_examples_are_named():
    net = nn.Linear(3, 3)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"example for input should be tensors"):
        ifrt.Program.from_torch(net, np.ones(3))
    with pytest.raises(ifrt.InvalidArgumentError, match="do not fit its forward"):
        ifrt.Program.from_torch(net, x=torch.ones(3))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"expected a torch\.nn\.Module"):
        ifrt.Program.from_torch(torch.relu, torch.ones(3))


def test_the_code_in_the_docs_runs(client, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
    module, images = module_of(lambda self, x: x * 2), torch.rand(2, 3)
    names = {"ifrt": ifrt, "client": client, "module": module, "images": images}
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"^```py\n(.*?)^```", page, re.S | re.M)[1], names)
    assert_close(names["logits"], module(images))


@pytest.mark.model
def test_the_example_ends_with_an_explanation(python):
    output = python("from examples.onnx_and_torch import main; main()", fresh=True, timeout=550)
    moods = [line.split()[0] for line in output.splitlines()[:4]]
    assert moods == ["POSITIVE", "NEGATIVE"] * 2
    assert "req-1" in output.rpartition("\n\n")[2]


@pytest.mark.parametrize("by_name", [False, True])
def test_dimensions_go_to_their_own_inputs_in_any_order(by_name):
    net = module_of(lambda self, a, d: (-a, -d["p"], -d["q"]))
    a, d = torch.rand(4, 3), {"p": torch.rand(5), "q": torch.rand(6)}
    shapes = {"d": {"q": {0: "Q"}, "p": {0: "P"}}, "a": {0: "A"}}
    examples, named = ((), {"d": d, "a": a}) if by_name else ((a, d), {})
    program = ifrt.Program.from_torch(net, *examples, dynamic_shapes=shapes, **named)
    expected = {"a": ("A", 3), "d['p']": ("P",), "d['q']": ("Q",)}
    assert {spec.path: spec.shape for spec in program.inputs} == expected


def test_an_argument_after_one_that_was_skipped_goes_by_name(client, tmp_path):
    net, x = module_of(lambda self, x, a=None, b=None: x - b if a is None else a), torch.rand(2)
    ifrt.Program.from_torch(net, x, b=x).save(tmp_path / "net.ifrt")
    executable = client.load(tmp_path / "net.ifrt")
    assert_close(executable(x, b=x * 3), x - x * 3)
    for call in (executable, executable.bind):
        with pytest.raises(ifrt.InvalidArgumentError, match=r"b has another place.*by name"):
            call(x, x)


def test_names_that_collide_and_pytorchs_own_tuples(client):
    def forward(self, output, *rest):
        return (output + self.output_ * rest[0] - rest[1]).max(0)

    net = module_of(forward, output_=nn.Parameter(torch.rand(3)))
    args = [torch.rand(3) for _ in range(3)]
    assert_close(
        client.compile(ifrt.Program.from_torch(net, *args))(*args).values, net(*args).values
    )
    net = module_of(lambda self, x: x * self.output, output=nn.Parameter(torch.rand(3)))
    assert_close(client.compile(ifrt.Program.from_torch(net, args[0]))(args[0]), net(args[0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Dropout1d(0.5),
        lambda: nn.LSTM(3, 3, 2, dropout=0.9),
        lambda: module_of(lambda self, x: nn.functional.dropout(x, 0.5)),
    ],
)
def test_every_kind_of_dropout_is_refused(make):
    with pytest.raises(ifrt.CompileError, match="dropout in training mode"):
        ifrt.Program.from_torch(make(), torch.rand(2, 3))
