import jax
import jax.numpy as jnp
import numpy as np

import ifrt_py as ifrt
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
