"""A donated input is given up, and any other stays as it was."""

from ifrt_py import Client, ExecuteOptions, InvalidArgumentError
from ifrt_py.testing.runtime.check import (
    Check,
    expect,
    expect_equal,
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


def a_donated_input_is_deleted(client: Client, subject: Subject) -> None:
    executable = client.compile(square_plus(client, donate=True))
    expect_equal(executable.donatable_input_indices, (0,), "donatable_input_indices")
    x, y = client.put([vector(1), vector(2)])
    expect_values(output(executable.execute([x, y])), square_plus_of(1, 2), "the output")
    expect(x.is_deleted(), "the donated input is still alive")
    with expect_error(InvalidArgumentError, "donated"):
        executable.execute([x, y])


def other_inputs_keep_their_values(client: Client, subject: Subject) -> None:
    for length in (LENGTH, LARGE_LENGTH):
        x, y = client.put([vector(1, length), vector(2, length)])
        output(client.compile(square_plus(client, length=length)).execute([x, y]))
        expect_values(x, vector(1, length), "after the call, input 0")
        expect_values(y, vector(2, length), "after the call, input 1")


def one_array_can_be_two_inputs(client: Client, subject: Subject) -> None:
    x = client.put(vector(1))
    result = client.compile(square_plus(client)).execute([x, x])
    expect_values(output(result), square_plus_of(1, 1), "the output")
    expect_values(x, vector(1), "after the call, the input")


def each_binding_keeps_its_own_weights(client: Client, subject: Subject) -> None:
    executable = client.compile(square_plus(client))
    bound = {seed: executable.bind(vector(seed)) for seed in (1, 2)}
    bound[3] = bound[1].rebind(vector(3))
    for seed in (1, 2, 3, 1):
        result = bound[seed].execute([vector(0)])
        expect_values(output(result), square_plus_of(seed, 0), f"the output of binding {seed}")


def a_non_donatable_input_survives(client: Client, subject: Subject) -> None:
    executable = client.compile(square_plus(client, donate=True))
    x = client.put(vector(1))
    result = executable.execute([x, vector(2)], ExecuteOptions(non_donatable_input_indices=[0]))
    expect_values(output(result), square_plus_of(1, 2), "the output")
    expect_values(x, vector(1), "the input that was kept")


def host_and_bound_arrays_are_never_donated(client: Client, subject: Subject) -> None:
    executable = client.compile(square_plus(client, donate=True))
    host = vector(1)
    output(executable.execute([host, vector(2)]))
    expect_values(host, vector(1), "the caller's NumPy array")
    bound = executable.bind(host)
    for seed in (2, 3):
        expect_values(output(bound.execute([vector(seed)])), square_plus_of(1, seed), "the output")


def an_output_can_be_donated_before_it_is_ready(client: Client, subject: Subject) -> None:
    executable = client.compile(square_plus(client, donate=True))
    zeros = vector(0) * 0
    state = client.put(zeros + 2)
    for _ in range(3):
        (state,) = executable.execute([state, zeros]).outputs
    expect_values(state, zeros + 256, "2 squared three times")


checks = [
    Check(a_donated_input_is_deleted),
    Check(other_inputs_keep_their_values),
    Check(one_array_can_be_two_inputs),
    Check(each_binding_keeps_its_own_weights),
    Check(a_non_donatable_input_survives),
    Check(host_and_bound_arrays_are_never_donated),
    Check(an_output_can_be_donated_before_it_is_ready),
]
