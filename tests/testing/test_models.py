import itertools

import pytest

import ifrt_py as ifrt
from ifrt_onnxruntime import OnnxRuntimeBackend
from ifrt_py import testing
from ifrt_py.testing import suite
from ifrt_py.testing.subject import Subject
from own_backends import registered
from planted_bugs import CAUGHT_BY

BUGS = {bug.__name__: bug for bug in CAUGHT_BY}


def failure(bug, model):
    with registered(bug) as name:
        (outcome,) = testing.run(name, quick=True, only=f"models.{model}").outcomes
    assert outcome.status is testing.Status.FAILED
    return outcome.detail


def test_a_failure_names_the_first_op_that_differs():
    detail = failure(BUGS["matmul_drops_its_last_partial_tile"], "conv_net")
    # The stem sums over 75 terms, and the block's first layer over 297.
    assert "stablehlo.convolution (jit(conv_net)/block/conv_general_dilated" in detail


def test_a_failure_that_needs_an_earlier_call_says_so():
    detail = failure(BUGS["LosesWritesToADonatedCache"], "decoder_step")
    assert detail.startswith("in call 1, output")
    assert "what an earlier call leaves behind" in detail


def test_a_backend_that_takes_only_onnx_gets_every_model_in_two_dtypes():
    report = testing.run("onnxruntime", only="models")
    assert report.ok, str(report)
    passed = [outcome.test.dtype for outcome in report.with_status(testing.Status.PASSED)]
    assert passed == ["float32", "float16"] * 3


@pytest.mark.parametrize(
    ("model", "right", "wrong", "scope"),
    [
        ("encoder_block", "Tanh", "Erf", "feed_forward"),
        ("decoder_step", "LessOrEqual", "Less", "attention"),
        ("conv_net", "MaxPool", "AveragePool", "stem"),
    ],
)
def test_a_failure_in_onnx_names_the_first_node_that_differs(model, right, wrong, scope):
    class MistakesAnOp(OnnxRuntimeBackend):
        name = "faulty"

        def compile(self, program, options):
            changed = program.module()
            for node in changed.graph.node:
                node.op_type = wrong if node.op_type == right else node.op_type
            return super().compile(ifrt.Program.from_onnx(changed), options)

    before = ifrt.get_options("onnxruntime")
    detail = failure(MistakesAnOp, model)
    assert "differs from plain 'onnxruntime' at op" in detail
    assert f"{right} (/{scope}/{right}_" in detail
    assert ifrt.get_options("onnxruntime") == before


@pytest.mark.parametrize(("pattern", "count"), [("models", 3), ("ops", 0), ("runtime", 0)])
def test_the_models_are_a_part_of_their_own(pattern, count):
    units = itertools.chain(*suite.collect(Subject("reference", quick=True), [pattern]))
    assert sum(test.name.startswith("models.") for unit in units for test in unit.tests) == count
