"""Law 2: custom options change no output, error, order, donation or fingerprint."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from ifrt_py import Client, ExecuteOptions, InvalidArgumentError, custom_options
from ifrt_py.testing.runtime import programs, strategies
from ifrt_py.testing.runtime.check import Check, expect, expect_equal, expect_values, output
from ifrt_py.testing.runtime.streams import expect_in_order
from ifrt_py.testing.subject import Subject


def _for_all_options(subject: Subject, test: Callable[[ExecuteOptions], None]) -> None:
    examples = strategies.custom_options(subject).map(lambda c: ExecuteOptions(custom_options=c))
    strategies.for_all(subject, examples, test)


def options_change_no_output(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.square_plus(client))
    args = [programs.vector(seed) / np.float32(7) for seed in (1, 2)]  # Now rounding shows too.
    plain = output(executable.execute(args))

    def test(options: ExecuteOptions) -> None:
        expect_values(output(executable.execute(args, options)), plain, "with options, the output")

    _for_all_options(subject, test)


def options_change_no_error(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.square_plus(client))

    def refusal(options: ExecuteOptions | None) -> str:
        try:
            executable.execute([programs.vector(1), np.zeros(3, np.float32)], options)
        except InvalidArgumentError as error:
            return str(error)
        raise AssertionError("an argument of the wrong shape was accepted")

    _for_all_options(subject, lambda options: expect_equal(refusal(options), refusal(None), "it"))


def options_change_no_donation(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.square_plus(client, donate=True))

    def test(options: ExecuteOptions) -> None:
        x, y = client.put([programs.vector(1), programs.vector(2)])
        output(executable.execute([x, y], options))
        expect_equal([x.is_deleted(), y.is_deleted()], [True, False], "which inputs are deleted")

    _for_all_options(subject, test)


def options_change_no_order(client: Client, subject: Subject) -> None:
    urgent: dict[str, Any] = {"priority": 100, "profiling_key": "second", "tenant": "b"}
    first = ExecuteOptions(custom_options={"priority": 0, "profiling_key": "first", "tenant": "a"})
    expect_in_order(client, first, ExecuteOptions(custom_options=urgent))


def options_cause_no_compile(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.square_plus(client))
    args = [programs.vector(1), programs.vector(2)]
    backend = client.runtime.backend

    def test(options: ExecuteOptions) -> None:
        with mock.patch.object(backend, "compile", wraps=backend.compile) as compile_:
            output(executable.execute(args, options))
        expect(not compile_.called, "an execution with options compiled again")

    _for_all_options(subject, test)


def options_change_no_fingerprint(client: Client, subject: Subject) -> None:
    plain = client.compile(programs.square_plus(client))
    with custom_options({"profiling_key": "compile", "precision": "low"}):
        scoped = client.compile(programs.square_plus(client))
    expect_equal(scoped.fingerprint, plain.fingerprint, "the fingerprint under options")


checks = [
    Check(options_change_no_output),
    Check(options_change_no_error),
    Check(options_change_no_donation),
    Check(options_change_no_order),
    Check(options_cause_no_compile),
    Check(options_change_no_fingerprint),
]
