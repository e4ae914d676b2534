"""Law 1: an execution's options reach that execution and no other."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from ifrt_py import Client, CustomOptions, ExecuteOptions, custom_options
from ifrt_py.testing.runtime import programs, strategies
from ifrt_py.testing.runtime.check import (
    Check,
    NotTaken,
    at_once,
    expect,
    expect_equal,
    output,
    recorded,
)
from ifrt_py.testing.subject import Subject


def each_record_has_its_own_calls_options(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.square_plus(client))
    args = [programs.vector(1), programs.vector(2)]

    def launch(thread: int, calls: Sequence[tuple[int, Any]]) -> dict[int, CustomOptions]:
        sent = {}
        for label, (stream, custom) in enumerate(calls, start=100 * thread):
            options = ExecuteOptions(label, execution_stream_id=stream, custom_options=custom)
            executable.execute(args, options)
            sent[label] = CustomOptions(custom)
        return sent

    def test(threads: list[list[tuple[int, Any]]]) -> None:
        with recorded(client) as records:
            sent = at_once([functools.partial(launch, *thread) for thread in enumerate(threads)])
        expected = {label: custom for own in sent for label, custom in own.items()}
        expect_equal(len(records), len(expected), "the number of records")
        arrived = {record.launch_id: record.custom_options for record in records}
        expect_equal(arrived, expected, "the options by launch_id")

    calls = st.none() | strategies.custom_options(subject)
    strategies.for_all(subject, strategies.interleavings(calls), test)


def ambient_options_never_reach_a_neighbouring_task(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.square_plus(client))
    args = [programs.vector(1), programs.vector(2)]

    async def request(number: int) -> None:
        with custom_options({"task": number, "winner": "scope"}):
            await asyncio.sleep(0)  # Lets every other task enter its scope.
            await executable.execute(
                args, ExecuteOptions(number, custom_options={"winner": "call"})
            )

    async def requests() -> None:
        await asyncio.gather(*map(request, range(8)))

    with recorded(client) as records:
        at_once([lambda: asyncio.run(requests())])  # The caller's thread may have a loop already.
    expected = {number: {"task": number, "winner": "call"} for number in range(8)}
    arrived = {record.launch_id: dict(record.custom_options) for record in records}
    expect_equal(arrived, expected, "the options by task")


def kernels_read_their_own_calls_options(client: Client, subject: Subject) -> None:
    if (option_reader := subject.declared.option_reader) is None:
        raise NotTaken("set Conformance.option_reader to take it")
    executable = client.compile(option_reader("ticket"))

    def launch(calls: Sequence[tuple[int, int | None]]) -> None:
        results = []
        for stream, ticket in calls:
            custom = None if ticket is None else {"ticket": ticket}
            options = ExecuteOptions(execution_stream_id=stream, custom_options=custom)
            results.append(executable.execute([], options))
        expected = [-1 if ticket is None else ticket for _, ticket in calls]
        expect_equal([output(result).item() for result in results], expected, "what kernels read")

    def test(threads: list[list[tuple[int, int | None]]]) -> None:
        at_once([functools.partial(launch, calls) for calls in threads])

    tickets = st.none() | st.integers(0, 2**31 - 1)
    strategies.for_all(subject, strategies.interleavings(tickets), test)


def kernels_find_their_option_among_many(client: Client, subject: Subject) -> None:
    if (option_reader := subject.declared.option_reader) is None:
        raise NotTaken("set Conformance.option_reader to take it")
    # A fixed table would run out of rows, or cut the keys off before they differ.
    keys = [f"{'long.' * 30}{number:03}" for number in range(200)]
    options = ExecuteOptions(custom_options={key: number for number, key in enumerate(keys)})
    for number in (0, len(keys) - 1):
        result = client.compile(option_reader(keys[number])).execute([], options)
        expect_equal(output(result).item(), number, f"option {number} of {len(keys)}")


def traced_ops_belong_to_the_execution_that_ran_them(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.slow(client))
    args = client.put(programs.slow_inputs(0))
    output(executable.execute(args))
    with recorded(client) as records:
        tracer = client.start_trace()
        try:
            # One launch_id for all: it is the caller's label, and must not serve as an identity.
            at_once([lambda: output(executable.execute(args, ExecuteOptions(launch_id=7)))] * 3)
        finally:
            ops = tracer.stop()
    # A backend need not report ops, but one that means to must.
    if any(ops.values()) or any(tracer.should_have_ops(r.execution_id or 0) for r in records):
        names = [{op.name for op in ops.get(record.execution_id or 0, ())} for record in records]
        expect(
            all(own and own == names[0] for own in names),
            f"three runs of one program should each have its ops, got {names}",
        )


checks = [
    Check(each_record_has_its_own_calls_options),
    Check(ambient_options_never_reach_a_neighbouring_task),
    Check(kernels_read_their_own_calls_options),
    Check(kernels_find_their_option_among_many),
    Check(traced_ops_belong_to_the_execution_that_ran_them),
]
