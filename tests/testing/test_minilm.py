import importlib.util

import numpy as np
import pytest

import ifrt_py as ifrt
from examples import minilm


@pytest.mark.long
@pytest.mark.model
@pytest.mark.parametrize("name", ["reference", "iree"])
def test_minilm_gives_the_same_embeddings_as_on_cpu(name):
    if name == "iree" and importlib.util.find_spec("iree") is None:
        pytest.skip("IREE is not installed")
    try:
        params, tokenize = minilm.load()
    except ifrt.UnavailableError as error:
        pytest.skip(str(error))
    tokens = tokenize(["A man is playing a guitar.", "Ünïcode, too."], 16)
    program = ifrt.Program.from_jax(minilm.embed, params, tokens)
    with ifrt.get_client(name) as client, ifrt.get_client("cpu") as cpu:
        actual, expected = (c.compile(program).bind(params)(tokens) for c in (client, cpu))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
