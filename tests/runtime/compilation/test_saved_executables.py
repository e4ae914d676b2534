import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt

pytestmark = pytest.mark.filterwarnings("error:compiling")

X = {"x": np.array([1, 2], np.float32)}
Step = collections.namedtuple("Step", ["state", "noise"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ifrt"


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_a_loaded_executable_has_the_structure_types_and_donation_of_the_saved_one(name, path):
    def step(weights, state, key):
        noise = {3: [jax.random.bits(key, (2,), "uint32"), None]}
        return Step(state * weights["a"][1].astype("float64"), noise)

    weights, key = {"a": (None, np.array(2, jnp.bfloat16))}, jax.random.key(1)
    state = np.array([1 + 1e-12])
    with ifrt.get_client(name) as client:
        exe = client.compile(ifrt.Program.from_jax(step, weights, state, key, donate_argnums=1))
        exe.bind(weights).save(path)
        loaded = client.load(path, strict=True)
        for field in ("name", "fingerprint", "inputs", "outputs", "donatable_input_indices"):
            assert getattr(loaded, field) == getattr(exe, field)
        donated = client.put(state)
        got, expected = loaded.bind(weights)(donated, key), exe(weights, state, key)
        assert donated.is_deleted() and got.noise[3][1] is None
        assert np.asarray(got.state) == 2 + 2e-12
        np.testing.assert_array_equal(got.noise[3][0], expected.noise[3][0])


def test_native_code_that_fits_is_loaded_with_its_compiler_options(toy, program, path):
    client = ifrt.Client(toy)
    exe = client.compile(program, ifrt.CompileOptions(compiler_options={"unroll": 4}))
    exe.save(path)
    assert client.load(path, strict=True).fingerprint == exe.fingerprint
    assert (len(toy.compiled), toy.loaded) == (1, [b"native code"])


@pytest.mark.parametrize("change", ["processor", "option level", "compiler option", "did not load"])
def test_native_code_that_does_not_fit_is_compiled_again_with_one_warning(
    toy, program, path, change
):
    client, options = ifrt.Client(toy), None
    client.compile(program).save(path)
    if change == "processor":
        toy.processor = "second"
    elif change == "option level":
        ifrt.set_options("toy", {"level": 2})
    elif change == "compiler option":
        options = ifrt.CompileOptions(compiler_options={"unroll": 4})
    else:
        del toy.deserialize
    with pytest.raises(ifrt.FailedPreconditionError, match=change):
        client.load(path, options, strict=True)
    with pytest.warns(RuntimeWarning, match=change) as warnings:
        exe = client.load(path, options)
    assert [warning.filename for warning in warnings] == [__file__]
    assert np.asarray(exe(X)["y"]).tolist() == [2, 4]
    assert (len(toy.compiled), toy.loaded) == (2, [])


def test_another_jaxlib_or_backend_compiles_again(program, path, monkeypatch):
    with ifrt.get_client("cpu") as cpu, ifrt.get_client("reference") as reference:
        cpu.compile(program).save(path)
        monkeypatch.setattr("jaxlib.__version__", "0.99")
        for client, difference in ((cpu, "jaxlib was .* '0.99'"), (reference, "backend was 'cpu'")):
            with pytest.warns(RuntimeWarning, match=difference):
                assert np.asarray(client.load(path)(X)["y"]).tolist() == [2, 4]


def test_a_saved_program_is_compiled_unless_strict(client, program, path):
    program.save(path)
    assert np.asarray(client.load(path)(X)["y"]).tolist() == [2, 4]
    with pytest.raises(ifrt.FailedPreconditionError, match="only a program"):
        client.load(path, strict=True)


def test_a_file_from_another_platform_holds_both_its_lowering_and_the_portable_one(toy, path):
    def scale(x):
        return jax.lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos)

    toy.platform = "cuda"
    ifrt.Client(toy).compile(ifrt.Program.from_jax(scale, X["x"])).save(path)
    assert "stablehlo.sine" in ifrt.Client(toy).load(path).program.text
    with ifrt.get_client("cpu") as cpu, pytest.warns(RuntimeWarning):
        np.testing.assert_allclose(cpu.load(path)(X["x"]), np.cos(X["x"]), rtol=1e-6)


def test_a_program_with_host_callbacks_is_refused_by_name(client, path):
    def chatty(x):
        jax.debug.print("{}", x)
        return x

    program = ifrt.Program.from_jax(chatty, X["x"])
    for save in (program.save, client.compile(program).save):
        with pytest.raises(ifrt.InvalidArgumentError, match=r"chatty.*python.*callback"):
            save(path)
    assert not path.exists()


def test_a_sharded_executable_loads_on_any_devices_of_the_same_number(path):
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    with ifrt.get_client("cpu", device_count=4) as client:
        mesh = jax.sharding.Mesh(np.array(client.devices).reshape(2, 2), ("a", "b"))
        spec = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P("a")))
        client.compile(ifrt.Program.from_jax(lambda x: x @ x.T, spec)).save(path)
    with ifrt.get_client("cpu", device_count=8) as client:
        for devices in (None, client.devices[:3:-1]):
            exe = client.load(path, ifrt.CompileOptions(devices), strict=True)
            assert exe.input_shardings[0].spec == jax.P("a")
            assert exe(x).devices() == set(devices or client.devices[:4])
            np.testing.assert_array_equal(exe(x), x @ x.T)
    too_few = ifrt.get_client("cpu", device_count=2)
    with too_few, pytest.raises(ifrt.InvalidArgumentError, match="for 4 devices"):
        too_few.load(path)


@pytest.mark.slow
def test_lapack_code_loads_in_a_fresh_process_with_more_devices_and_no_source(python, path):
    def solve(system):
        return {"inverse": jnp.linalg.inv(system["a"]), "values": jnp.linalg.eigvalsh(system["a"])}

    with ifrt.get_client("cpu") as client:
        client.compile(ifrt.Program.from_jax(solve, {"a": np.eye(2, dtype=np.float32)})).save(path)
    code = """
        import numpy as np
        import ifrt_py as ifrt

        client = ifrt.get_client("cpu")
        for device in client.devices[::3]:
            exe = client.load("model.ifrt", ifrt.CompileOptions(device), strict=True)
            result = exe({"a": np.diag(np.float32([2, 4]))})
            print(result["inverse"].device.id, result["inverse"][1, 1], result["values"])
    """
    output = python(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    assert output == "0 0.25 [2. 4.]\n3 0.25 [2. 4.]\n"
