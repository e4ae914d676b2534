"""Reading, saving and caching ONNX programs."""

import gzip
import pickle
from pathlib import Path

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ifrt_py as ifrt
from onnx_models import ADD, SHARES, model, program, with_conditions, with_weights

X = np.arange(64, dtype=np.float32).reshape(2, 32)
FIXTURE = Path(__file__).parent / "fixtures/dense.v2.ifrt"


def save_external(folder, location="dense.data"):
    made, weights = with_weights()
    folder.mkdir(exist_ok=True)
    onnx.save(made, folder / "dense.onnx", save_as_external_data=True, location=location)
    return folder / "dense.onnx", weights


def relocate(path, location):
    made = onnx.load(path, load_external_data=False)
    made.graph.initializer[0].external_data[0].value = location
    path.write_bytes(made.SerializeToString())


def test_every_way_to_give_a_model_gives_one_program(tmp_path):
    data = model(ADD).SerializeToString()
    (plain := tmp_path / "add.ONNX").write_bytes(data)
    (zipped := tmp_path / "add.onnx.gz").write_bytes(gzip.compress(data))
    sources = (plain, str(plain), zipped, data, bytearray(data), model(ADD))
    programs = [*map(ifrt.Program.from_onnx, sources), *map(ifrt.Program.load, (plain, zipped))]
    assert len(set(programs)) == 1
    assert {(each.name, each.format) for each in programs} == {("add", "onnx")}
    assert [(s.path, s.shape) for s in programs[0].inputs] == [(n, ("batch", 3)) for n in "xy"]
    assert "Add" in programs[0].text
    assert programs[0].module() == model(ADD)


def test_dims_fix_rename_and_declare():
    made = program(SHARES, batch="rows", length=4, total=("rows", None))
    assert [s.shape for s in (*made.inputs, *made.outputs)] == [
        ("rows", 4),
        ("rows", None),
        ("rows", 4),
    ]
    assert made != program(SHARES)
    with pytest.raises(ifrt.NotFoundError, match=r"bach.*batch"):
        program(SHARES, bach=1)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"x is float32\[batch,3\] in the model"):
        program(ADD, x=("batch", "width"))


def test_weights_that_are_listed_as_inputs_are_no_inputs(client):
    made, weights = with_weights()
    made.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, weights.shape))
    np.testing.assert_array_equal(client.compile(ifrt.Program.from_onnx(made))(X), X @ weights)


@pytest.mark.parametrize("shift", range(4))  # the name's length decides how the weights are aligned
def test_large_weights_are_used_in_place_and_never_changed(client, shift):
    made = model(f"""{"f" * (1 + shift)} (float[1,128,1,1] x) => (float[1,256,1,1] y) {{
        c = Conv(x, w) y = Mul(c, two) }}""")  # ONNX Runtime multiplies the weights instead
    weights = np.arange(256 * 128, dtype=np.float32).reshape(256, 128, 1, 1) % 5
    for name, array in {"w": weights, "two": np.full((256, 1, 1), 2, np.float32)}.items():
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    loaded = ifrt.Program.from_onnx(made)
    for executable in [client.compile(loaded) for _ in range(2)]:
        y = np.asarray(executable(np.ones((1, 128, 1, 1), np.float32)))
        np.testing.assert_array_equal(y.ravel(), 2 * weights.sum(1).ravel())
    assert loaded.bytecode == made.SerializeToString()


def test_a_model_that_is_cut_anywhere_is_refused():
    data = model(ADD).SerializeToString()
    whole = data[: data.rindex(b"\x42\x0e\x0a\x0aai.onnx.ml")]  # less an opset that it does not use
    for size in range(1, len(whole)):
        with pytest.raises(ifrt.CompileError, match=r"cut short|not an ONNX model"):
            ifrt.Program.from_onnx(whole[:size])


@hypothesis.settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(2, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_model_gives_only_our_errors(changes):
    data = bytearray(model(SHARES).SerializeToString())
    for place, byte in changes:
        data[place % len(data)] = byte
    try:
        made = ifrt.Program.from_onnx(data)
    except ifrt.Error as error:
        assert "ONNX model" in str(error)
    else:
        assert made.bytecode == data or gained_only_types(made.bytecode, data)


def gained_only_types(opened, given):
    """Whether the two models differ only at outputs which had no dtype."""
    opened, given = (onnx.load_from_string(bytes(data)) for data in (opened, given))
    for new, old in zip(opened.graph.output, given.graph.output, strict=True):
        if not old.type.tensor_type.elem_type:
            old.type.CopyFrom(new.type)
    return opened == given


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"PK\x03\x04model/data.pkl", "PyTorch archive.*from_torch"),
        (b"func.func @main", "Program.load"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, data, kind):
    (path := tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ifrt.InvalidArgumentError, match=f"model.onnx is not an ONNX model.*{kind}"):
        ifrt.Program.from_onnx(path)


@pytest.mark.parametrize(
    ("versions", "cause"), [({"opset": 99}, "opset 99"), ({"ir_version": 99}, "IR version 99")]
)
def test_too_new_a_model_is_refused_with_the_remedy(client, versions, cause):
    with pytest.raises(ifrt.CompileError, match=f"{cause} .*too new.*upgrade onnxruntime"):
        client.compile(ifrt.Program.from_onnx(model(ADD, **versions)))


def test_external_data_is_part_of_the_program(client, tmp_path):
    path, weights = save_external(tmp_path)
    first = ifrt.Program.from_onnx(path)
    (tmp_path / "dense.data").write_bytes((weights + 1).tobytes())
    second = ifrt.Program.from_onnx(path)
    assert first != second
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path / "cache"))
    client.compile(first, options).save(tmp_path / "saved.ifrt")
    (tmp_path / "dense.data").unlink()
    np.testing.assert_array_equal(client.compile(second, options)(X), X @ (weights + 1))
    np.testing.assert_array_equal(client.load(tmp_path / "saved.ifrt", strict=True)(X), X @ weights)


def test_missing_or_short_external_data_is_refused(tmp_path):
    path, _ = save_external(tmp_path)
    with pytest.raises(ifrt.InvalidArgumentError, match="pass the model's path"):
        ifrt.Program.from_onnx(path.read_bytes())
    (tmp_path / "dense.data").write_bytes(b"1234")
    with pytest.raises(ifrt.DataLossError, match=r"'dense\.data' is cut short"):
        ifrt.Program.from_onnx(path)
    (tmp_path / "dense.data").unlink()
    with pytest.raises(ifrt.NotFoundError, match=r"lacks its external data.*dense\.data"):
        ifrt.Program.from_onnx(path)


@pytest.mark.parametrize(
    "location", ["../other.data", "a/../../other.data", "ABSOLUTE", "link", ""]
)
def test_external_data_is_read_only_from_the_models_folder(tmp_path, location):
    path, weights = save_external(tmp_path / "model")
    (other := tmp_path / "other.data").write_bytes(weights.tobytes())
    (tmp_path / "model/link").symlink_to(other)
    relocate(path, location.replace("ABSOLUTE", str(other)))
    with pytest.raises(ifrt.InvalidArgumentError, match="outside the model's folder"):
        ifrt.Program.from_onnx(path)


def test_external_data_of_an_attribute_in_a_subgraph_is_found(client, tmp_path):
    branch = "{0} () => (float[2] {0}) {{ {0} = Constant<value = float[2] {{{1}, {1}}}>() }}"
    made = model(
        f"pick (bool c) => (float[2] y) {{ y = If(c) <then_branch = {branch.format('a', 1)}, "
        f"else_branch = {branch.format('b', 2)}> }}"
    )
    tensor = made.graph.node[0].attribute[0].g.node[0].attribute[0].t
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([7, 8]), "a"))
    path = tmp_path / "pick.onnx"
    onnx.save(made, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    loaded = ifrt.Program.from_onnx(path)
    assert len(loaded.external_data) == 1
    np.testing.assert_array_equal(client.compile(loaded)(True), [7, 8])


def test_a_model_in_hugging_faces_cache_has_its_data_behind_a_link(client, tmp_path):
    path, weights = save_external(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("dense.onnx", "dense.data"):
        (snapshot / name).symlink_to((path.parent / name).rename(path.parent / name[::-1]))
    executable = client.compile(ifrt.Program.from_onnx(snapshot / "dense.onnx"))
    np.testing.assert_array_equal(executable(X), X @ weights)


@pytest.mark.parametrize("shared", [["dense.data"], ["dense.onnx"], ["dense.onnx", "dense.data"]])
def test_hugging_faces_cache_may_keep_files_in_blobs_that_all_share(client, tmp_path, shared):
    path, weights = save_external(tmp_path / "made")
    repository = tmp_path / "hub/models--a--b"
    (snapshot := repository / "snapshots/0/onnx").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for name, digest in ("dense.onnx", "a1" * 32), ("dense.data", "b2" * 32):
        blob = (path.parent / name).rename(repository / "blobs" / digest)
        (snapshot / name).symlink_to(blob)
        if name in shared:
            (folder := tmp_path / "hub/blobs" / digest[:2]).mkdir(parents=True)
            blob.symlink_to(blob.rename(folder / digest))
    executable = client.compile(ifrt.Program.load(snapshot / "dense.onnx"))
    np.testing.assert_array_equal(executable(X), X @ weights)

    (tmp_path / "hub/token").write_bytes(weights.tobytes())
    blob.unlink()
    blob.symlink_to(tmp_path / "hub/token")
    with pytest.raises(ifrt.InvalidArgumentError, match="outside the model's folder"):
        ifrt.Program.load(snapshot / "dense.onnx")


def test_outputs_with_only_a_name_get_their_types(client, tmp_path):
    made, weights = with_weights()
    made.opset_import.add(domain="com.microsoft", version=1)
    made.graph.node.extend(
        [
            onnx.helper.make_node("Gelu", ["y"], ["only_in_runtime"], domain="com.microsoft"),
            onnx.helper.make_node("Size", ["y"], ["count"]),
            onnx.helper.make_node("SequenceConstruct", ["x", "y"], ["both"]),
        ]
    )
    made.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("only_in_runtime", "both"))
    made.graph.output.append(onnx.helper.make_tensor_value_info("count", 0, None))
    onnx.save(made, tmp_path / "dense.onnx", save_as_external_data=True)
    ifrt.Program.from_onnx(tmp_path / "dense.onnx").save(tmp_path / "saved.ifrt")
    executable = client.load(tmp_path / "saved.ifrt")
    assert str(executable.outputs[1]) == "float32[batch,32]"
    outputs = executable(X)
    np.testing.assert_array_equal(outputs.only_in_runtime, X @ weights)
    np.testing.assert_array_equal(np.asarray(outputs.both)[0], X)
    assert np.asarray(outputs[3]) == 64


def test_a_whole_model_that_cannot_be_opened_is_not_called_damaged():
    untyped, sparse, dangling = model(ADD), model(ADD), model(ADD)
    untyped.graph.input[0].ClearField("type")
    sparse.graph.input[0].type.CopyFrom(onnx.helper.make_sparse_tensor_type_proto(1, [2, 3]))
    dangling.graph.output.add(name="typo")
    for made, cause in (untyped, "'x' has no type"), (sparse, "sparse"), (dangling, "'typo'"):
        with pytest.raises(ifrt.CompileError, match=cause) as caught:
            ifrt.Program.from_onnx(made)
        assert "not a whole" not in str(caught.value)


def test_a_large_weight_that_decides_shapes_compiles(client):
    made = model("f (float[9000] x) => (seq(float[1]) y) { y = SplitToSequence(x, split) }")
    made.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9000, np.int64), "split"))
    pieces = client.compile(ifrt.Program.from_onnx(made))(np.arange(9000, dtype="f4"))
    assert np.concatenate(np.asarray(pieces)).tolist() == list(range(9000))


@pytest.mark.parametrize(
    "condition",
    [["eval", 1], ["size", 9, 0], ["size", 0], ["size", "x", 0], [], "1", [[], 1], None],
)
def test_a_condition_that_is_none_is_refused(condition):
    with pytest.raises(ifrt.CompileError, match="ONNX model"):
        with_conditions(ADD, condition)


def test_conditions_of_version_1_open_and_later_ones_are_refused(client):
    stored = ifrt.Program.load(FIXTURE.with_name("conditions.v1.ifrt"))
    assert list(map(str, stored.conditions)) == ["(batch % 2) == 0", "batch <= 8"]
    np.testing.assert_array_equal(client.compile(stored)(X[:, :2]), X[:, :2] * 2)
    with pytest.raises(ifrt.CompileError, match="later release; upgrade"):
        with_conditions(ADD, version=2)


def test_a_saved_program_keeps_its_names_and_dims(client, tmp_path):
    original = program(SHARES, length=2, batch="rows")
    original.save(tmp_path / "program.ifrt")
    client.compile(original).save(tmp_path / "executable.ifrt")
    copies = [ifrt.Program.load(tmp_path / f"{name}.ifrt") for name in ("program", "executable")]
    assert [*copies, pickle.loads(pickle.dumps(original))] == [original] * 3
    loaded = client.load(tmp_path / "executable.ifrt", strict=True)
    np.testing.assert_array_equal(loaded(x=np.float32([[1, 3]])).share, [[0.25, 0.75]])
    with pytest.raises(ifrt.InvalidArgumentError, match=r"should be float32\[rows,2\]"):
        loaded(np.float32([[1, 3, 4]]))


def test_the_cache_holds_one_entry_for_each_program_and_level(
    client, tmp_path, settings, monkeypatch
):
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path))
    client.compile(program(SHARES), options)
    settings(optimization_level="basic")
    client.compile(program(SHARES), options)
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.delattr("ifrt_onnxruntime.OnnxRuntimeBackend.compile")
    np.testing.assert_array_equal(client.compile(program(SHARES), options)(X[:1, :3]).total, [[3]])


def test_a_stored_file_of_version_2_opens(client):
    executable = client.compile(ifrt.Program.load(FIXTURE))
    np.testing.assert_array_equal(executable(x=X), X @ with_weights()[1])
    assert executable.inputs[0].shape == ("rows", 32)


def test_a_backend_of_another_format_names_those_that_take_it(client, tmp_path):
    with ifrt.get_client("cpu") as cpu:
        with pytest.raises(ifrt.CompileError, match=r"format 'onnx'.*takes it: 'onnxruntime'"):
            cpu.compile(program(ADD))
        with pytest.raises(ifrt.CompileError, match="'onnxruntime'"):
            cpu.load(FIXTURE)
    with pytest.raises(ifrt.CompileError, match=r"format 'stablehlo'.*'cpu' or .*'reference'"):
        client.compile(ifrt.Program.from_jax(abs, 1.0))
