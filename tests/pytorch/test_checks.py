"""A program gives its module's answer, or an error. `make test-torch` runs these."""

import itertools
import random
import threading
import types

import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import serving
from torch_modules import assert_close, module_of

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim
OPEN = {0: "batch", 1: "length"}


def function(fn):
    return module_of(lambda self, x: fn(x))


def export(net, axes=None, shape=(4, 6)):
    return ifrt.Program.from_torch(net, torch.randn(shape), dynamic_shapes=axes and (axes,))


def assert_takes_only(executable, net, allowed, rows=(1, 2, 4, 7), lengths=(1, 2, 6, 7, 16, 101)):
    for shape in [*itertools.product(rows, lengths)] * 2:  # a second call takes the fast path
        x = torch.randn(shape)
        if allowed(*shape):
            assert_close(executable(x.numpy()), net(x))
        else:
            with pytest.raises(ifrt.InvalidArgumentError, match="exported only for"):
                executable(x.numpy())


@pytest.mark.parametrize(
    "is_traced",
    [
        lambda rows, length: length <= 100,
        lambda rows, length: length % 2 == 0,
        lambda rows, length: rows != 7,
        lambda rows, length: rows != length,
        lambda rows, length: rows * length < 200,
    ],
)
def test_the_other_side_of_a_branch_on_sizes_is_refused(client, is_traced):
    net = function(lambda x: x * 2 if is_traced(*x.shape) else x * 3)
    assert_takes_only(client.compile(export(net, OPEN)), net, is_traced)


def test_a_branch_on_a_size_of_one_is_found_by_running_it(client):
    net = function(lambda x: x if x.shape[0] == 1 else x - x.mean(0))
    with pytest.warns(RuntimeWarning, match="will refuse calls with batch = 1") as caught:
        program = export(net, OPEN)
    assert [w.filename for w in caught if w.category is RuntimeWarning] == [__file__]
    assert_takes_only(client.compile(program), net, lambda rows, length: rows > 1)


def test_an_empty_input_is_refused_if_the_export_is_wrong_for_it(client):
    executable = client.compile(export(function(lambda x: x.std(0)), OPEN))
    with pytest.raises(ifrt.InvalidArgumentError, match="batch != 0"):
        executable(torch.ones(0, 3))


def test_the_bounds_of_a_dim_hold_also_when_saved(client, tmp_path):
    net = function(torch.neg)
    program = export(net, {0: Dim("batch", max=4), 1: Dim("length", min=6, max=16)})
    assert set(map(str, program.conditions)) == {"batch <= 4", "length >= 6", "length <= 16"}
    program.save(tmp_path / "net.ifrt")
    for executable in (client.compile(program), client.load(tmp_path / "net.ifrt")):
        assert_takes_only(executable, net, lambda rows, length: rows <= 4 and 6 <= length <= 16)


def test_a_derived_dim_takes_all_of_its_sizes_and_no_others(client):
    net = function(torch.neg)
    executable = client.compile(export(net, {0: "batch", 1: 2 * Dim("half", max=8)}))
    assert_takes_only(executable, net, lambda rows, length: length in (2, 6, 16))


def test_a_queue_answers_every_request_within_the_bounds(client):
    net = module_of(lambda self, x: self.layer(x), layer=nn.Linear(6, 2))
    executable = client.compile(export(net, {0: Dim("batch", max=4)}))
    with serving.Queue(executable, batching=serving.Batching()) as queue:
        inputs = [torch.randn(rows, 6) for rows in (1, 2, 4) * 5]
        for x, ticket in [(x, queue.submit([x])) for x in inputs]:
            assert_close(ticket.result()[0], net(x))
        with pytest.raises(ifrt.InvalidArgumentError, match="batch <= 4"):
            queue.submit([torch.randn(5, 6)]).result()


def test_an_output_is_not_declared_with_a_rank_that_it_lacks(client):
    net = function(torch.squeeze)
    assert_takes_only(client.compile(export(net, OPEN)), net, lambda rows, length: True)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_takes_any_length(client, layer):
    rnn = layer(1, 3, batch_first=True)
    net = module_of(lambda self, x: self.rnn(x[..., None])[0], rnn=rnn)
    export(net)  # after which the op remembers how to run a fixed length
    program = export(net, OPEN)
    assert program.outputs[0].shape == ("batch", "length", 3)
    assert_takes_only(client.compile(program), net, lambda rows, length: True)


def when_exported(wrong):
    """As an op that the exporter gets wrong, whichever those are in this version."""
    return function(lambda x: wrong(x) if torch.compiler.is_exporting() else x * 1)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x * 1.01, r"for the examples, output has .* at \[0, 0\] in the export"),
        (lambda x: x[:, 1:], r"float32\[4, 5\] in the export and float32\[4, 6\] in the module"),
        (lambda x: x.double(), "float64"),
        (lambda x: x[:, :6] * 1, "for other inputs with batch = 4 and length = 7"),
    ],
)
def test_an_export_that_differs_from_its_module_is_refused(wrong, message):
    with pytest.raises(ifrt.CompileError, match=message):
        export(when_exported(wrong), OPEN)


def test_an_example_of_ones_hides_no_difference():
    with pytest.raises(ifrt.CompileError, match="for other inputs"):
        ifrt.Program.from_torch(when_exported(torch.square), torch.ones(3))


def counts(self, x):
    self.calls += 1
    return x * self.calls


def warms_up(self, x):
    self.stats.seen["calls"] += 1
    return x * (2 if self.stats.seen["calls"] < 1000 else 3)


def counts_in_a_tensor(self, x):
    self.calls = self.calls + 1
    return x * self.calls


def remembers(self, x):
    result, self.last = x + self.last, x.mean()
    return result


@pytest.mark.parametrize(
    ("forward", "state", "message"),
    [
        (counts, lambda: {"calls": 0}, "changes calls on each call"),
        (
            warms_up,
            lambda: {"stats": types.SimpleNamespace(seen={"calls": 0})},
            r"changes stats\.seen\['calls'\] on each call",
        ),
        (counts_in_a_tensor, lambda: {"calls": torch.zeros(())}, "called again"),
        (remembers, lambda: {"last": torch.zeros(())}, "from an earlier call"),
        (lambda self, x: x * next(self.numbers), lambda: {"numbers": itertools.count(1)}, "again"),
        (lambda self, x: x * random.random(), dict, "called again"),
    ],
)
def test_a_module_with_state_is_refused_and_left_as_it_was(forward, state, message):
    net = module_of(forward, **state())
    with pytest.raises(ifrt.CompileError, match=message):
        export(net)
    for name, value in state().items():
        assert name == "numbers" or getattr(net, name) == value


def test_state_that_changes_no_answer_is_allowed_and_left_as_it_was(client):
    def forward(self, x, *, doubles=False):
        self.calls += 1
        self.shapes.append(x.shape)
        self.tally += 1
        if self.ramp is None or len(self.ramp) < x.shape[1]:
            self.ramp = torch.arange(x.shape[1])
        return (x + self.ramp[: x.shape[1]]) * (2 if doubles else 1)

    shapes, x = [], torch.randn(4, 6)
    parts = {"calls": 0, "shapes": shapes, "tally": np.zeros(1), "ramp": None}
    net = module_of(forward, **parts, lock=threading.Lock())
    generator = torch.get_rng_state()
    program = ifrt.Program.from_torch(net, x, doubles=True, dynamic_shapes=(OPEN,))
    assert (net.calls, net.shapes, net.tally, net.ramp) == (0, [], 0, None) and net.shapes is shapes
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(client.compile(program)(x), net(x) * 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * 1000).cumsum(1).sin(),
        lambda x: (x.half() * 3).softmax(1),
        lambda x: x + torch.randn_like(x),
        lambda x: x.round().topk(2).indices,
    ],
    ids=["large angles", "float16", "noise", "ties"],
)
def test_rounding_chance_and_ties_are_no_difference(fn):
    assert export(function(fn), OPEN, (16, 32)).inputs[0].shape == ("batch", "length")
