"""What every command reads and writes."""

import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from damage import crashing_damage

X = np.float32([1, -5, 3])


def exported(shape):
    return jax.export.export(jax.jit(jnp.abs))(jax.ShapeDtypeStruct(shape, X.dtype))


FORMS = {
    "export": lambda: bytes(exported(jax.export.symbolic_shape("n")).serialize()),
    "open sizes": lambda: exported(jax.export.symbolic_shape("n")).mlir_module().encode(),
    "gzipped HLO": lambda: gzip.compress(jax.jit(jnp.abs).lower(X).as_text("hlo").encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_command_takes_the_files_of_other_tools(ifrt_command, form):
    Path("file").write_bytes(FORMS[form]())
    assert ifrt_command.json("inspect file -i x.npy")["inputs"][0]["shape"] == [3]
    ifrt_command("compare file -i x.npy -b cpu")
    ifrt_command("compile file -i x.npy -b cpu -o saved")
    for name in ("file", "saved"):
        assert ifrt_command.json(f"run {name} -i x.npy -b cpu")["outputs"][0]["values"] == [1, 5, 3]


def test_inspect_shows_a_module_that_cannot_run(ifrt_command):
    Path("open").write_bytes(FORMS["open sizes"]())
    assert "float32[?]" in ifrt_command("inspect open")
    Path("elided").write_text("""func.func @main() -> tensor<3xf32> {
      %0 = stablehlo.constant dense_resource<__elided__> : tensor<3xf32>
      return %0 : tensor<3xf32>
    }""")
    assert ifrt_command.json("inspect elided")["ops"] == {"stablehlo.constant": 1}
    assert "elided" in ifrt_command.error("run elided").removeprefix("ifrt: error: elided")


@pytest.mark.parametrize("command", ["run", "compile"])
@pytest.mark.parametrize("output", ["model.mlir", "./x.npy", "link"])
def test_an_output_never_replaces_what_the_command_reads(ifrt_command, command, output):
    Path("link").symlink_to("model.mlir")
    before = Path(output).read_bytes()
    assert "reads it" in ifrt_command.error(f"{command} model.mlir -i x.npy -i y.npy -o {output}")
    assert Path(output).read_bytes() == before


def test_a_write_that_fails_keeps_the_old_output(ifrt_command, python):
    Path("out.npz").write_text("old")
    said = python("""
        import resource
        from click.testing import CliRunner
        from ifrt_cli import main

        resource.setrlimit(resource.RLIMIT_FSIZE, (150, resource.RLIM_INFINITY))
        line = "run model.mlir -b reference -i x.npy -i y.npy -o out.npz"
        print(CliRunner().invoke(main, line.split()).output)
    """)
    assert "cannot write out.npz" in said and Path("out.npz").read_text() == "old"


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn", "int4", "complex64"])
@pytest.mark.parametrize("name", ["out.npy", "out.npz"])
def test_what_it_writes_it_reads_back(ifrt_command, dtype, name):
    narrow = X.astype(getattr(jnp, dtype))
    ifrt.Program.from_jax(lambda x: x.astype(narrow.dtype), X).save("there")
    ifrt.Program.from_jax(lambda x: x.real.astype(X.dtype), narrow).save("back")
    ifrt_command(f"run there -b cpu -i x.npy -o {name}")
    assert ifrt_command.json(f"run back -b cpu -i {name}")["outputs"][0]["values"] == X.tolist()


def test_a_key_is_written_as_its_data(ifrt_command):
    key = jax.random.key(1)
    ifrt.Program.from_jax(lambda key: jax.random.fold_in(key, 2), key).save("fold")
    np.save("key.npy", jax.random.key_data(key))
    ifrt_command("run fold -b cpu -i key.npy -o out.npy")
    assert np.load("out.npy").tolist() == jax.random.key_data(jax.random.fold_in(key, 2)).tolist()


@pytest.mark.slow
def test_bytecode_that_crashes_jaxlib_is_an_error(ifrt_command, python, tmp_path):
    crashing = crashing_damage(ifrt.Program.load("model.mlir").bytecode, python, tmp_path)
    assert "is damaged" in ifrt_command.error(f"inspect {crashing}")
