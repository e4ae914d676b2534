import re
import subprocess
import sys

import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import testing
from ifrt_py.backend import Conformance, Gap
from ifrt_py.testing import Status
from ifrt_py.testing.runtime.check import Check
from ifrt_py.testing.subject import Subject
from ifrt_reference import ReferenceBackend
from own_backends import registered


def no_doubles(op, x):
    if x.dtype == np.float64:
        raise NotImplementedError("no 64-bit unit")
    return np.floor(x)


def declaring(*gaps, parts=()):
    class Partial(ReferenceBackend):
        name = "partial"
        kernels = {"stablehlo.floor": no_doubles, "stablehlo.ceil": lambda op, x: x}  # noqa: RUF012
        conformance = Conformance(gaps=gaps, parts=parts)

    return registered(Partial)


def dtypes_with(status, report):
    return {outcome.test.dtype for outcome in report.with_status(status)}


def test_an_error_fails_only_the_cases_that_cause_it():
    with declaring() as name:
        report = testing.run(name, only="floor")
    assert dtypes_with(Status.FAILED, report) == {"float64"}
    assert dtypes_with(Status.PASSED, report) == {"float32", "float16", "bfloat16"}
    assert not report.ok


def test_a_declared_gap_is_listed_by_op_and_dtype_with_its_reason():
    with declaring(Gap("fl*", "it has no 64-bit unit", dtypes="float64")) as name:
        report = testing.run(name, only="floor")
    assert report.ok
    assert "float32: 8 passed; float64: 4 gap; float16 bfloat16: 5 passed" in str(report)
    assert "gap: it has no 64-bit unit (floor)" in str(report)


def test_a_gap_that_passes_is_flagged():
    with declaring(Gap("floor", "too wide", dtypes="float*", except_samples="empty")) as name:
        report = testing.run(name, only="floor/*/matrix")
    assert dtypes_with(Status.CLOSED_GAP, report) == {"float32", "float16"}
    assert not report.ok


@pytest.mark.parametrize(("excused", "status"), [(False, Status.FAILED), (True, Status.GAP)])
def test_a_gap_excuses_wrong_values_only_if_it_says_so(excused, status):
    with declaring(Gap("ceil", "unfinished", wrong_values=excused)) as name:
        (outcome,) = testing.run(name, only="ceil", quick=True).outcomes
    assert outcome.status is status


def test_a_gap_needs_a_reason():
    with pytest.raises(ifrt.InvalidArgumentError, match="reason"):
        Gap("ceil", " ")


def test_a_failure_shows_the_call_the_values_and_the_command_that_repeats_it():
    with declaring() as name:
        report = testing.run(name, only="ceil/float32/scalar")
    for part in ("call: ceil(", "expected: ", "actual: ", "partial --only ceil/float32/scalar"):
        assert part in str(report)
    assert report.to_json()["tests"][0]["command"] in str(report)


def test_of_an_ops_failures_the_smallest_is_shown_with_a_command_that_fails_again():
    class LosesTheTail(ReferenceBackend):
        name = "short"
        kernels = {"stablehlo.abs": lambda op, x: np.abs(x) if x.size < 1000 else x}  # noqa: RUF012

    with registered(LosesTheTail) as name:
        text = str(testing.run(name, only="abs/*float*/large_*"))
        (command,) = re.findall(r"\$ ifrt conformance short --only (\S+)", text)
        assert not testing.run(name, only=command).ok
    assert "FAILED abs/float32/large_array_1024, the smallest of 4 that fail" in text
    assert "call: abs(float32[1024])" in text


def test_a_case_that_fails_only_among_others_is_repeated_with_them():
    class SharesABuffer(ReferenceBackend):
        name = "sharing"

        def compile(self, program, options):
            executable = super().compile(program, options)
            run = executable.run
            executable.run = lambda args, launch: run(args, launch)[-1:] * len(program.outputs)
            return executable

    with registered(SharesABuffer) as name:
        text = str(testing.run(name, quick=True, only=["ceil", "floor"]))
    assert "It passes alone" in text
    assert "$ ifrt conformance sharing --quick --only ceil --only floor" in text


@pytest.mark.parametrize(("parts", "status"), [((), Status.NOT_TAKEN), ("mesh", Status.PASSED)])
def test_an_optional_part_is_only_for_backends_that_opt_in(parts, status):
    with declaring(parts=parts) as name:
        (outcome,) = Check(lambda client, subject: None, part="mesh").run(Subject(name))
    assert outcome.status is status


def test_a_pattern_that_chooses_nothing_is_an_error():
    with pytest.raises(ifrt.NotFoundError, match="did you mean 'matmul'"):
        testing.run("reference", only="matmull")


def test_a_missing_extra_says_how_to_install_it(python):
    said = python("""
        import sys
        sys.modules["hypothesis"] = None
        import ifrt_py.testing
        try:
            ifrt_py.testing.run("reference")
        except ifrt_py.UnavailableError as error:
            print(error)
    """)
    assert 'pip install ".[testing]"' in said


def test_importing_the_library_loads_no_backend_no_jax_and_no_pytest(python):
    heavy = {"jax", "pytest", "hypothesis", "iree", "ifrt_xla", "ifrt_reference", "ifrt_iree"}
    code = f"import sys, ifrt_py, ifrt_py.testing; print(sorted({heavy} & set(sys.modules)))"
    assert python(code, fresh=True) == "[]\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "status", "saying"),
    [
        (
            ["--ifrt-backend", "reference", "--ifrt-quick", "-k", "donation or erf_inv"],
            0,
            "9 passed",
        ),
        (["--ifrt-backend", "refrence"], 2, "did you mean 'reference'"),
    ],
)
def test_pytest_runs_the_suite_from_any_folder(tmp_path, arguments, status, saying):
    command = [sys.executable, "-m", "pytest", "--pyargs", "ifrt_py.testing", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, saying in done.stdout) == (status, True), done.stdout + done.stderr
