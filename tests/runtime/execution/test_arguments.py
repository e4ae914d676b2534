from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from gates import Gate

X = np.arange(6, dtype=np.float32).reshape(2, 3)
MASK = np.ones((2, 3), np.int32)


def masked(x, tokens):
    return x * tokens["mask"]


@pytest.fixture
def exe(client):
    return client.compile(ifrt.Program.from_jax(masked, X, {"mask": MASK}, donate_argnums=0))


@pytest.fixture
def pure(client):
    return client.compile(ifrt.Program.from_jax(masked, X, {"mask": MASK}))


def deleted(client):
    array = client.put(MASK)
    array.delete()
    return array


def foreign(_):
    return ifrt.get_client("cpu", device_count=2).put(MASK)


BAD = {
    "None": (lambda _: None, r"should be int32\[2,3\], got None"),
    "list": (lambda _: MASK.tolist(), "got a list; convert it with numpy.asarray"),
    "str": (lambda _: "mask", "got a str"),
    "scalar": (lambda _: 1, "got a Python int"),
    "wide": (
        lambda _: MASK.astype(np.int64),
        r'got int64\[2,3\]; convert it with .astype\("int32"\)',
    ),
    "same size, dtype": (lambda c: c.put(X), r"got float32\[2,3\]"),
    "same size, shape": (lambda c: c.put(MASK.reshape(3, 2)), r"got int32\[3,2\]"),
    "same size, on the host": (lambda _: MASK.reshape(6), r"got int32\[6\]"),
    "big-endian": (lambda _: MASK.astype(">i4"), "got >i4"),
    "deleted": (deleted, "was deleted, or donated"),
    "another client": (foreign, "another client"),
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("which", ["exe", "pure"])
def test_a_bad_argument_is_named_before_anything_is_launched_or_donated(
    client, case, which, request
):
    exe, (make, message) = request.getfixturevalue(which), BAD[case]
    x, records = client.put(X), []
    with client.observe(records.extend) as subscription:
        with pytest.raises(ifrt.InvalidArgumentError, match=message) as caught:
            exe.execute([x, make(client)])
        subscription.flush()
    assert str(caught.value).startswith("masked: argument 1 (tokens['mask']) ")
    assert not records
    np.testing.assert_array_equal(exe.execute([x, MASK]).wait()[0], X)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([X], None, r"expected 2 arguments, got 1; the first missing is argument 1 \(tokens"),
        ([X, MASK, MASK], None, "expected 2 arguments, got 3"),
        (X, None, "args should be a list of arrays, got ndarray"),
        (None, None, "args should be a list"),
        ([X, MASK], {"tenant": "a"}, "options should be an ExecuteOptions, got dict"),
        ([X, MASK], ifrt.ExecuteOptions(non_donatable_input_indices=[2]), "has 2, and there are 2"),
    ],
)
def test_a_bad_call_is_explained(pure, args, options, message):
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        pure.execute(args, options)


def test_an_array_on_another_device_is_refused_and_put_moves_it():
    with ifrt.get_client("cpu", device_count=2) as client:
        options = ifrt.CompileOptions(devices=[client.devices[1]])
        exe = client.compile(ifrt.Program.from_jax(jnp.negative, X), options)
        with pytest.raises(
            ifrt.InvalidArgumentError, match="should be on cpu:1, got an array on cpu:0"
        ):
            exe(client.put(X))
        for argument in (client.put(client.put(X), client.devices[1]), jnp.asarray(X), X):
            assert exe(argument).devices() == {client.devices[1]}
            np.testing.assert_array_equal(exe(argument), -X)


def test_an_array_with_another_layout_is_never_misread(client, pure):
    from jax.experimental.layout import Format, Layout

    x = client.put(X)
    pure.execute([x, MASK]).wait()
    transposed = jax.device_put(x, Format(Layout(major_to_minor=(1, 0)), x.sharding))
    with pytest.raises(ifrt.InvalidArgumentError, match="layout"):
        pure.execute([transposed, MASK])
    np.testing.assert_array_equal(pure.execute([client.put(transposed), MASK]).wait()[0], X)


def test_dlpack_strided_and_read_only_arrays_are_taken(pure):
    class OnlyDLPack:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    for x in (OnlyDLPack(), np.asfortranarray(X), X[::-1].copy()[::-1]):
        np.testing.assert_array_equal(
            pure.execute((x, np.broadcast_to(np.int32(1), (2, 3)))).wait()[0], X
        )


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("float32", [2, 2.0], [True, 1j, 1e60, np.float64(2)]),
        ("int8", [2], [2.0, 128, True]),
        ("uint8", [2], [-1]),
        ("int4", [2], [8]),
        ("bfloat16", [2, 2.0], [1j]),
        ("bool", [True], [1]),
    ],
)
def test_python_scalars_take_the_inputs_type_if_they_fit(client, dtype, good, bad):
    exe = client.compile(ifrt.Program.from_jax(lambda x: x, np.zeros((), dtype)))
    for value in good:
        assert (exe(value).dtype, np.asarray(exe(value)).item()) == (np.dtype(dtype), value)
    for value in bad:
        with pytest.raises(ifrt.InvalidArgumentError, match="argument 0"):
            exe(value)


@pytest.mark.parametrize("size", [16, 512 * 512])
def test_refilling_a_host_buffer_never_changes_the_result(client, size):
    raw = np.zeros(size + 16, np.float32)
    buffer = raw[-raw.ctypes.data % 64 // 4 :][:size]  # aligned, so XLA would alias it
    exe = client.compile(ifrt.Program.from_jax(lambda x: x + 0 * jnp.sin(x).sum(), buffer))
    arrays = []
    for number in range(40):
        buffer[:] = number
        arrays += [(number, exe.execute([buffer]).outputs[0]), (number, client.put(buffer))]
        buffer[:] = -1
    assert all((np.asarray(array) == number).all() for number, array in arrays)


def test_a_donated_array_is_gone_even_while_a_view_of_it_lives(client, exe):
    x = client.put(X)
    view = np.asarray(x)
    (doubled,) = exe.execute([x, MASK * 2]).wait()
    assert x.is_deleted()
    np.testing.assert_array_equal(view, X)
    np.testing.assert_array_equal(doubled, X * 2)
    with pytest.raises(
        ifrt.InvalidArgumentError, match=r"argument 0 \(x\) was deleted, or donated"
    ):
        exe.execute([x, MASK])


def test_a_non_donatable_input_stays_valid(client, exe):
    x = client.put(X)
    exe.execute([x, MASK * 2], ifrt.ExecuteOptions(non_donatable_input_indices={0})).wait()
    assert exe.donatable_input_indices == (0,)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("donated", [(0,), (1,), (0, 1)])
def test_one_array_cannot_be_donated_and_passed_again(client, donated):
    exe = client.compile(
        ifrt.Program.from_jax(lambda a, b: (a + b, a * b), X, X, donate_argnums=donated)
    )
    x = client.put(X)
    with pytest.raises(ifrt.InvalidArgumentError, match="is donated, and the same array is also"):
        exe(x, x)
    if 1 in donated:
        with pytest.raises(ifrt.InvalidArgumentError, match="also a bound argument"):
            exe.bind(x)(x)
    keep = ifrt.ExecuteOptions(non_donatable_input_indices=donated)
    np.testing.assert_array_equal(exe(x, x, options=keep)[0], X * 2)


def test_put_keeps_dtypes_and_structure(client):
    placed = client.put({"wide": np.array([2**40]), "numbers": (1, 2.0), "key": jax.random.key(3)})
    assert np.asarray(placed["wide"]).tolist() == [2**40]
    assert [number.dtype for number in placed["numbers"]] == [np.int32, np.float32]
    assert placed["key"] == jax.random.key(3)


@pytest.mark.parametrize(
    ("value", "where", "message"),
    [
        (None, None, "value should be an array, got None"),
        ({"a": "text"}, None, r"value\['a'\] should be an array, got a str"),
        (np.array(["a"]), None, "has the dtype"),
        (X, "cpu:0", "where should be one of this client's devices"),
    ],
)
def test_put_names_what_it_cannot_take(client, value, where, message):
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        client.put(value, where)


def test_small_host_arguments_stay_apart_across_threads_and_behind_other_work(client):
    exe, gate = client.compile(ifrt.Program.from_jax(lambda a, b: (a, a - b), X, X)), Gate(client)

    def calls(first):
        return [(n, exe.execute([X + n, X]).outputs) for n in range(first, first + 20)]

    with ThreadPoolExecutor(4) as threads:
        made = [call for part in threads.map(calls, range(0, 2000, 20)) for call in part]
    gate.hold("ahead")
    made += calls(5000)
    gate.open("ahead")
    for n, (same, difference) in made:
        np.testing.assert_array_equal([same, difference], [X + n, np.full_like(X, n)])


@pytest.mark.parametrize("by", ["delete", "jit"])
@pytest.mark.parametrize("bound", [0, 1])
def test_a_dead_array_is_named_although_its_type_is_well_known(client, by, bound):
    vector = X.ravel()
    exe = client.compile(ifrt.Program.from_jax(lambda a, b: a + b, vector, vector))
    exe, x = exe.bind(*[vector] * bound), client.put(vector)
    args = [client.put(vector), x][bound:]
    exe.execute(args).wait()
    x.delete() if by == "delete" else jax.jit(abs, donate_argnums=0)(x)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"\(b\) was deleted, or donated"):
        exe.execute(args)


def test_a_wrong_vector_is_refused_after_right_ones(client):
    exe = client.compile(ifrt.Program.from_jax(abs, X.ravel()))
    for _ in range(3):
        exe.execute([client.put(X.ravel())]).wait()
    other = ifrt.get_client("cpu", device_count=2)
    for wrong in (client.put(MASK.ravel()), client.put(X), other.put(X.ravel())):
        with pytest.raises(ifrt.InvalidArgumentError, match="argument 0"):
            exe.execute([wrong])
