"""The suite as pytest sees it: a test for each runtime test, and for each op in each dtype."""

import functools
import itertools

import pytest

from ifrt_py import Error
from ifrt_py.testing.report import Outcome, Report, Status
from ifrt_py.testing.subject import Subject
from ifrt_py.testing.suite import Unit, collect


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Lists the tests for the backends named on the command line."""
    quick, names = map(metafunc.config.getoption, ("--ifrt-quick", "--ifrt-backend"))
    if not names:
        pytest.fail("name the backend to test: --ifrt-backend NAME", pytrace=False)
    subjects = [Subject(name, quick) for name in names]
    try:
        units = {subject: list(itertools.chain(*collect(subject))) for subject in subjects}
    except Error as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    tests = [
        pytest.param(subject, unit, key, id="-".join(filter(None, (subject.name, *key))))
        for subject in subjects
        for unit in units[subject]
        for key in dict.fromkeys(test[:2] for test in unit.tests)
    ]
    metafunc.parametrize(("subject", "unit", "name_and_dtype"), tests)


@functools.lru_cache(maxsize=1)  # The tests of a unit come in a row, and share one run.
def _outcomes(subject: Subject, unit: Unit) -> list[Outcome]:
    return unit.run(subject)


def test_conforms(subject: Subject, unit: Unit, name_and_dtype: tuple[str, str]) -> None:
    """The backend passes, or fails exactly as it declares."""
    outcomes = (o for o in _outcomes(subject, unit) if o.test[:2] == name_and_dtype)
    report = Report(subject.name, tuple(outcomes), subject.quick)
    if not report.ok:
        pytest.fail(str(report), pytrace=False)
    for gap in report.with_status(Status.GAP):
        pytest.xfail(gap.detail)
    for not_taken in report.with_status(Status.NOT_TAKEN):
        pytest.skip(not_taken.detail)
