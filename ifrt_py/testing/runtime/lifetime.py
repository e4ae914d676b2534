"""Who owns which memory, and for how long."""

import numpy as np

from ifrt_py import Client, FailedPreconditionError
from ifrt_py.core.array import HostArray
from ifrt_py.testing.runtime import programs
from ifrt_py.testing.runtime.check import (
    PATIENCE_SECONDS,
    Check,
    expect,
    expect_error,
    expect_values,
    output,
)
from ifrt_py.testing.runtime.programs import (
    LARGE_LENGTH,
    LENGTH,
    square_plus,
    square_plus_of,
    vector,
)
from ifrt_py.testing.subject import Subject


def _aligned(values: HostArray) -> HostArray:
    """A copy on a 64-byte boundary, which is when runtimes are tempted not to copy."""
    space = np.empty(values.nbytes + 64, np.uint8)
    start = -space.ctypes.data % 64
    copy = space[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def put_copies_the_host_buffer(client: Client, subject: Subject) -> None:
    for length in (LENGTH, LARGE_LENGTH):
        host = _aligned(vector(1, length))
        array = client.put(host)
        host.fill(-1)
        expect_values(array, vector(1, length), "after the host buffer was refilled, the array")


def an_array_of_any_size_comes_back_whole(client: Client, subject: Subject) -> None:
    # Around a page, 64 KiB, 1 MiB and 16 MiB, which are the usual pieces of a transfer.
    for length in (2**power + step for power in (10, 14, 18, 22) for step in (-1, 0, 1)):
        host = np.arange(1, length + 1, dtype=np.float32)
        expect_values(client.put(host), host, f"the array of {host.nbytes} bytes")


def a_refilled_host_buffer_is_read_again(client: Client, subject: Subject) -> None:
    for length in (LENGTH, LARGE_LENGTH):
        executable = client.compile(square_plus(client, length=length))
        x, y = vector(1, length), vector(2, length)
        for last in (1, 2, 3):
            x[-1] = last  # Its address and its first bytes stay the same.
            expect_values(output(executable.execute([x, y])), x * x + y, f"output {last}")


def values_on_the_host_outlive_later_reads(client: Client, subject: Subject) -> None:
    for length in (LENGTH, LARGE_LENGTH):
        arrays = client.put([vector(seed, length) for seed in range(3)])
        for seed, values in enumerate([np.asarray(array) for array in arrays]):
            expect_values(values, vector(seed, length), f"what was read from array {seed}")


def new_arrays_leave_an_output_alone(client: Client, subject: Subject) -> None:
    """They are likely to get the memory of the inputs and of the execution's scratch space."""
    executable = client.compile(square_plus(client, donate=True))
    x, y = client.put([vector(1), vector(2)])
    (result,) = executable.execute([x, y]).wait(PATIENCE_SECONDS)
    y.delete()
    del x, y
    later = client.put([vector(seed) for seed in range(3, 7)])
    expect_values(result, square_plus_of(1, 2), "the output")
    for seed, array in enumerate(later, start=3):
        expect_values(array, vector(seed), "an array that was put later")


def execute_is_done_with_host_buffers_when_it_returns(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.slow(client))
    x, step = programs.slow_inputs(3)
    buffers = [_aligned(x), _aligned(step)]
    result = executable.execute(buffers)
    for buffer in buffers:
        buffer.fill(0)
    expect_values(output(result), x, "after the host buffers were refilled, the output")


def put_keeps_values_whatever_their_layout(client: Client, subject: Subject) -> None:
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    spread = np.broadcast_to(matrix[0], (2, 4))
    for host in (matrix.T, matrix[::-1, ::2], spread, matrix[:0], matrix[1, 1, ...]):
        expect_values(client.put(host), host, f"the array with strides {host.strides}")


def an_output_outlives_later_calls(client: Client, subject: Subject) -> None:
    # 300 calls go round a ring of 256 buffers or command slots.
    for length, calls in ((LENGTH, 300), (LARGE_LENGTH, 4)):
        executable = client.compile(square_plus(client, length=length))
        results = [executable.execute([vector(i, length), vector(0, length)]) for i in range(calls)]
        output(results[-1])
        for i, result in enumerate(results):
            expect_values(output(result), square_plus_of(i, 0, length), f"the output of call {i}")


def programs_that_look_alike_keep_their_own_code(client: Client, subject: Subject) -> None:
    made = square_plus(client), programs.look_alike(client), square_plus(client, length=LENGTH + 1)
    executables = [client.compile(program) for program in made]
    for executable, factor in zip(executables, (1, 2, 1), strict=True):
        (length,) = executable.inputs[0].shape
        x, y = vector(1, length), vector(2, length)
        expected = x * vector(factor, length) + y
        expect_values(output(executable.execute([x, y])), expected, "the output")


def work_in_flight_survives_deletion(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.slow(client))
    inputs = programs.slow_inputs(4)
    args = client.put(inputs)
    results = [executable.execute(args) for _ in range(2)]
    for resource in (*args, executable):
        resource.delete()
    for result in results:
        expect_values(output(result), inputs[0], "the output")
    with expect_error(FailedPreconditionError, "deleted"):
        executable.execute(inputs)


def close_finishes_what_is_in_flight(client: Client, subject: Subject) -> None:
    executable = client.compile(programs.slow(client))
    inputs = programs.slow_inputs(5)
    result = executable.execute(inputs)
    client.close()
    expect(result.outputs[0].is_ready(), "close returned while an execution was running")
    with expect_error(FailedPreconditionError, "closed"):
        executable.execute(inputs)


def closing_one_client_leaves_another_working(client: Client, subject: Subject) -> None:
    executable = client.compile(square_plus(client))
    subject.client().close()
    result = executable.execute([vector(1), vector(2)])
    expect_values(output(result), square_plus_of(1, 2), "the output")


checks = [
    Check(put_copies_the_host_buffer),
    Check(execute_is_done_with_host_buffers_when_it_returns),
    Check(put_keeps_values_whatever_their_layout),
    Check(an_array_of_any_size_comes_back_whole),
    Check(a_refilled_host_buffer_is_read_again),
    Check(values_on_the_host_outlive_later_reads),
    Check(new_arrays_leave_an_output_alone),
    Check(an_output_outlives_later_calls),
    Check(programs_that_look_alike_keep_their_own_code),
    Check(work_in_flight_survives_deletion),
    Check(close_finishes_what_is_in_flight),
    Check(closing_one_client_leaves_another_working),
]
