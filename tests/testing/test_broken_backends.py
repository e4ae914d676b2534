"""A few of the bugs that `make planted-bugs` plants, and the means to plant them."""

import re
from pathlib import Path

import numpy as np
import pytest

import planted_bugs
from ifrt_py import testing
from own_backends import registered
from planted_bugs import runtime

BUGS = {bug.__name__: bug for bug in planted_bugs.CAUGHT_BY}


def with_kernel(name, kernel):
    members = {"kernels": {f"stablehlo.{name}": kernel}}
    return type(f"Wrong{name.title()}", (runtime.Tampered,), members)


# One bug for each runtime test that has any.
CAUGHT_BY = {bug: test for test, bug in {t: b for b, t in runtime.CAUGHT_BY.items()}.items()} | {
    BUGS["maximum_ignores_nan"]: "max/float32/extremes",
    BUGS["division_rounds_down"]: "divide_truncate/int32/matrix",
    BUGS["tanh_in_float64_is_computed_in_float32"]: "tanh/float64/matrix",
    BUGS["matmul_rounds_large_factors_to_ten_bits"]: "matmul/float32/large_tiles_64x128x64",
    with_kernel("negate", lambda op, x: -np.atleast_1d(x)): "neg/float32/scalar",
    with_kernel("abs", lambda op, x: np.abs(x) + 0 * x.max()): "abs/float32/empty",
}


@pytest.mark.parametrize("broken", CAUGHT_BY, ids=lambda broken: broken.__name__)
def test_a_broken_backend_is_caught(broken):
    with registered(broken) as name:
        report = testing.run(name, only=CAUGHT_BY[broken], quick="." in CAUGHT_BY[broken])
    assert [outcome.status for outcome in report.outcomes] == [testing.Status.FAILED]


@pytest.mark.parametrize(
    ("sound", "only"),
    [(runtime.Tampered, set(CAUGHT_BY.values())), (runtime.OwnStreams, ["*order"])],
)
def test_the_backends_that_they_derive_from_pass(sound, only):
    with registered(sound) as name:
        report = testing.run(name, only=only)
    assert report.ok, report


def test_the_docs_give_the_number_of_planted_bugs():
    page = (Path(__file__).parents[2] / "docs/conformance.md").read_text()
    assert re.findall(r"plants (\d+) bugs", page) == [str(len(BUGS))]
