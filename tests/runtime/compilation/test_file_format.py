import copy
import dataclasses
import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ifrt_py as ifrt
from ifrt_py.runtime.archive import MAGIC, Archive

FIXTURES = Path(__file__).parent / "fixtures"
SAVED = (FIXTURES / "executable-v1.ifrt").read_bytes()
REFUSED = (ifrt.DataLossError, ifrt.InvalidArgumentError)
X = {"x": np.array([1, 2], np.float32)}

fuzz = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])


def test_files_of_version_1_still_load(toy, client):
    exe = ifrt.Client(toy).load(FIXTURES / "executable-v1.ifrt", strict=True)
    assert (toy.compiled, toy.loaded) == ([], [b"native code"])
    assert (exe.name, exe.inputs[0].path) == ("double", "inputs['x']")
    for name in ("executable-v1.ifrt", "program-v1.ifrt"):
        exe = client.compile(ifrt.Program.load(FIXTURES / name))
        assert np.asarray(exe(X)["y"]).tolist() == [2, 4]


def test_a_cache_entry_of_version_1_still_opens(toy):
    (entry,) = (FIXTURES / "cache-v1").iterdir()
    ifrt.Client(toy).load(entry, strict=True)
    assert (toy.compiled, toy.loaded) == ([], [b"native code"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    x: np.ndarray
    factor: int = dataclasses.field(metadata={"static": True})


def test_files_of_version_2_still_load(toy, client):
    ifrt.Client(toy).load(FIXTURES / "executable-v2.ifrt", strict=True)
    assert (toy.compiled, toy.loaded) == ([], [b"native code"])
    exe = client.compile(ifrt.Program.load(FIXTURES / "executable-v2.ifrt"))
    assert np.asarray(exe(Scaled(X["x"], 2))[7]).tolist() == [2, 4]
    with pytest.raises(ifrt.InvalidArgumentError, match="static"):
        exe(Scaled(X["x"], 3))


def test_every_cut_and_every_changed_byte_is_refused_before_native_code(toy, tmp_path):
    client, path = ifrt.Client(toy), tmp_path / "damaged"
    cuts = [SAVED[:size] for size in range(len(SAVED))]
    flips = [SAVED[:i] + bytes([b ^ 1 << i % 8]) + SAVED[i + 1 :] for i, b in enumerate(SAVED)]
    for index, data in enumerate([*cuts[:64], *flips[:64], *cuts[64:], *flips[64:], SAVED + b"\0"]):
        path.write_bytes(data)
        for load in (client.load, ifrt.Program.load)[: 2 if index < 128 else 1]:
            with pytest.raises(REFUSED, match="damaged"):  # the file is named
                load(path)
    assert (toy.compiled, toy.loaded) == ([], [])


@fuzz
@given(st.integers(0, len(SAVED)), st.integers(0, 64), st.binary(max_size=64))
def test_no_splice_gets_past_the_reader(toy, tmp_path, start, removed, inserted):
    data = SAVED[:start] + inserted + SAVED[start + removed :]
    (tmp_path / "file").write_bytes(data)
    if data != SAVED:
        with pytest.raises(REFUSED):
            ifrt.Client(toy).load(tmp_path / "file")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "*", "dict"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


@fuzz
@given(st.data())
@pytest.mark.filterwarnings("ignore:compiling")
def test_a_wrong_header_under_a_right_checksum_is_refused_or_harmless(toy, tmp_path, data):
    original = Archive.read(FIXTURES / "executable-v1.ifrt")
    header = copy.deepcopy(original.header)
    spots = list(places(header))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if data.draw(st.booleans()):
        del node[key]
    else:
        node[key] = data.draw(json_values)
    Archive(header, original.sections).write(tmp_path / "file")
    try:
        exe = ifrt.Client(toy).load(tmp_path / "file")
    except ifrt.DataLossError:
        return
    outputs = exe.execute([X["x"]]).wait()
    assert np.asarray(outputs[0]).tolist() == [2, 4] and exe.unflatten(outputs) is not None


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (b"", ifrt.InvalidArgumentError, "is empty"),
        (b"PK\x03\x04 a zip file", ifrt.InvalidArgumentError, "not a saved program"),
        (SAVED[:20], ifrt.DataLossError, "cut short"),
        (MAGIC + b"\x03" + SAVED[9:], ifrt.InvalidArgumentError, "version 3.*upgrade"),
    ],
    ids=["empty", "other", "short", "newer"],
)
def test_a_refusal_says_what_the_file_is(client, tmp_path, data, error, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(error, match=message):
        client.load(tmp_path / "file")


def test_a_program_that_jaxlib_cannot_read_says_to_upgrade(client, tmp_path):
    header = Archive.read(FIXTURES / "program-v1.ifrt").header
    Archive(header, {"program": b"func.func @main() { future.op }"}).write(tmp_path / "file")
    with pytest.raises(ifrt.DataLossError, match="upgrade jax"):
        client.load(tmp_path / "file")


def test_bad_paths_are_refused_by_name(client, program, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for act in (client.load, program.save):
        with pytest.raises(ifrt.NotFoundError, match="absent"):
            act(tmp_path / "absent" / "file")
        for path in (tmp_path, None, "a\0b"):
            with pytest.raises(ifrt.InvalidArgumentError):
                act(path)
    with pytest.raises(ifrt.InvalidArgumentError, match="name a file"):
        program.save(tmp_path / "pipe")
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]


def test_saving_over_a_file_keeps_its_mode_and_the_links_to_it(program, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    program.save(link)
    assert link.is_symlink() and ifrt.Program.load(target) == program
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


@pytest.mark.slow
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(python, tmp_path):
    (tmp_path / "model").write_bytes(SAVED)
    output = python("""
        import os, resource, signal
        import ifrt_py as ifrt
        from ifrt_py.runtime.archive import Archive

        newer = Archive({}, {"native": bytes(100_000)})
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            newer.write("model")
        except ifrt.ResourceExhaustedError as error:
            print(error, sorted(os.listdir()), flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        if os.fork() == 0:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            newer.write("model")
        assert os.wait()[1] == signal.SIGKILL
    """)
    assert output == "cannot write model: File too large ['model', 'script.py']\n"
    assert (tmp_path / "model").read_bytes() == SAVED
