import pytest

import ifrt_py as ifrt
import outside_cases
from ifrt_py import testing


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.long)])
def test_it_passes_the_suite_with_no_gaps(name, quick):
    report = testing.run(name, quick=quick)
    assert report.ok, str(report)
    assert not report.with_status(testing.Status.GAP)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def each_client(request):
    with ifrt.get_client(request.param) as client:
        yield client


@pytest.mark.sampled
@outside_cases.for_each_case()
def test_it_passes_stablehlos_own_case(each_client, case):
    outside_cases.assert_gives_the_expected_outputs(each_client, case)
