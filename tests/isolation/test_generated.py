"""Whatever a generated program does, a request gets what it gets alone, or is refused."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import generated_programs as programs
import ifrt_profiling
import ifrt_py as ifrt
from ifrt_py import serving

SIZES = {"batch": [4], "n": [6]}
SHAPES = st.lists(st.tuples(st.integers(1, 2), st.integers(1, 6)), min_size=2, max_size=3)
FORMATS = pytest.mark.parametrize("format", ["stablehlo", "onnx"])


def requests(shapes, *, with_nan=False):
    """Of unlike scales and signs, with the value that wakes the rare steps."""
    chance = np.random.default_rng(0)
    arrays = [
        (chance.uniform(1, 2, (*shape, 2)) * scale).astype("f4")
        for shape, scale in zip(shapes, (-1, 3, 0.1), strict=False)
    ]
    arrays[1][0, 0, 0] = programs.RARE
    arrays[0][0, 0, 1] = np.nan if with_nan else arrays[0][0, 0, 1]
    return arrays


def together(client, served, arrays):
    """The tickets, whether any were merged, and the warnings."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", RuntimeWarning)
        queue = serving.Queue(served, batching=serving.Batching())
    with ifrt_profiling.Ledger(client) as ledger, queue, queue._admission.lock:
        tickets = [queue.submit([x]) for x in arrays]
    executions = [record.execution_id for record in ledger.records()]
    said = [str(each.message) for each in said if each.category is RuntimeWarning]
    return tickets, len(set(executions)) < len(executions), said


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, 2e-3, 2e-3 * np.nan_to_num(abs(expected)).max())


@pytest.mark.long
@FORMATS
@settings(max_examples=25)
@given(programs.names(*programs.MIX_ROWS, *programs.MIX_PLACES), st.integers(1, 5))
def test_rows_are_merged_exactly_when_no_step_mixes_them(format, steps, n):
    client = ifrt.get_client("onnxruntime" if format == "onnx" else "reference")
    mixes = not programs.MIX_ROWS.keys().isdisjoint(steps)
    arrays, fn = requests([(1, n), (2, n), (1, n)], with_nan=True), programs.function(steps)
    if format == "onnx":
        alone = served = client.compile(programs.model(steps))
    else:
        padded = serving.Padded(["batch", n, 2], "f4")
        alone, served = fn, serving.Buckets(client, fn, padded, sizes={"batch": [1, 2, 3, 4]})
    tickets, merged, said = together(client, served, arrays)
    assert len(said) == (not merged) and (mixes or merged)
    for x, ticket in zip(arrays, tickets, strict=True):
        assert_close(ticket.result()[0], np.asarray(alone(x)))


@pytest.mark.long
@FORMATS
@settings(max_examples=25)
@given(programs.names(*programs.MIX_ROWS, *programs.MIX_PLACES), SHAPES)
def test_buckets_give_what_the_program_gives_alone_or_refuse_a_mixer(format, steps, shapes):
    client = ifrt.get_client("onnxruntime" if format == "onnx" else "reference")
    mixes, arrays = not programs.HARMLESS.keys() >= set(steps), requests(shapes)
    if format == "onnx":
        given, alone = [programs.model(steps)], client.compile(programs.model(steps))
    else:
        given = [programs.function(steps), serving.Padded(["batch", "n", 2], "f4")]
        alone = jax.jit(given[0])
    try:
        buckets = serving.Buckets(client, *given, sizes=SIZES)
        for x in arrays:
            assert_close(buckets(x), np.asarray(alone(x)))
        for x, ticket in zip(arrays, together(client, buckets, arrays)[0], strict=True):
            assert_close(ticket.result()[0], np.asarray(alone(x)))
    except ifrt.InvalidArgumentError as error:
        assert mixes
        assert "cannot be cut out" in str(error) or "should have one batch axis" in str(error)
