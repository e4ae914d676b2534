"""Saving, loading and caching change nothing."""

import collections
import dataclasses
import enum
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py as ifrt

X = np.float32([1, 2])
Pair = collections.namedtuple("Pair", "first second")
Twin = collections.namedtuple("Twin", "first second")


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


@functools.partial(jax.tree_util.register_dataclass, data_fields=["inner"], meta_fields=["static"])
@dataclasses.dataclass
class Layer:
    inner: object
    static: object


def scaler(factor):
    return lambda x: x * factor


KEYS = [["a", "b"], [1, 2], ["1", "2"], [(1, "a"), (2, "b")], ["(1, 'a')"], [b"a"], [0.5], [None]]
STATICS = [2, 3, "2", None, (1, 2), frozenset("abc"), Colour.RED.name, jnp.tanh, jax.nn.relu]
STATICS += [np.float32, scaler(2), scaler(3), lambda x: x + 1, lambda x: x - 1]
LEAVES = [X, np.int8([3]), np.float64(0.1), np.bool_(True), np.ones(0, jnp.bfloat16)]


def containers(inner, *, classes):
    def keyed(kind):
        return st.builds(
            lambda keys, value: kind(dict.fromkeys(keys, value)), st.sampled_from(KEYS), inner
        )

    options = [
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.builds(Pair, inner, inner),
        st.builds(Twin, inner, inner),
        keyed(dict),
        keyed(collections.OrderedDict),
    ]
    return st.one_of(*options, *[st.builds(Layer, inner, st.sampled_from(STATICS))] * classes)


def trees(classes):
    leaves = st.none() | st.sampled_from(LEAVES)
    return st.recursive(leaves, functools.partial(containers, classes=classes), max_leaves=4)


def variants(tree):
    """Trees with the arrays of `tree`, and one other container or static field."""
    if isinstance(tree, Layer):
        yield from (Layer(tree.inner, static) for static in STATICS)
        yield from (Layer(inner, tree.static) for inner in variants(tree.inner))
    elif isinstance(tree, dict):
        yield from (dict(zip(keys, tree.values(), strict=False)) for keys in KEYS)
        yield from (collections.OrderedDict(reversed(tree.items())), {**tree, "x": None})
    elif isinstance(tree, list | tuple):
        yield from (list(tree), tuple(tree), [*tree, None], dict(enumerate(tree)))
        yield from (kind(*tree) for kind in (Pair, Twin) if len(tree) == 2)
        yield from ([inner, *tree[1:]] for first in tree[:1] for inner in variants(first))
    elif tree is None:
        yield from ((), {})


def described(tree):
    """Namedtuples and ordered dicts by name, as a loaded program has its own classes for them."""
    if isinstance(tree, dict):
        return type(tree).__name__, [(type(k), k, described(v)) for k, v in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree).__name__, getattr(tree, "_fields", None), list(map(described, tree))
    return tree if tree is None else (str(tree.dtype), np.asarray(tree).tolist())


def outcome(exe, argument):
    try:
        return described(exe(argument))
    except (ifrt.InvalidArgumentError, TypeError, ValueError):  # JAX cannot sort mixed keys
        return "refused"


@pytest.mark.long
@settings(max_examples=60)
@given(trees(classes=True), trees(classes=False), st.booleans(), st.booleans())
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_loaded_program_behaves_as_the_fresh_one(tmp_path_factory, example, shape, donate, loop):
    def fn(tree):
        total = sum(
            (leaf.astype("float32").sum() for leaf in jax.tree.leaves(tree)), jnp.float32(0)
        )
        total = jax.lax.fori_loop(0, 3, lambda _, v: v * 2, total) if loop else total
        return jax.tree.map(lambda leaf: (leaf + total).astype(leaf.dtype), shape)

    client, folder = ifrt.get_client("cpu"), tmp_path_factory.mktemp("saved")
    cached = ifrt.CompileOptions(cache=ifrt.CompileCache(folder))
    program = ifrt.Program.from_jax(fn, example, donate_argnums=(0,) * donate)
    (fresh := client.compile(program, cached)).save(folder / "file")
    loaded = [
        client.load(folder / "file", strict=True),
        client.compile(pickle.loads(pickle.dumps(ifrt.Program.load(folder / "file"))), cached),
    ]

    def facts(exe):
        specs = [(spec, spec.path, spec.key_impl) for spec in (*exe.inputs, *exe.outputs)]
        return exe.name, exe.fingerprint, specs, exe.donatable_input_indices

    assert outcome(fresh, example) != "refused"
    for exe in loaded:
        assert facts(exe) == facts(fresh)
        for argument in (example, *variants(example)):
            stands_in = type(argument) is dict and type(example) is collections.OrderedDict
            if not stands_in and "OrderedDict" not in repr(example)[1:]:
                assert outcome(exe, argument) == outcome(fresh, argument), argument


MODEL = """
    import enum, jax.numpy as jnp, numpy as np, pytest
    from flax import nnx
    import ifrt_py as ifrt

    Part = enum.Enum("Part", "SCORES")

    class Model(nnx.Module):
        def __init__(self, activation=nnx.gelu, **settings):
            rngs, self.activation, self.tags = nnx.Rngs(0), activation, frozenset("abcdef")
            self.attention = nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs, **settings)
            self.norm, self.drop = nnx.LayerNorm(2, rngs=rngs), nnx.Dropout(0.5, deterministic=True)
            self.conv = nnx.Conv(2, 2, 1, rngs=rngs)

        def __call__(self, x):
            x = self.drop(self.norm(self.attention(x)))
            return {Part.SCORES: self.activation(self.conv(x))}

    client, x = ifrt.get_client("cpu"), np.eye(2, dtype=np.float32)
"""


@pytest.mark.long
@pytest.mark.slow
def test_static_fields_are_known_again_in_another_process(python):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    save = 'client.compile(ifrt.Program.from_jax(lambda m, x: m(x), Model(), x)).save("file")'
    python(f"{MODEL}\n    {save}", env={"PYTHONHASHSEED": "1"})
    check = """
    exe, model = client.load("file"), Model()
    np.testing.assert_allclose(exe(model, x)[Part.SCORES], model(x)[Part.SCORES], rtol=1e-5)
    model.drop.deterministic = False
    for other in (model, Model(nnx.relu), Model(dtype=jnp.bfloat16)):
        with pytest.raises(ifrt.InvalidArgumentError, match="whose static fields differ"):
            exe(other, x)
    """
    python(MODEL + check, env={"PYTHONHASHSEED": "2"})


def test_a_dict_stands_for_a_class_that_the_loader_lacks(client, tmp_path):
    ifrt.Program.from_jax(lambda layer: layer, Layer(X, 2)).save(tmp_path / "file")
    exe = client.compile(ifrt.Program.load(tmp_path / "file"))
    assert exe(exe(Layer(X, 2)))["inner"].tolist() == [1, 2]


def reloaded(program):
    return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(program))))


def test_an_export_for_another_platform_is_refused_after_saving_too():
    exported = jax.export.export(jax.jit(jnp.negative), platforms=["cuda"])(X)
    program = ifrt.Program.from_exported(exported)
    for each in (program, reloaded(program)):
        with pytest.raises(ifrt.CompileError, match="cuda"):
            ifrt.get_client("cpu").compile(each)


def test_each_platform_keeps_its_own_branch():
    def fn(x):
        return jax.lax.platform_dependent(x, cpu=jnp.negative, default=jnp.square)

    exported = jax.export.export(jax.jit(fn), platforms=["cuda", "cpu"])(X)
    client = ifrt.get_client("reference")
    for program in (ifrt.Program.from_jax(fn, X), ifrt.Program.from_exported(exported)):
        for each in (program, reloaded(program)):
            on_cuda = each.for_platform("cuda")
            programs = (
                each,
                on_cuda,
                on_cuda.for_platform("cpu"),
                reloaded(on_cuda).for_platform("cpu"),
            )
            assert [np.asarray(client.compile(p)(X))[1] for p in programs] == [-2, 4, -2, -2]


def test_a_cache_hit_has_the_scopes_and_lines_of_its_own_program(client, tmp_path):
    options, x = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path)), np.eye(64, dtype="f4")

    def sources(scope, blank_lines):
        code = "\n" * blank_lines + f"def fn(v):\n with jax.named_scope({scope!r}): return v @ v"
        exec(compile(code, "model.py", "exec"), names := {"jax": jax})
        exe = client.compile(ifrt.Program.from_jax(names["fn"], x), options)
        with ifrt_profiling.trace(client) as trace, ifrt.custom_options({"profiling_key": "k"}):
            exe.execute([x]).wait()
        return {(op.source.split("/")[0], op.location) for op in trace.ops("k")}

    assert sources("old", 0) == {("old", "model.py:2")}
    assert sources("new", 0) == {("new", "model.py:2")}
    assert sources("new", 5) == {("new", "model.py:7")}
    assert sources("old", 0) == {("old", "model.py:2")}
    assert len(list(tmp_path.iterdir())) == 3


def test_jaxs_compile_settings_are_part_of_what_must_fit(tmp_path):
    client, options = ifrt.get_client("cpu"), ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path))
    program = ifrt.Program.from_jax(jnp.sin, X)
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        slow = client.compile(program, options)
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
    client.compile(program, options)
    assert len(list(tmp_path.iterdir())) == 2
    slow.save(tmp_path / "file")
    with pytest.raises(ifrt.FailedPreconditionError, match="jax_disable_most_optimizations was"):
        client.load(tmp_path / "file", strict=True)


def test_no_flag_that_changes_xlas_options_is_missed():
    from ifrt_xla import jaxlib_api

    device = jax.devices("cpu")[0]

    def options():
        return jaxlib_api.compile_options(device.client, [device], {}).SerializeAsString()

    usual, noticed = options(), []
    assert jaxlib_api.compile_settings() == {}
    for name, value in jax.config.values.items():
        other = {bool: not value, int: 7, float: 0.5, str: "O1"}.get(type(value))
        if other is not None and any(
            word in name
            for word in (
                "optim",
                "effort",
                "level",
                "remat",
                "shardy",
                "xla_prof",
                "flush",
                "fitting",
            )
        ):
            try:
                jax.config.update(name, other)
                if options() != usual:
                    noticed.append(list(jaxlib_api.compile_settings()) == [name])
            except ValueError:
                continue
            finally:
                jax.config.update(name, value)
    assert len(noticed) > 3 and all(noticed)
