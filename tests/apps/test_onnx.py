import numpy as np
import onnx
import pytest

from onnx_models import ADD, model

X, Y = np.float32([[5, 5, 5]]), np.float32([[1, 2, 3]])


@pytest.fixture(autouse=True)
def files(ifrt_command):
    onnx.save(model(ADD.replace("Add(", "Sub(")), "sub.onnx")
    for name, array in {"x": X, "y": Y, "first": X, "second": Y}.items():
        np.save(name, array)
    np.savez("named", y=Y, x=X)
    np.savez("ordered", X, Y)
    np.savez("misnamed", x=X, why=Y)


@pytest.mark.parametrize(
    "inputs", ["named.npz", "ordered.npz", "y.npy -i x.npy", "first.npy -i second.npy"]
)
def test_inputs_go_by_name_if_they_have_names(ifrt_command, inputs):
    ran = ifrt_command.json(f"run sub.onnx -i {inputs}")
    assert (ran["backend"], ran["outputs"][0]["values"]) == ("onnxruntime", [[4, 3, 2]])


def test_mistakes_are_named(ifrt_command):
    assert "takes no input 'why'" in ifrt_command.error("run sub.onnx -i misnamed.npz")
    assert "'onnxruntime'" in ifrt_command.error("run sub.onnx -i named.npz -b cpu")


def test_inspect_shows_names_and_open_dimensions(ifrt_command):
    facts = ifrt_command.json("inspect sub.onnx")
    assert facts["inputs"][1] == {"shape": ["batch", 3], "dtype": "float32", "path": "y"}
    assert facts["ops"] == {"Sub": 1}
    assert "Sub (x, y)" in ifrt_command("inspect sub.onnx --text")


def test_a_compiled_model_keeps_its_dimensions_open(ifrt_command):
    ifrt_command("compile sub.onnx -i named.npz")
    np.savez("two", x=np.vstack([X, Y]), y=np.vstack([Y, Y]))
    assert "out0 (sum): float32[2,3]" in ifrt_command(
        "run sub.onnxruntime.ifrt -i two.npz -o o.npy"
    )
    assert np.load("o.npy").tolist() == [[4, 3, 2], [0, 0, 0]]


def test_strings_go_through_files(ifrt_command):
    onnx.save(model("f (string[n] a) => (string[n] b) { b = StringConcat(a, a) }"), "join.onnx")
    np.save("a", ["é", "no"])
    assert ifrt_command.json("run join.onnx -i a.npy -o b.npy")["outputs"][0]["values"] == [
        "éé",
        "nono",
    ]
    assert np.load("b.npy").tolist() == ["éé", "nono"]
