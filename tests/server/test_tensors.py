"""A tensor is taken exactly as it is, or refused. tests/stress fuzzes the decoders round it."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ifrt_py as ifrt
from ifrt_server.inference import tensors
from ifrt_server.inference.tensors import Port, Tensor

NUMBERS = [np.dtype(each) for each in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
TEXTS = st.lists(st.text(), max_size=4).map(lambda texts: np.array(texts, np.dtypes.StringDType()))


@given(arrays.arrays(st.sampled_from(NUMBERS), SHAPES) | TEXTS)
def test_an_array_comes_back_as_it_was_from_both_forms(array):
    port = Port("x", array.dtype, None)
    sent = port.stand_in(array)
    for data in (tensors.raw_bytes(sent), json.loads(json.dumps(tensors.values(sent)))):
        found = port.read(Tensor("x", port.datatype, sent.shape, data))
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "saying"),
    [
        ("int32", [1], [1.5], "got float"),
        ("int32", [1], [True], "got bool"),
        ("int32", [1], ["1"], "got str"),
        ("uint8", [1], [-1], "does not fit"),
        ("int64", [1], [2**63], "does not fit"),
        ("float16", [1], [1e5], "does not fit"),
        ("float32", [1], [10**400], "does not fit"),
        ("float32", [1], [None], "got NoneType"),
        ("bool", [1], [1], "got int"),
        ("float32", [2, 2], [[1, 2, 3], [4]], "got list"),
        ("float32", [2, 2], [[1], [2], [3], [4]], "nested"),
        ("float32", [2, 3], [[1, 2], [3, 4], [5, 6]], "nested"),
        ("float32", [3], [1, 2], "should have 3 elements"),
        ("float32", [1], b"abc", "should have 4 bytes"),
        ("float32", [-1, -1], b"abcd", "no request can fill"),
        ("float32", [0, 2**40], b"", "no request can fill"),
        ("T", [1], b"\x09\0\0\0short", "a length of 4 bytes"),
        ("T", [1], b"\x01\0\0\0\xff", "UTF-8"),
        ("T", [1], ["\ud800"], "UTF-8"),
        (ml_dtypes.int4, [1], [9], "no int4"),
        (ml_dtypes.float8_e4m3fn, [1], [0.3], "round it first"),
    ],
)
def test_no_value_is_cast_to_fit(dtype, shape, data, saying):
    port = Port("x", np.dtype(dtype), None)
    with pytest.raises(ifrt.InvalidArgumentError, match=saying):
        port.read(Tensor("x", port.datatype, shape, data))
