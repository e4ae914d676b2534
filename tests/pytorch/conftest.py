import pytest

import ifrt_py as ifrt


@pytest.fixture
def client():
    pytest.importorskip("torch").manual_seed(0)
    with ifrt.get_client("onnxruntime") as client:
        yield client
