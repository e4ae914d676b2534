"""Our warnings name the user's line."""

import numpy as np
import pytest

import ifrt_py as ifrt


def test_a_warning_from_tracing_or_from_loading_names_the_callers_file(tmp_path):
    with pytest.warns(RuntimeWarning) as caught:
        program = ifrt.Program.from_jax(lambda x: x / 2, np.ones(2, np.int64))
        with ifrt.get_client("reference") as client:
            client.compile(program).save(tmp_path / "half.ifrt")
        with ifrt.get_client("cpu") as client:
            client.load(tmp_path / "half.ifrt")
    assert [warning.filename for warning in caught] == [__file__] * 2
