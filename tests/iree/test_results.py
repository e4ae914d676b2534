"""IREE gives the right result or refuses the program.

Compiling is slow, so by default a sample runs, with all that IREE gets wrong without rewriting.
`IFRT_THOROUGH=1` runs everything.
"""

import os
import re

import pytest

import hard_programs
import ifrt_py as ifrt
import outside_cases
from ifrt_py import testing

THOROUGH = bool(os.environ.get("IFRT_THOROUGH"))

# The specification leaves the variant of Philox open, and with three words of state IREE's differs.
OPEN = "philox_3|philox_carry"
REWRITTEN = (
    "(sin|cos|tan|cbrt|atan2)_far|pow|conversions|top_k|.*gather|.*scatter_w|batched"
    "|product_of|boolean|sharding|rev_u|scatter_max"
)
REFUSED = (
    "narrow_types|approximate_top_k|scatter_with_any|linear_algebra|failed_factorization"
    "|tridiagonal_solve$|batch_norm_grad|cholesky|triangular_solve"
    # No trigonometry or cube root in float64.
    "|(a?cos|atan2?|cbrt|igamma|regularized_incomplete_beta|sin)_float64"
    "|(cosh|exp|log1p|rsqrt|sinh|tan)_complex128"
    # No windows over unsigned types, and none that overlap in a gradient.
    "|cum(max|min|sum)_uint|select_and_scatter"
)


def chosen(names):
    return [
        name
        for index, name in enumerate(sorted(names))
        if (THOROUGH or index % 16 == 0 or re.match(REWRITTEN, name)) and not re.match(OPEN, name)
    ]


def assert_right_or_refused(name, check):
    if re.match(REFUSED, name):
        with pytest.raises((ifrt.UnimplementedError, ifrt.CompileError)):
            check()
    else:
        check()


@pytest.mark.long
def test_it_passes_a_sample_of_the_conformance_suite(iree):
    report = testing.run("iree", quick=True, only=["delivery", "donation", "saving", "matmul"])
    assert report.ok, str(report)


@pytest.mark.long
def test_it_passes_the_conformance_suite(iree):
    report = testing.run("iree", quick=not THOROUGH)
    assert report.ok, str(report)


@pytest.mark.sampled
@pytest.mark.parametrize("name", chosen(hard_programs.HARD))
def test_it_agrees_with_xla_or_refuses(iree, name):
    with ifrt.get_client("cpu") as cpu:
        assert_right_or_refused(name, lambda: hard_programs.assert_same_as_cpu(name, iree, cpu))


@pytest.mark.long
@outside_cases.for_each_case(chosen(outside_cases.TOLERANCES))
def test_it_passes_stablehlos_own_case_or_refuses(iree, case):
    assert_right_or_refused(
        case, lambda: outside_cases.assert_gives_the_expected_outputs(iree, case)
    )
