from pathlib import Path

import numpy as np
import pytest

import ifrt_py as ifrt


def test_compile_saves_native_code_that_loads_and_runs(ifrt_command):
    report = ifrt_command.json("compile model.mlir -b cpu")
    assert report["bytes"] == Path("model.cpu.ifrt").stat().st_size
    with ifrt.get_client("cpu") as client:
        exe = client.load(report["path"], strict=True)
        assert exe.fingerprint == report["fingerprint"]
        assert np.asarray(exe(*np.ones((2, 3), np.float32))).tolist() == [-2, -2, -2]


@pytest.mark.filterwarnings("ignore:option cpu.fast_math has no effect")
def test_compile_takes_a_saved_executable_and_backend_options(ifrt_command, request):
    request.addfinalizer(lambda: ifrt.set_options("cpu", {"fast_math": False}))
    plain = ifrt_command.json("compile model.mlir -b cpu -o plain.ifrt")
    fast = ifrt_command.json("compile plain.ifrt -b cpu -o fast.ifrt --option fast_math=true")
    assert plain["fingerprint"] != fast["fingerprint"]
    assert "saved model for reference in" in ifrt_command("compile fast.ifrt -b reference")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.mlir", "absent.mlir"),
        ("x.npy", "not a saved program"),
        ("model.mlir -o absent/out.ifrt", "no folder absent"),
        ("model.mlir -b cpu --option fast_mat=1", "did you mean 'fast_math'"),
        ("model.mlir --option verbose", "NAME=VALUE"),
    ],
)
def test_compile_explains_bad_input_in_one_line(ifrt_command, line, message):
    assert message in ifrt_command.error(f"compile {line}")
