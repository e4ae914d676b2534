from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py.backend import Option
from ifrt_reference import ReferenceBackend
from own_backends import options_set, registered

RUN = "run model.mlir --input x.npy --input y.npy"
EXPECTED = [-2, -4, -np.inf]


@pytest.mark.parametrize("backend", ["cpu", "Reference"])
def test_it_saves_the_outputs(ifrt_command, backend):
    said = ifrt_command(f"{RUN} --backend {backend} --output out.npz")
    assert f"model ran on {backend.lower()}" in said
    assert np.load("out.npz")["out0"].tolist() == EXPECTED


def test_json_is_strict_and_text_options_stay_text(ifrt_command):
    result = ifrt_command.json(f"{RUN} --option id=007 --option 'q=a=b, é' --option n:=[7]")
    assert result["custom_options"] == {"id": "007", "q": "a=b, é", "n": [7]}
    assert result["outputs"] == [{"shape": [3], "dtype": "float32", "values": [-2, -4, "-inf"]}]


@pytest.mark.parametrize("key", ["trap_nans", "reference.TRAP_NANS"])
def test_an_option_of_the_backend_takes_effect(ifrt_command, key):
    np.save("x.npy", np.float32([0, 0, -np.inf]))
    with options_set("reference", trap_nans=False):
        assert "made a NaN" in ifrt_command.error(f"{RUN} -b reference --option {key}=yes")


@pytest.mark.parametrize("line", [RUN, "compile model.mlir"])
def test_a_backend_that_cannot_start_without_an_option_gets_it_first(ifrt_command, line):
    class Slotted(ReferenceBackend):
        name = "slotted"
        options = (Option("slot", int, 0, "Where the card is.", applies_to="client"),)

        def __init__(self):
            if self.option("slot") != 3:
                raise ifrt.UnavailableError("the slot is empty")

    with registered(Slotted):
        assert "the slot is empty" in ifrt_command.error(f"{line} -b slotted")
        assert "slotted" in ifrt_command(f"{line} -b slotted --option slot=3")


def test_it_runs_a_saved_executable_on_its_own_bfloat16_output(ifrt_command):
    x = np.array([1.5, 2], jnp.bfloat16)
    with ifrt.get_client("cpu") as client:
        client.compile(ifrt.Program.from_jax(jnp.square, x)).save("square.ifrt")
    np.savez("in.npz", x)
    ifrt_command("run square.ifrt -b cpu -i in.npz -o once.NPY")
    twice = ifrt_command.json("run square.ifrt -b cpu -i once.NPY")
    assert twice["outputs"][0]["values"] == [1.5**4, 16]


def test_byte_order_does_not_matter(ifrt_command):
    np.save("x.npy", np.load("x.npy").astype(">f4"))
    ifrt_command(f"{RUN} -o out.npy")
    assert np.load("out.npy").tolist() == EXPECTED


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("run absent.mlir", "absent.mlir"),
        ("run x.npy", "not valid StableHLO"),
        ("run model.mlir -i x.npy", "takes 2 inputs (float32[3], float32[3]), and --input gives 1"),
        ("run model.mlir -i x.npy -i absent.npy", "absent.npy"),
        ("run model.mlir -i x.npy -i model.mlir", "numpy.save"),
        ("run model.mlir -i x.npy -i pickled.npy", "numpy.save"),
        ("run model.mlir -i x.npy -i cut.npy", "numpy.save"),
        ("run model.mlir -i x.npy -i wide.npy", "should be float32[3], got float64[3]"),
        (f"{RUN} -b refrence", "did you mean 'reference'"),
        (f"{RUN} --option tenant", "KEY=VALUE"),
        (f"{RUN} --option n:=abc", "JSON"),
        (f"{RUN} -b reference --option reference.trap_nan=1", "did you mean 'trap_nans'"),
        (f"{RUN} -b reference --option trap_nans=maybe", "bool"),
        (f"{RUN} -o absent/out.npz", "no folder absent"),
        (f"{RUN} --nonsense", "ifrt run --help"),
        ("rn", "did you mean 'run'"),
    ],
)
def test_bad_input_is_one_line(ifrt_command, line, saying):
    np.save("pickled.npy", np.array([{}], object))
    np.save("wide.npy", np.zeros(3))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-2])
    assert saying in ifrt_command.error(line)
