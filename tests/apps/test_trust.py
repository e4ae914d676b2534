"""A command runs the program that `inspect` shows, and nothing else that a file brings."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx.parser
import pytest

import ifrt_py as ifrt
from ifrt_py.runtime.archive import Archive

X = np.tile(np.float32([1, -5, 3]), 1000)  # a tiny program would be compiled again, with probes


@pytest.fixture(autouse=True)
def _input(ifrt_command):
    np.save("x.npy", X)


def negation_and_other(backend):
    if backend != "onnxruntime":
        return [ifrt.Program.from_jax(function, X) for function in (jnp.negative, jnp.abs)]
    text = '<ir_version: 8, opset_import: ["" : 17]> f (float[N] x) => (float[N] y) { y = %s(x) }'
    return [ifrt.Program.from_onnx(onnx.parser.parse_model(text % op)) for op in ("Neg", "Abs")]


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime", "iree"])
def test_a_files_native_code_runs_only_when_it_is_trusted(ifrt_command, backend):
    with ifrt.get_client(backend) as client:
        for name, program in zip(("shown", "other"), negation_and_other(backend), strict=True):
            client.compile(program).save(name)
    shown, other = Archive.read("shown"), Archive.read("other")
    Archive(shown.header, {**shown.sections, "native": other.sections["native"]}).write("mixed")

    def run(arguments):
        (output,) = ifrt_command.json(f"run {arguments} -i x.npy -b {backend}")["outputs"]
        return output["values"][:3]

    assert (run("mixed"), run("mixed --trust")) == ([-1, 5, -3], [1, 5, 3])
    ifrt_command(f"compile mixed -b {backend} -o again")
    assert run("again --trust") == [-1, 5, -3]
    assert "run only with --trust" in ifrt_command("inspect mixed")


@pytest.mark.parametrize("line", ["run -i x.npy", "compile -o out", "compare -b cpu"])
def test_a_programs_own_options_reach_other_files_only_when_it_is_trusted(ifrt_command, line):
    for name, options in {
        "fast": {"xla_cpu_enable_fast_math": True},
        "dumping": {"xla_dump_to": "dump"},
    }.items():
        ifrt.Program.from_jax(jax.jit(jnp.negative, compiler_options=options), X).save(name)
    ifrt_command(f"{line} fast")
    assert "xla_dump_to" in ifrt_command.error(f"{line} dumping")
    assert not Path("dump").exists()
    ifrt_command(f"{line} dumping --trust")
    assert Path("dump").exists()


def test_inspect_says_where_a_platform_has_another_program(ifrt_command):
    def branching(x):
        return jax.lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos)

    ifrt.Program.from_jax(branching, X).save("saved")
    facts = ifrt_command.json("inspect saved")
    assert (facts["other_platforms"], facts["native_code"]) == (["cuda"], False)
    assert "stablehlo.sine" not in facts["ops"]
    assert "stablehlo.sine" in ifrt_command.json("inspect saved --platform cuda")["ops"]
