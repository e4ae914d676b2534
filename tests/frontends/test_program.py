import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt

X = np.arange(4, dtype=np.float32)
ADD = """module @adder {
  func.func @main(%a: tensor<2xi64>, %b: tensor<f64>) -> (tensor<2xi64>, tensor<f64>) {
    %0 = stablehlo.add %a, %a : tensor<2xi64>
    return %0, %b : tensor<2xi64>, tensor<f64>
  }
}
"""


def run(client, program, *args):
    return client.compile(program)(*args)


def test_unused_arguments_stay_and_constants_do_not_become_arguments(client):
    table, on_device = np.arange(1000, dtype=np.float32), jnp.arange(1000.0)
    program = ifrt.Program.from_jax(lambda unused, x: x + (table * on_device)[x.argmax()], X, X)
    assert [spec.path for spec in program.inputs] == ["unused", "x"]
    np.testing.assert_array_equal(run(client, program, X, X), X + 9)


def test_examples_may_be_specs_and_no_data_is_kept():
    specs = [X, jax.ShapeDtypeStruct((4,), jnp.float32), ifrt.ArraySpec((4,), "float32")]
    programs = {ifrt.Program.from_jax(jnp.sin, spec) for spec in specs}
    assert [(p.format, p.inputs) for p in programs] == [("stablehlo", (specs[2],))]


def test_flax_modules_run(client):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest jax
    from flax import linen, nnx

    dense = linen.Dense(2)
    variables = dense.init(jax.random.key(0), X)
    program = ifrt.Program.from_jax(dense.apply, variables, X)
    np.testing.assert_allclose(run(client, program, variables, X), dense.apply(variables, X), 1e-5)

    layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    closed_over = ifrt.Program.from_jax(layer, X)
    as_argument = ifrt.Program.from_jax(lambda model, x: model(x), layer, X)
    np.testing.assert_allclose(run(client, closed_over, X), layer(X), 1e-5)
    np.testing.assert_allclose(client.compile(as_argument).bind(layer)(X), layer(X), 1e-5)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_go_in_and_come_out(client, impl):
    def draw(key):
        key, use = jax.random.split(key)
        return key, jax.random.normal(use, (3,))

    key = jax.random.key(7, impl=impl)
    exe = client.compile(ifrt.Program.from_jax(draw, key, donate_argnums=0))
    expected = jax.jit(draw)(jax.jit(draw)(key)[0])
    got = exe(exe.execute([key]).wait()[0])
    assert key.is_deleted()
    assert got[0] == expected[0]
    np.testing.assert_array_equal(got[1], expected[1])
    with pytest.raises(ifrt.InvalidArgumentError, match=f"should be a {impl} key"):
        exe(jax.random.key(0, impl="unsafe_rbg"))


@pytest.mark.parametrize("ordered", [False, True])
def test_prints_and_callbacks_have_happened_when_wait_returns(client, capsys, ordered):
    def noisy(x):
        jax.debug.print("first {}", x[0], ordered=ordered)
        y = jax.pure_callback(np.negative, x, x)
        jax.debug.print("second {}", y[0], ordered=ordered)
        return y

    exe = client.compile(ifrt.Program.from_jax(noisy, X, donate_argnums=0))
    results = [exe.execute([X + number]) for number in (1, 2)]
    assert [float(result.wait()[0][0]) for result in results] == [-1, -2]
    lines, expected = (
        capsys.readouterr().out.splitlines(),
        ["first 1.0", "second -1.0", "first 2.0", "second -2.0"],
    )
    assert (lines == expected) if ordered else (sorted(lines) == sorted(expected))


@pytest.mark.parametrize(
    "value",
    [
        np.array([2**62, -1]),
        np.array(2**63 + 1, np.uint64),
        np.array([1 + 1e-12]),
        np.array([1 + 1e-12j]),
        np.array([1.5], jnp.bfloat16),
        np.array([1.5], jnp.float8_e4m3fn),
        np.zeros((0, 3), np.float32),
        np.array(True),
    ],
    ids=lambda value: f"{value.dtype}{list(value.shape)}",
)
def test_every_type_is_kept_while_x64_is_off(client, value):
    traced = ifrt.Program.from_jax(lambda x: jnp.stack([x, x])[1], value)
    for program in (traced, ifrt.Program.from_stablehlo(traced.text)):
        for argument in (value, client.put(value), client.put(client.put(value))):
            np.testing.assert_array_equal(
                np.asarray(run(client, program, argument)), value, strict=True
            )


def test_programs_may_lack_inputs_or_outputs(client):
    assert run(client, ifrt.Program.from_jax(lambda: jnp.arange(2))).tolist() == [0, 1]
    nothing = client.compile(ifrt.Program.from_jax(lambda x: None, X))
    assert nothing.execute([X]).wait() == []
    assert nothing(X) is None


def forms_of(text):
    from jax.extend.mlir.dialects import stablehlo

    bytecode = io.BytesIO()
    ifrt.Program.from_stablehlo(text).module().operation.write_bytecode(bytecode)
    return {
        "text": text,
        "BOM and CRLF": ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        "UTF-16": text.encode("utf-16"),
        "bytecode": bytecode.getvalue(),
        "portable": stablehlo.serialize_portable_artifact_str(text, "1.0.0"),
    }


def test_stablehlo_runs_in_every_form(client):
    for form, source in forms_of(ADD).items():
        doubled, same = run(
            client, ifrt.Program.from_stablehlo(source), np.array([2**40, 1]), 1 + 1e-12
        )
        assert (np.asarray(doubled).tolist(), np.asarray(same)) == ([2**41, 2], 1 + 1e-12), form
        assert (
            ifrt.Program.from_stablehlo(source).fingerprint
            == ifrt.Program.from_stablehlo(ADD).fingerprint
        )


def test_tuples_tokens_and_another_entry_name_are_undone(client):
    pair = "tuple<tensor<f32>, tuple<tensor<i32>, !stablehlo.token>>"
    program = ifrt.Program.from_stablehlo(
        f"func.func @forward(%p: {pair}) -> {pair} {{ return %p : {pair} }}"
    )
    assert program.name == "forward"
    assert run(client, program, 1.5, 2) == (1.5, 2)


def test_lapack_works_in_a_process_that_never_lowered_it(python, tmp_path):
    (tmp_path / "inverse.mlir").write_text(
        ifrt.Program.from_jax(jnp.linalg.inv, np.eye(2, dtype="f4")).text
    )
    code = """
        import numpy as np, ifrt_py as ifrt
        exe = ifrt.get_client("cpu").compile(ifrt.Program.load("inverse.mlir"))
        print(exe(np.eye(2, dtype="f4") * 4)[0, 0])
    """
    assert python(code) == "0.25\n"


def function(signature, *body):
    return "\n".join(["// a comment", f"func.func @main{signature} {{", *body, "}"])


UNRUNNABLE = {
    "syntax": (function("()", "oops"), "line 3.*oops"),
    "types": (
        function("(%a: tensor<f32>)", "%0 = stablehlo.not %a : tensor<f32>", "return"),
        "line 3.*stablehlo.not",
    ),
    "dynamic": (function("(%a: tensor<?xf32>)", "return"), r"line 2.*argument 0.*tensor<\?xf32>"),
    "not an array": (function("(%a: f32)", "return"), "line 2.*argument 0"),
    "custom call": (
        function(
            "() -> tensor<f32>",
            "%0 = stablehlo.custom_call @nowhere() {api_version = 4 : i32} : () -> tensor<f32>",
            "return %0 : tensor<f32>",
        ),
        "line 3.*nowhere",
    ),
    "infeed": (
        function(
            "(%t: !stablehlo.token) -> tensor<f32>",
            '%0:2 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)',
            "return %0#0 : tensor<f32>",
        ),
        "line 3.*infeed",
    ),
    "empty": ("", "no public function"),
    "two entries": ("func.func @a() {return} func.func @b() {return}", "@a, @b"),
    "binary": (bytes(range(256)), "StableHLO"),
    "cut bytecode": (b"ML\xefR\x01", "StableHLO"),
}


@pytest.mark.parametrize("case", UNRUNNABLE)
def test_a_program_that_cannot_run_gets_the_line_and_the_reason(client, case):
    source, message = UNRUNNABLE[case]
    with pytest.raises(ifrt.CompileError, match=f"(?s){message}"):
        client.compile(ifrt.Program.from_stablehlo(source))


def test_callbacks_in_text_are_refused_and_do_not_crash(client):
    text = ifrt.Program.from_jax(lambda x: jax.debug.print("{}", x), X).text
    with pytest.raises(
        ifrt.CompileError, match=r"line \d+: xla_ffi_python_cpu_callback needs host"
    ):
        client.compile(ifrt.Program.from_stablehlo(text))


def test_a_function_that_cannot_be_traced_gets_its_line():
    def branchy(x):
        return x if x.sum() > 0 else -x

    line = branchy.__code__.co_firstlineno + 1
    with pytest.raises(
        ifrt.CompileError, match=rf"branchy: .*test_program.py, line {line}: Tracer"
    ):
        ifrt.Program.from_jax(branchy, X)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"example\[1\] should be an array"):
        ifrt.Program.from_jax(branchy, X, "text")
    with pytest.raises(ifrt.InvalidArgumentError, match="donate_argnums"):
        ifrt.Program.from_jax(branchy, X, donate_argnums=1)


@pytest.mark.parametrize("static", [{"static_argnums": 1}, {"static_argnames": "rows"}, {}])
def test_an_example_that_should_be_static_gets_a_hint_that_works(static):
    fn = jax.jit(lambda x, rows: x.reshape(rows, -1), **static)
    with pytest.raises(ifrt.CompileError, match=r"none can be static; .*lambda x: fn\(x, 3\)"):
        ifrt.Program.from_jax(fn, X, 2)
    if static:
        assert ifrt.Program.from_jax(lambda x: fn(x, 2), X).outputs[0].shape == (2, 2)


def test_an_export_keeps_its_structure_unused_arguments_and_donation(client):
    def scale(unused, x, *, by):
        return {"y": x * by}

    export = jax.export.export(jax.jit(scale, donate_argnums=1), platforms=["cuda", "cpu", "rocm"])
    exported = export(1, X, by=2.0)
    for artifact in (exported, bytes(exported.serialize())):
        exe = client.compile(ifrt.Program.from_exported(artifact))
        assert (exe.name, exe.donatable_input_indices) == ("scale", (1,))
        np.testing.assert_array_equal(exe(0, X, {"by": 3.0})["y"], X * 3)


def test_an_exports_symbolic_shapes_are_fixed_by_examples(client):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: x.reshape(2, -1).mean(1)))(spec)
    with pytest.raises(ifrt.CompileError, match="symbolic shape"):
        ifrt.Program.from_exported(exported)
    with pytest.raises(ifrt.CompileError):
        ifrt.Program.from_exported(exported, X[:3])
    assert run(client, ifrt.Program.from_exported(exported, X), X).tolist() == [0.5, 2.5]


def test_a_64_bit_export_stays_wide(client):
    with jax.enable_x64(True):
        exported = jax.export.export(jax.jit(lambda x: x.astype("int64") << 40))(np.int32(1))
    assert np.asarray(run(client, ifrt.Program.from_exported(exported), 3)) == 3 << 40


def test_layouts_in_the_signature_do_not_change_the_values(client):
    type_ = 'tensor<2x3xf32> {mhlo.layout_mode = "{0,1}"}'
    text = f"func.func @main(%a: {type_}) -> ({type_}) {{ return %a : tensor<2x3xf32> }}"
    exe, matrix = (
        client.compile(ifrt.Program.from_stablehlo(text)),
        np.float32([[0, 1, 2], [3, 4, 5]]),
    )
    np.testing.assert_array_equal(exe(exe(matrix)), matrix)
    first_row = client.compile(ifrt.Program.from_jax(lambda a: a[0], matrix))
    assert first_row(exe(matrix)).tolist() == [0, 1, 2]


def test_weights_in_a_resource_section_are_read(client):
    body = [
        "%0 = stablehlo.constant dense_resource<w> : tensor<2xi32>",
        "return %0 : tensor<2xi32>",
    ]
    text = function("() -> tensor<2xi32>", *body)
    data = '\n{-# dialect_resources: { builtin: { w: "0x040000000700000009000000" } } #-}'
    assert run(client, ifrt.Program.from_stablehlo(text + data)).tolist() == [7, 9]
    with pytest.raises(ifrt.CompileError, match="has no data"):
        ifrt.Program.from_stablehlo(text)


def test_a_jitted_function_keeps_its_donation_and_its_program_can_be_pickled(client):
    program = ifrt.Program.from_jax(jax.jit(jnp.add, donate_argnums=1), X, X)
    sent = pickle.loads(pickle.dumps(program))
    assert (program.donated_inputs, sent.donated_inputs, sent) == ((1,), (1,), program)
    np.testing.assert_array_equal(run(client, sent, X, X), X * 2)


def test_an_integer_example_that_widens_the_result_says_so():
    with pytest.warns(RuntimeWarning, match="make the example int32"):
        ifrt.Program.from_jax(lambda ids: jnp.ones(4)[ids], np.array([1, 2]))


def test_a_program_with_the_newest_ops_can_be_saved(client, tmp_path):
    ifrt.Program.from_jax(jax.scipy.special.erfc, X).save(tmp_path / "erfc")  # has fma, on jax 0.12
    loaded = ifrt.Program.load(tmp_path / "erfc")
    np.testing.assert_allclose(run(client, loaded, X), jax.scipy.special.erfc(X), rtol=1e-5)
