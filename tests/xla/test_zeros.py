"""A large broadcast zero is made on its device."""

import ml_dtypes
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_xla import zeros


@pytest.mark.parametrize(
    "value",
    [
        np.float16(0),
        np.float64(0),
        ml_dtypes.bfloat16(0),
        np.bool_(0),
        np.float32(-0.0),
        np.int8(3),
    ],
    ids=repr,
)
def test_it_has_those_bits_in_memory_that_has_held_others(value, monkeypatch):
    monkeypatch.setattr(zeros, "LEAST_BYTES", 1)
    given = np.broadcast_to(value, (7, 9001))
    assert zeros.is_broadcast_zero(given) == (not any(value.tobytes()))
    with ifrt.get_client("cpu", device_count=2) as client:
        for device in client.devices:
            client.put(np.ones_like(given, order="C"), device).delete()
            first, second = client.put([given, given], device)
            second.delete()
            assert (first.dtype, first.devices()) == (given.dtype, {device})
            assert np.asarray(first).tobytes() == given.tobytes()


def test_an_array_that_only_begins_with_zero_is_copied(monkeypatch):
    monkeypatch.setattr(zeros, "LEAST_BYTES", 1)
    given = np.broadcast_to(np.arange(3.0), (2, 3))
    with ifrt.get_client("cpu") as client:
        np.testing.assert_array_equal(client.put(given), given)
