import itertools

import pytest

from ifrt_py import testing
from ifrt_py.testing import suite
from ifrt_py.testing.subject import Subject
from own_backends import registered
from planted_bugs import CAUGHT_BY

BUGS = {bug.__name__: bug for bug in CAUGHT_BY}


def failure(bug, model):
    with registered(BUGS[bug]) as name:
        (outcome,) = testing.run(name, quick=True, only=f"models.{model}").outcomes
    assert outcome.status is testing.Status.FAILED
    return outcome.detail


def test_a_failure_names_the_first_op_that_differs():
    detail = failure("matmul_drops_its_last_partial_tile", "conv_net")
    # The stem sums over 75 terms, and the block's first layer over 297.
    assert "stablehlo.convolution (jit(conv_net)/block/conv_general_dilated" in detail


def test_a_failure_that_needs_an_earlier_call_says_so():
    detail = failure("LosesWritesToADonatedCache", "decoder_step")
    assert detail.startswith("in call 1, output")
    assert "what an earlier call leaves behind" in detail


@pytest.mark.parametrize(("pattern", "count"), [("models", 3), ("ops", 0), ("runtime", 0)])
def test_the_models_are_a_part_of_their_own(pattern, count):
    units = itertools.chain(*suite.collect(Subject("reference", quick=True), [pattern]))
    assert sum(test.name.startswith("models.") for unit in units for test in unit.tests) == count
