"""A saved file is made to be passed on, so it names no folder of the machine that made it."""

import importlib.util
import re
import sys
from pathlib import Path

import jax
import numpy as np
import onnx.parser
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import keyed
from ifrt_py.frontends.stablehlo import modules
from ifrt_py.runtime.archive import Archive

X = np.ones((64, 64), np.float32)
SOURCE = """import jax, jax.numpy as jnp
def model(w, x):
    y = jax.nn.softmax(x @ w)
    y = jax.lax.platform_dependent(y, cuda=jnp.sin, default=jnp.cos)
    return jax.lax.fori_loop(0, 2, lambda _, v: jnp.tanh(v @ w), y)
"""


def model_in(folder):
    folder.mkdir()
    (folder / "model.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("model", folder / "model.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.model


@pytest.fixture
def model(tmp_path):
    return model_in(tmp_path / "secret customer")


def folders_in(path):
    """What the file shows of this machine."""
    known = ["secret customer", path.parent, Path(__file__).parent, sys.prefix, sys.base_prefix]
    data = path.read_bytes()
    found = [str(folder) for folder in known if f"{folder}/".encode() in data]
    return found + re.findall(rb"/(?:tmp|home|root|opt|usr|var)/[ -~]{3,}", data)


def locations(client, exe):
    with ifrt_profiling.trace(client) as trace:
        exe.execute([X, X], keyed("k")).wait()
    return {op.location for op in trace.ops("k") if "dot_general" in op.source}


@pytest.mark.parametrize("name", ["cpu", "reference", "iree"])
def test_no_program_executable_or_cache_entry_names_a_folder(name, model, tmp_path):
    program = ifrt.Program.from_jax(model, X, X)
    program.save(tmp_path / "program.ifrt")
    with ifrt.get_client(name) as client:
        exe = client.compile(program, ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path / "c")))
        expected = np.asarray(exe.bind(X, pack=True)(X))
        exe.save(tmp_path / "executable.ifrt")
        loaded = client.load(tmp_path / "executable.ifrt", strict=True)
        loaded.save(tmp_path / "again.ifrt")
        np.testing.assert_allclose(loaded(X, X), expected, rtol=1e-5)
    assert {path.name: folders_in(path) for path in tmp_path.rglob("*.ifrt")} == {
        path.name: [] for path in tmp_path.rglob("*.ifrt")
    }


def test_nor_does_a_program_from_an_export_or_from_text(model, tmp_path):
    lowered = jax.jit(model).lower(X, X)
    windows = lowered.as_text(debug_info=True).replace(f"{tmp_path}/", "C:\\\\Users\\\\")
    for program in (
        ifrt.Program.from_exported(jax.export.export(jax.jit(model))(X, X)),
        ifrt.Program.from_stablehlo(lowered.as_text(debug_info=True)),
        ifrt.Program.from_stablehlo(windows),
    ):
        assert b"secret customer" in program.bytecode
        program.save(tmp_path / "saved")
        assert folders_in(tmp_path / "saved") == []


def test_ops_have_their_full_path_here_and_their_file_and_line_after_loading(model, tmp_path):
    file, program = tmp_path / "secret customer/model.py", ifrt.Program.from_jax(model, X, X)
    with ifrt.get_client("cpu") as client:
        options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path / "cache"))
        for _ in "miss", "hit":
            exe = client.compile(program, options)
            assert locations(client, exe) == {f"{file}:3", f"{file}:5"}
        exe.save(tmp_path / "saved")
        assert locations(client, client.load(tmp_path / "saved")) == {"model.py:3", "model.py:5"}


def test_two_files_of_one_name_stay_apart(model, tmp_path):
    other = model_in(tmp_path / "other")
    program = ifrt.Program.from_jax(lambda w, x: other(w, model(w, x)), X, X)
    with ifrt.get_client("cpu") as client:
        found = locations(client, client.compile(program))
    assert {Path(each).parent.name for each in found} == {"secret customer", "other"}


def test_saving_an_older_file_again_takes_its_folders_out(model, tmp_path, monkeypatch):
    with ifrt.get_client("cpu") as client:
        with monkeypatch.context() as older:
            older.setattr(modules.source_paths, "shorten", lambda module: {})
            client.compile(ifrt.Program.from_jax(model, X, X)).save(tmp_path / "old")
        assert b"secret customer" in Archive.read(tmp_path / "old").sections["native"]
        client.load(tmp_path / "old", strict=True).save(tmp_path / "new")
    assert folders_in(tmp_path / "new") == []


def test_a_folder_in_xlas_settings_is_not_saved_and_still_has_to_fit(python, tmp_path):
    code = """
        import os, numpy as np, ifrt_py as ifrt
        client = ifrt.get_client("cpu")
        dump = ifrt.CompileOptions(compiler_options={"xla_dump_to": os.path.abspath("dump")})
        for name, options in {"plain": None, "dumped": dump}.items():
            client.compile(ifrt.Program.from_jax(abs, np.ones(3, "f4")), options).save(name)
            print(client.load(name, strict=True)(-np.ones(3, "f4")))
        os.environ["XLA_FLAGS"] += "/elsewhere"
        try:
            client.load("plain", strict=True)
        except ifrt.FailedPreconditionError as error:
            print("XLA_FLAGS" in str(error))
    """
    flags = {"XLA_FLAGS": f"--xla_gpu_cuda_data_dir={tmp_path}/cuda"}
    assert python(code, env=flags, fresh=True) == "[1. 1. 1.]\n[1. 1. 1.]\nTrue\n"
    assert folders_in(tmp_path / "plain") == folders_in(tmp_path / "dumped") == []


def test_nor_is_one_in_a_jitted_functions_own_options(tmp_path):
    options = {"xla_dump_to": str(tmp_path / "dump"), "xla_cpu_enable_fast_math": True}
    program = ifrt.Program.from_jax(jax.jit(abs, compiler_options=options), X)
    with ifrt.get_client("cpu") as client:
        client.compile(program).save(tmp_path / "saved")
        assert "fast_math" in client.load(tmp_path / "saved", strict=True).program.text
    assert folders_in(tmp_path / "saved") == []


def test_an_onnx_exporters_stack_traces_lose_their_folders(tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[3] x) => (float[3] y) {y = Neg(x)}'
    model, stack = onnx.parser.parse_model(text), "/home/secret customer/model.py"
    (node,) = model.graph.node
    node.doc_string = f"{stack}(3): forward\n"
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "{stack}", line 3, in f')
    program = ifrt.Program.from_onnx(model)
    program.save(tmp_path / "program")
    with ifrt.get_client("onnxruntime") as client:
        client.compile(program).save(tmp_path / "executable")
        for name in "program", "executable":
            assert folders_in(tmp_path / name) == []
            loaded = client.load(tmp_path / name, strict=name == "executable")
            assert np.asarray(loaded(np.ones(3, "f4"))).tolist() == [-1] * 3
            assert loaded.program.fingerprint == program.fingerprint
