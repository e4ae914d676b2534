"""Weights of 16 bits stay so, and `pack="bfloat16"` and `"int8"` round as they say."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import ifrt_cli
import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_xla.packing import calls, weights
from ifrt_xla.packing.formats import GROUP, Format
from packed_programs import assert_close, checked, kernels, normal, weight

each_set = pytest.mark.parametrize(
    "each_instruction_set", ["avx512dot", "avx512", "avx2", "neon"], indirect=True
)
W, X = weight(128, 64), normal(5, 128)
EXTREME = [np.nan, np.inf, -np.inf, 1e30, 1e-30, 0]


def product(w, x):
    return x @ w.astype("float32")


def formats(exe):
    """Of each form of the first bound array. None is the array as it is."""
    forms = exe.bound_arrays[0].forms.items()
    return [layout and layout.stored_as(np.asarray(words)) for (layout, _), words in forms]


def in_int8(rows):
    """Each group of a row, rounded to 127 steps of its largest; all NaN if that is not finite."""
    rounded = np.float64(rows)
    for start in range(0, rows.shape[1], GROUP):
        group = rows[:, start : start + GROUP]
        scale = np.abs(group).max(1, keepdims=True) / np.float32(127)
        whole = np.rint(group / np.where(scale == 0, 1, scale))
        rounded[:, start : start + GROUP] = whole * np.where(np.isinf(scale), np.nan, scale)
    return rounded


ROUNDED = {True: np.float64, "bfloat16": lambda a: np.float64(a.astype(bfloat16)), "int8": in_int8}


@each_set
@pytest.mark.parametrize(
    ("dtype", "pack"), [(bfloat16, True), ("f2", True), ("f4", "bfloat16"), ("f4", "int8")]
)
@settings(max_examples=4)
@given(st.integers(1, 14), st.integers(1, 200), st.integers(1, 150), st.sampled_from(EXTREME))
@example(101, 1601, 81, np.inf)  # two bands of rows, and deeper than one block
@np.errstate(all="ignore")
def test_a_product_is_that_of_its_rounded_factors(
    client, each_instruction_set, dtype, pack, rows, depth, columns, extreme
):
    w, x = weight(depth, columns).astype(dtype), normal(rows, depth)
    x[0, -1], w[0, 0], w[-1, -1] = extreme, 6e-8, extreme if rows > 1 else 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_pays", lambda panels: True)
        packed = client.compile(ifrt.Program.from_jax(product, w, x)).bind(w, pack=pack)
    left, right, y = ROUNDED[pack](x), ROUNDED[pack](w.T).T, np.asarray(packed(x))
    wanted, allowed = np.float32(left @ right), 1e-5 * (abs(left) @ abs(right)) + 1e-36
    is_finite = np.isfinite(wanted)
    assert (abs(y - wanted) <= allowed)[is_finite].all() and not np.isfinite(y[~is_finite]).any()
    np.testing.assert_allclose(np.float64(packed.bound_arrays[0]), right, 1e-6)
    # Law 5: a row's result does not depend on the others.
    np.testing.assert_array_equal(packed(np.where(np.arange(rows)[:, None], x, 7))[1:], y[1:])


@pytest.mark.parametrize(
    ("dtype", "activations", "result", "format"),
    [
        (bfloat16, "f4", None, Format.BFLOAT16),
        (bfloat16, bfloat16, None, Format.BOTH_BFLOAT16),
        (bfloat16, bfloat16, "f4", Format.BOTH_BFLOAT16),
        ("f2", "f2", None, Format.FLOAT16),
    ],
)
def test_a_narrow_weight_is_packed_as_a_factor_too(client, dtype, activations, result, format):
    def layers(stack, x):
        def layer(x, w):
            return jnp.dot(x, w.T, preferred_element_type=result).astype(x.dtype), None

        return jax.lax.scan(layer, x, stack)[0]

    stack, x = weight(2, 128, 128).astype(dtype), X.astype(activations)
    exe = client.compile(ifrt.Program.from_jax(layers, stack, x))
    packed, step = exe.bind(stack, pack=True), float(jnp.finfo(x.dtype).eps)
    assert (formats(packed), kernels(packed)) == ([format], {"product": 1})
    np.testing.assert_allclose(np.float32(packed(x)), np.float32(exe(stack, x)), 0, 32 * step)
    np.testing.assert_array_equal(packed.bound_arrays[0], stack)


def test_float32_is_stored_as_bfloat16_only_while_that_changes_nothing(client):
    exact = np.float32(W.astype(bfloat16))
    packed, inexact = checked(client, product, exact, X), exact.copy()
    inexact[-1, -1] = 1 + 2**-23
    replaced = packed.rebind(inexact)
    assert formats(packed) + formats(replaced) == [Format.BFLOAT16, Format.FLOAT32]
    assert_close(replaced(X), X @ inexact)
    np.testing.assert_array_equal(replaced.bound_arrays[0], inexact)


@pytest.mark.parametrize(
    ("dtype", "pack"), [("f4", True), (bfloat16, True), ("f2", True), ("f4", "int8")]
)
def test_a_tied_table_is_held_once(client, dtype, pack):
    def tied(table, ids):
        taken = table[ids], jnp.take(table, ids, 0), table.at[ids].get(mode="clip")
        return taken, product(table.T, np.float32(1) * taken[0])

    table, ids = weight(93, 71).astype(dtype), np.int32([[0, 92, 17], [-1, 93, -200]])
    exe = client.compile(ifrt.Program.from_jax(tied, table, ids))
    packed = exe.bind(table, pack=pack)
    assert len(formats(packed)) == 1 and kernels(packed)["lookup"] >= 1
    held = np.asarray(packed.bound_arrays[0])
    np.testing.assert_array_equal(np.float32(packed(ids)[0]), np.float32(exe(held, ids)[0]))


def test_each_packing_has_its_own_fingerprint_cache_entry_and_saved_code(client, tmp_path):
    program, packs = ifrt.Program.from_jax(product, W, X), (True, "bfloat16", "int8")
    cached = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path / "cache"))
    exe = client.compile(program, cached)
    bound = [exe.bind(W, pack=pack) for pack in packs]
    assert len({each.fingerprint for each in bound}) == 3
    errors = [np.abs(each(X) - X @ W).max() for each in bound]
    assert errors[0] < 1e-5 < errors[1] < errors[2] < 0.05
    exe.save(tmp_path / "saved")
    for again in (client.compile(program, cached), client.load(tmp_path / "saved")):
        for pack, first in zip(packs, bound, strict=True):
            np.testing.assert_array_equal(again.bind(W, pack=pack)(X), first(X))


@pytest.mark.parametrize("pack", ["int4", "INT8", "True", "", b"int8", 0.5, np.int8])
def test_any_other_packing_is_refused(client, pack):
    with pytest.raises(ifrt.InvalidArgumentError, match='"bfloat16" or "int8"'):
        client.compile(ifrt.Program.from_jax(product, W, X)).bind(W, pack=pack)


def test_a_later_bind_cannot_change_the_packing_of_earlier_weights(client):
    exe = client.compile(ifrt.Program.from_jax(lambda a, b, x: x @ a @ b.T, W, W, X))
    with pytest.raises(ifrt.InvalidArgumentError, match="bound with pack='int8'"):
        exe.bind(W, pack="int8").bind(W, pack=True)


def test_it_says_why_a_large_weight_is_left_and_warns_if_all_are(client):
    def model(w, x):
        return x @ (w["scaled"] * 2) + x @ w["whole"].astype("f4") + w["bias"] + x @ w["fine"]

    w = {"scaled": W, "whole": W.astype("i1"), "bias": W[0], "fine": W}
    unpacked = client.compile(ifrt.Program.from_jax(model, w, X)).bind(w, pack=True).unpacked
    assert list(unpacked) == ["w['scaled']", "w['whole']"]
    assert "into multiply" in unpacked["w['scaled']"] and "dtype" in unpacked["w['whole']"]
    exe = client.compile(ifrt.Program.from_jax(lambda w, x: x @ (w * 2), W, X))
    with pytest.warns(RuntimeWarning, match="no weight was packed; of w, it goes into multiply"):
        exe.bind(W, pack=True)
    with ifrt.get_client("reference") as other, pytest.warns(RuntimeWarning, match="packs no"):
        other.compile(ifrt.Program.from_jax(product, W, X)).bind(W, pack="int8")


def test_in_int8_a_batched_request_gets_what_it_gets_alone_also_after_a_swap(client):
    rows = serving.Padded(["batch", 128], np.float32)
    buckets = serving.Buckets(client, product, W, rows, sizes={"batch": [1, 8]}).bind(
        W, pack="int8"
    )
    alone = client.compile(ifrt.Program.from_jax(product, W, X[:1]))
    requests = [X[:1] * 10.0**n for n in range(-4, 4)]
    with serving.Queue(buckets, batching=serving.Batching()) as queue:
        for w in (W, weight(128, 64, seed=5)):
            queue.swap_weights(w)
            for x, ticket in [(x, queue.submit([x])) for x in requests]:
                np.testing.assert_array_equal(ticket.result()[0], alone.bind(w, pack="int8")(x))


def test_compare_names_the_product_that_a_packing_spoils(client, tmp_path):
    def model(w, x):
        with jax.named_scope("fine"):
            x = x @ w[0]
        with jax.named_scope("lopsided"):
            return jnp.tanh(x).at[:, 0].set(0) @ w[1]

    w = [weight(128, 64), weight(64, 64)]
    w[1][0] = 20  # it meets a zero, and sets the scale of all others
    ifrt.Program.from_jax(model, w, X).save(tmp_path / "model")
    np.savez(tmp_path / "inputs.npz", *w, X)
    words = ["compare", f"{tmp_path}/model", "-b", "cpu", "-i", f"{tmp_path}/inputs.npz", "--pack"]
    found = json.loads(CliRunner().invoke(ifrt_cli.main, [*words, "int8", "--json"]).stdout)
    first, second = (each["error"] for each in found["products"])
    assert 0 < first < 0.02 < 0.1 < second == pytest.approx(found["outputs"][0]["error"])
    assert "lopsided" in found["largest_rise"]
    assert "rises most at op" in CliRunner().invoke(ifrt_cli.main, [*words, "bfloat16"]).stdout


@pytest.mark.parametrize("sizes", ["1, 16, 4, 9", "1, 17, 4, 1", "1, 16, 4, 5", "2, 16, 2, 1"])
def test_a_lookup_whose_sizes_do_not_fit_its_arrays_is_refused(client, sizes):
    def run(sizes):
        text = f"""func.func @main(%i: tensor<1xi64>, %w: tensor<80xui32>) -> tensor<1x4xf32> {{
          %y = stablehlo.custom_call @ifrt_packed_lookup_{calls.instruction_set()}(%i, %w) {{
            api_version = 4 : i32, backend_config = {{sizes = array<i64: {sizes}>,
            steps = array<i64: 0>, strides = array<i64: 0>}}
          }} : (tensor<1xi64>, tensor<80xui32>) -> tensor<1x4xf32>
          return %y : tensor<1x4xf32> }}"""
        exe = client.compile(ifrt.Program.from_stablehlo(text))
        return exe.execute([np.int64([99]), np.zeros(80, "u4")]).wait()[0]

    np.testing.assert_array_equal(run("1, 16, 4, 1"), [[0] * 4])
    with pytest.raises(ifrt.ExecutionError, match="do not fit"):
        run(sizes)
