import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from gates import MATRIX, Gate, keyed

PARAMS = {"w": np.full((3, 3), 2, np.float32), "b": np.ones(3, np.float32)}
X = np.ones(3, np.float32)


def affine(params, x):
    y = params["w"] @ x + params["b"]
    return {"y": y, "extras": [y.sum(), None]}


@pytest.fixture
def exe(client):
    return client.compile(ifrt.Program.from_jax(affine, PARAMS, X))


def test_the_flat_call_and_the_pytree_call_agree(exe):
    flat = exe.execute([PARAMS["b"], PARAMS["w"], X], options=keyed("k")).wait()
    assert all(isinstance(output, jax.Array) and isinstance(output, ifrt.Array) for output in flat)
    as_lists = jax.tree.map(lambda array: array.tolist(), exe(PARAMS, X))
    assert as_lists == {"y": [7, 7, 7], "extras": [21, None]}
    assert [output.tolist() for output in flat] == [21, [7, 7, 7]]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((PARAMS,), "expected 2 arguments, got 1"),
        (({"w": PARAMS["w"]}, X), r"argument 0 has no array at \['b'\]"),
        (({**PARAMS, "b": None}, X), r"argument 0 has no array at \['b'\]"),
        (({**PARAMS, "c": X}, X), r"unexpected array at \['c'\]"),
    ],
)
def test_a_pytree_of_another_structure_is_explained(exe, args, message):
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        exe(*args)


def test_metadata_describes_the_program(client, exe):
    assert exe.name == "affine"
    assert [(s.path, str(s)) for s in exe.inputs] == [
        ("params['b']", "float32[3]"),
        ("params['w']", "float32[3,3]"),
        ("x", "float32[3]"),
    ]
    assert exe.devices == client.devices[:1]
    assert all(isinstance(device, ifrt.Device) for device in exe.devices)
    assert exe.memory_stats()["argument_size_in_bytes"] == 60
    peer = jax.jit(affine).lower(PARAMS, X).compile().cost_analysis()
    assert exe.cost_analysis()["flops"] == peer["flops"]
    assert "affine(float32[3], float32[3,3], float32[3]) -> (float32[], float32[3])" in repr(exe)
    assert list(inspect.signature(exe.execute).parameters) == ["args", "options"]


def test_the_fingerprint_follows_the_code_and_not_the_call(client, exe):
    before = exe.fingerprint
    exe(PARAMS, X, options=keyed("k"))
    again = client.compile(ifrt.Program.from_jax(affine, PARAMS, X))
    tuned = ifrt.CompileOptions(compiler_options={"xla_embed_ir_in_executable": True})
    assert before == exe.fingerprint == again.fingerprint == exe.bind(PARAMS).fingerprint
    assert client.compile(exe.program, tuned).fingerprint != before


def test_bound_arguments_are_copied_once_and_checked_once(exe):
    params = {name: value.copy() for name, value in PARAMS.items()}
    model = exe.bind(params)
    params["w"][:] = 0
    assert [spec.path for spec in model.inputs] == ["x"]
    assert model(X)["y"].tolist() == model.bind(X)()["y"].tolist() == [7, 7, 7]
    with pytest.raises(ifrt.InvalidArgumentError, match=r"argument 1 \(params\['w'\]\) should be"):
        exe.bind({**PARAMS, "w": X})
    with pytest.raises(ifrt.InvalidArgumentError, match=r"got 3 \(2 more are bound\)"):
        model.execute([X, X, X])


def test_bound_arguments_are_never_donated(client):
    program = ifrt.Program.from_jax(lambda a, b: (a + 1, b + 1), X, X, donate_argnums=(0, 1))
    model = client.compile(program).bind(X)
    assert model.donatable_input_indices == (0,)
    assert [model(X)[0].tolist() for _ in range(2)] == [[2, 2, 2]] * 2


@pytest.mark.parametrize("lose", [lambda w: w.delete(), jax.jit(abs, donate_argnums=0)])
def test_a_bound_array_that_its_owner_loses_is_named(client, exe, lose):
    params = client.put(PARAMS)
    model = exe.bind(params)
    lose(params["w"])
    with pytest.raises(
        ifrt.InvalidArgumentError, match=r"bound argument 1 \(params\['w'\]\) was deleted"
    ):
        model(X)


def test_dropping_an_executable_frees_its_weights_without_the_collector(client, exe):
    params = client.put(PARAMS)
    model, weight = exe.bind(params), weakref.ref(params["w"])
    model.execute([X]).wait()
    gc.disable()
    try:
        del model, params
        assert weight() is None
    finally:
        gc.enable()


def test_delete_reaches_those_bound_from_it_and_not_the_other_way(exe):
    first, second = exe.bind(PARAMS), exe.bind(PARAMS)
    first.delete()
    assert second(X)["y"].tolist() == [7, 7, 7]
    exe.delete()
    exe.delete()
    for model in (first, second):
        with pytest.raises(
            ifrt.FailedPreconditionError, match="affine: the executable was deleted"
        ):
            model.execute([X])


def test_an_execution_outlives_its_deleted_executable(client):
    gate = Gate(client)
    result = gate.hold("k")
    gate.exe.delete()
    gc.collect()
    gate.open("k")
    np.testing.assert_array_equal(result.wait()[0], MATRIX)


def test_one_stream_keeps_order_and_another_overtakes(client):
    gate = Gate(client)
    gate.hold("first")
    behind = gate.exe.execute([MATRIX], keyed("behind"))
    beside = ifrt.ExecuteOptions(execution_stream_id=1, custom_options={"profiling_key": "beside"})
    gate.exe.execute([MATRIX], beside).wait(60)
    gate.open("first")
    behind.wait()
    assert [options["profiling_key"] for options in gate.seen] == ["first", "beside", "behind"]


def test_many_threads_each_get_their_own_answer(client):
    exe = client.compile(ifrt.Program.from_jax(lambda x: jnp.matmul(x, MATRIX) + 1, MATRIX))

    def call(number):
        options = ifrt.ExecuteOptions(launch_id=7, execution_stream_id=number % 3 * number)
        return float(exe.execute([MATRIX * number], options).wait()[0][0, 0])

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(2000))) == [number + 1 for number in range(2000)]


def test_delete_reaches_an_executable_that_is_being_bound(client):
    x = np.ones(2, np.float32)
    exe = client.compile(ifrt.Program.from_jax(lambda a, b: a + b, x, x))

    class DeletesWhenRead:
        shape, dtype = x.shape, x.dtype

        def __array__(self, dtype=None, copy=None):
            exe.delete()
            return x

    assert exe.bind(DeletesWhenRead()).is_deleted()


def test_deleting_what_bound_nothing_leaves_its_parent(client):
    x = np.ones(2, np.float32)
    exe = client.compile(ifrt.Program.from_jax(abs, x))
    exe.bind().delete()
    exe.rebind().delete()
    assert np.asarray(exe(x)).tolist() == [1, 1]
