"""Chooses tests and runs them."""

import fnmatch
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from ifrt_py.core.errors import UnavailableError, not_found
from ifrt_py.testing.report import CaseId, Outcome, Report
from ifrt_py.testing.subject import Subject

_MOST_JOBS = 8


class Unit(Hashable, Protocol):
    """Tests that run together: one runtime test, one model, or a batch of op cases."""

    @property
    def tests(self) -> Sequence[CaseId]: ...

    def run(self, subject: Subject) -> list[Outcome]: ...


def run(
    backend: str,
    *,
    quick: bool = False,
    only: Iterable[str] = (),
    progress: Callable[[Sequence[Outcome], int], object] | None = None,
    **creation_options: Any,
) -> Report:
    """Runs the suite on a backend.

    Args:
        backend: Its name, as for `get_client`.
        quick: Take each op's first sample, a few large ones, and fewer random examples.
        only: Patterns that choose tests: `"runtime"`, `"ops"`, `"models"`, `"add"`, `"*/int8"`.
        progress: Called with each batch of outcomes, and the number of tests in all.
        creation_options: Passed to `get_client`.
    """
    subject = Subject(backend, quick, creation_options)
    checks, batches = collect(subject, [only] if isinstance(only, str) else list(only))
    total = sum(len(unit.tests) for unit in (*checks, *batches))
    outcomes: list[Outcome] = []

    def note(results: Iterable[list[Outcome]]) -> None:
        for result in results:
            outcomes.extend(result)
            if progress is not None:
                progress(result, total)

    # Runtime tests change options and look at order, so each has the backend to itself.
    note(check.run(subject) for check in checks)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_JOBS))
    try:
        note(pool.map(lambda batch: batch.run(subject), batches))
    finally:
        pool.shutdown(cancel_futures=True)
    return Report(backend, tuple(outcomes), quick)


def collect(subject: Subject, only: Sequence[str] = ()) -> tuple[Sequence[Unit], Sequence[Unit]]:
    """The tests that `only` chooses: those that run alone, and those that may share the backend.

    The op cases are StableHLO, so a backend that does not take that has none. It gets the models
    in ONNX, and they run alone, because looking for a wrong op changes ONNX Runtime's options.
    """
    try:
        from ifrt_py.testing.model_cases import all_model_cases
        from ifrt_py.testing.op_cases import Batch, all_cases
        from ifrt_py.testing.runtime import all_checks
        from ifrt_py.testing.runtime.programs import takes_stablehlo
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f'the conformance suite needs {error.name}: pip install ".[testing]"'
        ) from error

    with subject.client() as client:  # an absent device is one error, not thousands of failures
        is_stablehlo = takes_stablehlo(client)
    cases = all_cases(subject.quick) if is_stablehlo else []
    models = all_model_cases(subject.quick, "stablehlo" if is_stablehlo else "onnx")
    tests = [
        *(check.tests[0] for check in all_checks),
        *(case.test for case in cases),
        *(model.tests[0] for model in models),
    ]
    for pattern in only:
        if not any(_matches(test, pattern) for test in tests):
            raise not_found("test", pattern, sorted({test.name.split(".")[0] for test in tests}))
    chosen = {test for test in tests if not only or any(_matches(test, p) for p in only)}
    checks = [check for check in all_checks if check.tests[0] in chosen]
    models = [model for model in models if model.tests[0] in chosen]
    if not is_stablehlo:
        return [*checks, *models], []
    return checks, [*Batch.by_op(case for case in cases if case.test in chosen), *models]


def _matches(test: CaseId, pattern: str) -> bool:
    pattern = pattern.strip().lower()
    if pattern == ("ops" if test.dtype else "runtime"):
        return not test.name.startswith("models.")
    return any(fnmatch.fnmatchcase(str(test), pattern + rest) for rest in ("", "/*", ".*"))
