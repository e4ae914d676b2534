"""The files that people have."""

import gzip
import io
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import hlo_to_stablehlo

import ifrt_py as ifrt

X = np.arange(32, dtype=np.float32).reshape(4, 8) / 32

DUMP = """
    import jax, jax.numpy as jnp, numpy as np
    x = np.arange(32, dtype=np.float32).reshape(4, 8) / 32
    weights = np.arange(64, dtype=np.float32).reshape(8, 8) / 64

    def small(x, y):
        mixed = jax.nn.softmax(jax.scipy.special.erf(x)).T @ y
        best, _ = jax.lax.top_k(y, 2)
        return mixed.T.reshape(4, 16), best, jax.lax.fori_loop(0, 3, lambda _, v: v * 2, y)

    def weighted(x):
        return x @ weights

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    rows = jax.NamedSharding(mesh, jax.P("d"))

    def sharded(x):
        total = jax.shard_map(lambda v: jax.lax.psum(v, "d"), mesh=mesh, in_specs=jax.P("d"),
                              out_specs=jax.P())(x)
        return total, (x * 2).sum(0)

    np.savez("small", *jax.jit(small, donate_argnums=1)(x, jnp.asarray(x)))
    np.savez("weighted", jax.jit(weighted)(x))
    np.savez("sharded", *jax.jit(sharded, in_shardings=rows)(x))
"""


@pytest.mark.slow
def test_what_xla_dumps_runs_or_says_which_file_to_take(python, tmp_path):
    flags = "--xla_dump_to=dump --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    python(DUMP, env={"XLA_FLAGS": f"{flags} --xla_force_host_platform_device_count=2"}, fresh=True)
    clients = ifrt.get_client("cpu", device_count=2), ifrt.get_client("reference")

    def dumped(name, stage, ending):
        (path,) = (tmp_path / "dump").glob(f"*jit_{name}.*{stage}_optimizations.{ending}")
        return path

    def check(path, name, clients):
        program, expected = ifrt.Program.load(path), np.load(tmp_path / f"{name}.npz")
        assert (program.name, program.donated_inputs) == (name, (1,) * (name == "small"))
        for client in clients:
            outputs = client.compile(program).execute([X] * len(program.inputs)).wait()
            for output, right in zip(outputs, expected.values(), strict=True):
                np.testing.assert_allclose(output, right, rtol=1e-5, err_msg=path.name)

    for ending in ("txt", "hlo.pb"):
        check(dumped("small", "before", ending), "small", clients)
        check(dumped("small", "after", ending), "small", clients[:1])
        try:
            check(dumped("sharded", "before", ending), "sharded", clients[:1])
        except ifrt.CompileError as error:
            assert jax.__version_info__ >= (0, 11, 2) and "save the program with" in str(error)
        with pytest.raises(ifrt.CompileError, match=r"one device's part.*before_optimizations"):
            ifrt.Program.load(dumped("sharded", "after", ending))
    for stage in ("before", "after"):
        check(dumped("weighted", stage, "hlo.pb"), "weighted", clients)
        with pytest.raises(ifrt.CompileError, match=r"printed as \{\.\.\.\}; take the \.hlo\.pb"):
            ifrt.Program.load(dumped("weighted", stage, "txt"))


def double(x):
    return (x * 2).reshape(-1)


def forms(shape):
    jitted, spec = jax.jit(double), jax.ShapeDtypeStruct(shape, np.float32)
    exported = jax.export.export(jitted)(spec)
    return {
        "export": bytes(exported.serialize()),
        "text": exported.mlir_module().encode(),
        "bytecode": bytes(exported.mlir_module_serialized),
    }


def fixed_forms():
    hlo = jax.jit(double).lower(X).compiler_ir("hlo")
    text = hlo.as_hlo_text()
    return forms(X.shape) | {
        "proto": hlo.as_serialized_hlo_module_proto(),
        "hlo": text.encode(),
        "hlo with a BOM and CRLF": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "hlo in UTF-16": f"// a comment\n{text}".encode("utf-16"),
    }


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_every_form_loads_whatever_its_name(client, tmp_path, pack):
    path = tmp_path / "file"
    client.compile(ifrt.Program.from_jax(double, X)).save(path)
    for form, data in {**fixed_forms(), "saved": path.read_bytes()}.items():
        path.write_bytes(pack(data))
        exe = client.compile(ifrt.Program.load(path))
        np.testing.assert_array_equal(exe(X), double(X), err_msg=form)
    np.testing.assert_array_equal(client.load(path, strict=True)(X), double(X))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_examples_fix_open_sizes(tmp_path, backend):
    path, client = tmp_path / "file", ifrt.get_client(backend)
    for form, data in forms(jax.export.symbolic_shape("2*b, 8")).items():
        path.write_bytes(data)
        exe = client.compile(ifrt.Program.load(path, X))
        np.testing.assert_array_equal(exe(X), double(X), err_msg=form)
        with pytest.raises(ifrt.CompileError, match=r"fix it with examples.*--input"):
            ifrt.Program.load(path)
        for wrong in ([X[:3]], [X[:, :4]], [X[0]], [X, X]):
            with pytest.raises(ifrt.CompileError):
                ifrt.Program.load(path, *wrong)


def module(signature, *body):
    return "\n".join([f"func.func @main{signature} {{", *body, "}"])


def test_sizes_that_pytorch_computes_with_other_dialects_are_fixed_too(client):
    source = module(
        "(%x: tensor<?x8xf32>) -> tensor<?x8xf32>",
        "%zero = arith.constant 0 : index",
        "%eight = arith.constant 8 : i64",
        "%two = arith.constant dense<2.0> : tensor<f32>",
        "%y = stablehlo.add %x, %x : tensor<?x8xf32>",
        "%rows = tensor.dim %y, %zero : tensor<?x8xf32>",
        "%size = arith.index_cast %rows : index to i64",
        "%shape = tensor.from_elements %size, %eight : tensor<2xi64>",
        "%wide = stablehlo.dynamic_broadcast_in_dim %two, %shape, dims = []"
        " : (tensor<f32>, tensor<2xi64>) -> tensor<?x8xf32>",
        "%z = stablehlo.multiply %y, %wide : tensor<?x8xf32>",
        "%again = shape.shape_of %z : tensor<?x8xf32> -> tensor<2xindex>",
        "%more = stablehlo.dynamic_broadcast_in_dim %two, %again, dims = []"
        " : (tensor<f32>, tensor<2xindex>) -> tensor<?x8xf32>",
        "%sum = stablehlo.add %z, %more : tensor<?x8xf32>",
        "return %sum : tensor<?x8xf32>",
    )
    np.testing.assert_array_equal(
        client.compile(ifrt.Program.from_stablehlo(source, X))(X), X * 4 + 2
    )


V, I = "tensor<3xf32>", "tensor<3xi32>"  # noqa: E741
A = np.float32([1.5, -2, 3])
FOREIGN = {
    f"arith.constant dense<2.0> : {V}": [2, 2, 2],
    f"arith.addf %a, %a : {V}": A + A,
    f"arith.negf %a : {V}": -A,
    f"arith.fptosi %a : {V} to {I}\n%1 = arith.sitofp %0 : {I} to {V}": [1, -2, 3],
    f"arith.cmpf olt, %a, %z : {V}\n%1 = arith.select %0, %z, %a : tensor<3xi1>, {V}": [1.5, 0, 3],
    f"mhlo.multiply %a, %a : {V}": A * A,
    f"mhlo.copy %a : {V}": A,
    f"mhlo.erf %a : {V}": [0.966105, -0.995322, 0.999978],
    f"mhlo.constant dense<1.0> : {V}\n%1 = mhlo.maximum %0, %a : {V}": [1.5, 1, 3],
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("op", FOREIGN)
def test_ops_that_exporters_leave_in_run(backend, op):
    source = module(
        f"(%a: {V}) -> {V}",
        "%unused = arith.constant 1 : index",
        f"%z = arith.constant dense<0.0> : {V}",
        f"%0 = {op}",
        f"return {'%1' if '%1' in op else '%0'} : {V}",
    )
    exe = ifrt.get_client(backend).compile(ifrt.Program.from_stablehlo(source))
    np.testing.assert_allclose(exe(A), FOREIGN[op], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64", "complex64"])
def test_weights_in_resources_keep_their_values_in_text_and_bytecode(client, dtype):
    from ifrt_py.frontends.stablehlo import modules

    weights = (np.arange(24).reshape(2, 12) % 3).astype(jnp.dtype(dtype))
    element = {"bool": "i1", "int8": "i8", "bfloat16": "bf16", "float64": "f64"}
    type_ = f"tensor<2x12x{element.get(dtype, 'complex<f32>')}>"
    body = f'%0 = stablehlo.constant dense_resource<"layer 1.w"> : {type_}', f"return %0 : {type_}"
    blob = f'"layer 1.w": "0x08000000{weights.tobytes().hex()}"'
    text = (
        f"{module(f'() -> {type_}', *body)}\n{{-# dialect_resources: {{builtin: {{{blob}}}}} #-}}"
    )
    for source in (text, modules.to_bytecode(modules.parse(text.encode()))):
        output = client.compile(ifrt.Program.from_stablehlo(source))()
        np.testing.assert_array_equal(np.asarray(output), weights, strict=True)
    for damaged in (text.replace("0x08000000", "0x0800000000"), text[:-20]):
        with pytest.raises(ifrt.CompileError, match=r"is not a tensor|cut short"):
            ifrt.Program.from_stablehlo(damaged)


@pytest.mark.parametrize("packed", [False, True], ids=["arrays", "tuple"])
def test_donation_that_a_module_states_for_itself_is_known(packed):
    from ifrt_py.frontends.jax_internals import hlo_text_to_proto

    parameters = "v = f32[64] parameter(0)\n w = f32[64] parameter(1)"
    if packed:
        parameters = """p = (f32[64], f32[64]) parameter(0)
            v = f32[64] get-tuple-element(p), index=0
            w = f32[64] get-tuple-element(p), index=1"""
    alias = "0, {1}" if packed else "1, {}"
    hlo = f"""HloModule m, input_output_alias={{ {{}}: ({alias}, may-alias) }}
        ENTRY main {{ {parameters}\n ROOT sum = f32[64] add(v, w) }}"""
    program = ifrt.Program.from_stablehlo(hlo_to_stablehlo(hlo_text_to_proto(hlo)))
    client, ones = ifrt.get_client("cpu"), np.ones(64, np.float32)
    model = client.compile(program).bind(ones, ones)
    assert (program.donated_inputs, [model()[0] for _ in range(3)]) == ((1,), [2] * 3)


def test_donation_that_only_the_compiled_code_shows_is_known():

    client = ifrt.get_client("cpu")
    program = ifrt.Program.from_jax(jnp.add, X, X, donate_argnums=0)
    exe = client.compile(program.with_signature(donated_inputs=()))
    assert exe.donatable_input_indices == (0,)
    model = exe.bind(X)
    assert [model(X)[0, 1] for _ in range(3)] == [2 * X[0, 1]] * 3


def test_an_export_on_several_meshes_runs(tmp_path):
    def on(sizes, names, *spec):
        mesh = jax.sharding.AbstractMesh(sizes, names, (jax.sharding.AxisType.Auto,) * 2)
        return jax.NamedSharding(mesh, jax.P(*spec))

    specs = [
        jax.ShapeDtypeStruct((4, 8), np.float32, sharding=on((1, 2), ("a", "b"), None, "b")),
        jax.ShapeDtypeStruct((8, 4), np.float32, sharding=on((2, 1), ("c", "d"), "c")),
    ]
    exported = jax.export.export(jax.jit(jnp.matmul), platforms=["cpu"])(*specs)
    (tmp_path / "file").write_bytes(exported.serialize())
    exe = ifrt.get_client("cpu", device_count=2).compile(ifrt.Program.load(tmp_path / "file"))
    np.testing.assert_allclose(exe(X, X.T), X @ X.T, rtol=1e-6)


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, "")

    return saved(write)


OTHERS = {
    "empty": b"",
    "NumPy array.*as an input": saved(lambda file: np.save(file, X)),
    "npz file": saved(lambda file: np.savez(file, X)),
    "PyTorch archive.*from_torch": zipped("model/data.pkl"),
    "zip archive.*unpack": zipped("model.mlir"),
    "pickle, which is never opened": pickle.dumps({}),
    "safetensors": (2).to_bytes(8, "little") + b"{}",
    "not a whole ONNX model": b"\x08\x08\x12\x07pytorch\x1a\x032.0",
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "ledger or a trace.*ifrt report": b'{"ifrt_ledger":1}',
    "JSON": b'\xef\xbb\xbf{\n  "hidden_size": 384}',
    "web page": b"\n<!DOCTYPE html>",
    "Python source": b"import jax\n",
    "binary file of an unknown kind.*should be StableHLO": bytes(range(256)),
    "not valid StableHLO.*should be StableHLO, HLO": b"hello",
    "not valid HLO.*dump it again": b"HloModule m\nENTRY main { oops }",
}


@pytest.mark.parametrize("message", OTHERS)
def test_another_file_is_named_for_what_it_is(tmp_path, message):
    for pack in (bytes, gzip.compress):
        (tmp_path / "model").write_bytes(pack(OTHERS[message]))
        with pytest.raises(ifrt.CompileError, match=f"(?s)model.*{message}") as caught:
            ifrt.Program.load(tmp_path / "model")
        is_damaged_program = message.startswith(("not a whole ONNX", "not valid HLO"))
        assert isinstance(caught.value, ifrt.InvalidArgumentError) != is_damaged_program


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    for data in fixed_forms().values():
        for cut in (data[: len(data) // 2], gzip.compress(data)[:-20]):
            (tmp_path / "model").write_bytes(cut)
            with pytest.raises(ifrt.Error, match="model"):
                ifrt.Program.load(tmp_path / "model")


def test_a_complex_constant_in_text_is_read(client):
    program = ifrt.Program.from_stablehlo("""
        func.func @main() -> tensor<complex<f32>> {
          %0 = stablehlo.constant dense<(1.0, 2.0)> : tensor<complex<f32>>
          return %0 : tensor<complex<f32>>
        }""")
    assert client.compile(program).execute([]).wait()[0] == 1 + 2j
