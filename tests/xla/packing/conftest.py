import pytest

import ifrt_py as ifrt
from ifrt_xla import native
from ifrt_xla.packing import calls


@pytest.fixture(scope="module")
def client():
    if calls.instruction_set() is None:
        pytest.skip("needs the extension, and a processor that it has kernels for")
    with ifrt.get_client("cpu") as client:
        yield client


@pytest.fixture(scope="module", params=["avx512", "avx2", "neon"])
def each_instruction_set(request, client):
    """Less `avx512dot`, which differs only for narrow packings, whose tests name it."""
    if request.param not in native.extension().packed_handlers():
        pytest.skip(f"this processor has no {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "instruction_set", lambda: request.param)
        yield
