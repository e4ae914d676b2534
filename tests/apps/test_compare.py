import attrs
import jax
import jax.numpy as jnp
import numpy as np
import onnx

import ifrt_py as ifrt
import onnx_models
from ifrt_onnxruntime import OnnxRuntimeBackend
from ifrt_reference import ReferenceBackend
from own_backends import registered


class ForgetsSigns(ReferenceBackend):
    name = "faulty"
    kernels = {"stablehlo.abs": lambda op, x: x}  # noqa: RUF012


def test_backends_that_agree_say_so(ifrt_command):
    said = ifrt_command("compare model.mlir --backend cpu --backend reference --every-op")
    assert said == "cpu and reference agree on model\n"


def test_it_names_the_first_op_that_differs_even_inside_a_call(ifrt_command):
    with registered(ForgetsSigns):
        said = ifrt_command("compare model.mlir -b faulty -b cpu -i x.npy -i y.npy", status=1)
    assert said == (
        "faulty and cpu differ at op 1, stablehlo.abs (line 8, column 8): "
        "result 0 differs in 1 of 3 elements, first at [1]: -4.0 against 4.0\n"
    )


def test_it_finds_an_op_deep_in_a_traced_program(ifrt_command):
    def model(x):
        for _ in range(150):
            x = jax.nn.relu(jnp.sin(x))
        with jax.named_scope("head"):
            return jax.lax.abs(-x)

    ifrt.Program.from_jax(model, np.zeros(9, np.float32), donate_argnums=0).save("deep.ifrt")
    with registered(ForgetsSigns):
        found = ifrt_command.json("compare deep.ifrt -b faulty", status=1)["first_difference"]
    assert found["op"] == "stablehlo.abs"
    assert "head/abs" in found["source"]


def test_every_op_finds_a_difference_that_the_outputs_hide(ifrt_command):
    ifrt.Program.from_jax(lambda x: jnp.abs(x) ** 2, np.zeros(9, np.float32)).save("even.ifrt")
    with registered(ForgetsSigns):
        assert ifrt_command.json("compare even.ifrt -b faulty")["agree"]
        assert "stablehlo.abs" in ifrt_command("compare even.ifrt -b faulty --every-op", status=1)
        assert "agree" in ifrt_command("compare even.ifrt -b faulty --every-op --tolerance 100")


class OnnxForgetsSigns(OnnxRuntimeBackend):
    name = "faulty"

    def compile(self, program, options):
        payload = attrs.evolve(program.payload, bytecode=program.bytecode.replace(b"Abs", b"Neg"))
        return super().compile(attrs.evolve(program, payload=payload), options)


def test_it_names_the_node_of_an_onnx_model_with_open_sizes_and_external_weights(ifrt_command):
    steps = " ".join(f"h{i + 1} = Sin(h{i})" for i in range(130))
    nodes = f"h0 = MatMul(x, w) {steps} size = Abs(h130) y = Relu(size)"
    made = onnx_models.model(f"deep (float[batch,32] x) => (float[batch,32] y) {{ {nodes} }}")
    made.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype="f4"), "w"))
    made.graph.node[131].name = "/head/size"
    onnx.save(made, "deep.onnx", save_as_external_data=True)
    with registered(OnnxForgetsSigns):
        said = ifrt_command("compare deep.onnx -b faulty", status=1)
    assert said.startswith("faulty and plain onnxruntime differ at op 131, Abs (/head/size): ")
    before = ifrt.get_options("onnxruntime")
    said = ifrt_command("compare deep.onnx -b onnxruntime --every-op")
    assert said == "onnxruntime and plain onnxruntime agree on deep\n"
    assert ifrt.get_options("onnxruntime") == before


def test_it_looks_inside_an_onnx_sequence(ifrt_command):
    nodes = "size = Abs(x) y = SequenceConstruct(x, size)"
    onnx.save(onnx_models.model(f"g (float[9] x) => (seq(float[9]) y) {{ {nodes} }}"), "g.onnx")
    assert ifrt_command.json("compare g.onnx -b onnxruntime --every-op")["agree"]
    with registered(OnnxForgetsSigns):
        said = ifrt_command("compare g.onnx -b faulty -b onnxruntime", status=1)
    assert "op 0, Abs (size)" in said


def test_an_input_that_cannot_be_drawn_is_asked_for(ifrt_command):
    onnx.save(onnx_models.model("g (string[2] x) => (string[2] y) { y = Identity(x) }"), "g.onnx")
    assert "--input" in ifrt_command.error("compare g.onnx -b onnxruntime")
    np.save("words", np.array(["a", "b"]))
    assert ifrt_command.json("compare g.onnx -b onnxruntime -i words.npy --every-op")["agree"]
