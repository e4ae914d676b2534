import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_xla import compiler, extrema, jaxlib_api


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("reduce", [jnp.max, jnp.min])
def test_a_large_reduction_keeps_a_nan_and_is_right_without_one(client, reduce, dtype):
    x = np.random.default_rng(0).normal(size=(4, 4096)).astype(dtype)
    x[0, 0] = x[1, 17] = x[2, -1] = np.nan
    exe = client.compile(ifrt.Program.from_jax(lambda x: reduce(x, axis=1), x))
    np.testing.assert_array_equal(exe(x), getattr(np, reduce.__name__)(x, axis=1))


def test_code_that_was_saved_without_the_check_is_compiled_again(client, monkeypatch, tmp_path):
    x = np.ones(4096, np.float32)
    x[17] = np.nan
    with monkeypatch.context() as as_released:
        as_released.setattr(extrema, "keep_nan", lambda module: None)
        as_released.setattr(compiler, "_KEEPS_NAN", 0)
        client.compile(ifrt.Program.from_jax(jnp.max, x)).save(tmp_path / "old.ifrt")
    client.load(tmp_path / "old.ifrt", strict=True).save(tmp_path / "new.ifrt")
    assert np.isnan(client.load(tmp_path / "old.ifrt", strict=True)(x))
    monkeypatch.setattr(jaxlib_api, "compile_and_load", None)
    assert np.isnan(client.load(tmp_path / "new.ifrt", strict=True)(x))
