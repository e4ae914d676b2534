"""A program is a signature and a payload, and the runtime asks no more of a format."""

import pickle

import attrs
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import backend
from ifrt_py.runtime.archive import Archive
from onnx_models import ADD, program

X = np.ones((2, 3), np.float32)


@attrs.frozen
class Named(backend.Payload):
    """Stands for a model that only a backend has."""

    format = "named"
    model: str

    def fingerprint(self, signature):
        return self.model

    def text(self):
        return f"the model {self.model}"


class Negating(backend.Executable):
    def run(self, args, launch):
        return [-args[0]]


class ByName(backend.Backend):
    name, formats = "by-name", ("named",)

    def compile(self, program, options):
        return Negating(program)


def test_a_program_that_is_only_a_name_and_a_signature_runs_and_is_checked(tmp_path):
    x, y = (ifrt.ArraySpec(("batch", 3), np.float32, name) for name in "xy")
    signature = backend.Signature(inputs=(x,), outputs=(y,), takes_names=True)
    negate = ifrt.Program("negate", signature, Named("negate-7"))
    assert (negate.format, negate.text) == ("named", "the model negate-7")
    with ifrt.Client(ByName) as client:
        executable = client.compile(negate)
        np.testing.assert_array_equal(executable(x=X), -X)
        np.testing.assert_array_equal(executable.execute({"x": X[:1]}).wait()[0], -X[:1])
        with pytest.raises(ifrt.InvalidArgumentError, match=r"float32\[batch,3\]"):
            executable(X.T)
    with pytest.raises(ifrt.UnimplementedError, match="'named' cannot be saved"):
        negate.save(tmp_path / "negate.ifrt")


@pytest.mark.parametrize("make", [lambda: program(ADD), lambda: ifrt.Program.from_jax(abs, X)])
def test_bytes_are_the_saved_file_and_give_the_program_back(make, tmp_path):
    (made := make()).save(path := tmp_path / "saved.ifrt")
    data = made.to_bytes()
    assert data == path.read_bytes()
    for copy in ifrt.Program.from_bytes(memoryview(data)), pickle.loads(pickle.dumps(made)):
        assert (copy, copy.name, copy.inputs) == (made, made.name, made.inputs)
    with pytest.raises(ifrt.DataLossError, match="checksum"):
        ifrt.Program.from_bytes(data[:-1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"func.func @main() { return }" * 9, "not a saved program"),
        ("model.ifrt", "use Program.load"),
        (Archive({"program": {"format": "os:system"}}, {}).to_bytes(), "'os:system'.*upgrade"),
    ],
)
def test_other_bytes_are_refused(data, message):
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        ifrt.Program.from_bytes(data)
