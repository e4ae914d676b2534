import contextlib

import pytest

import ifrt_py as ifrt


@pytest.fixture(scope="module")
def server(serve):
    """One for a module's tests. It has a ledger, and serves `scale` and `spin` by name."""
    return serve("scale.onnx", "spin.onnx", "--socket", "ifrt.sock", "--ledger", "ledger.jsonl")


@pytest.fixture
def connect(server):
    """Makes clients, each of which stands for a worker."""
    with contextlib.ExitStack() as clients:

        def connect(served=server):
            return clients.enter_context(
                ifrt.get_client("remote", address=served.addresses["unix"])
            )

        yield connect


@pytest.fixture
def client(connect):
    return connect()
