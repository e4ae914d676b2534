import os
import shlex
import stat
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt

pytestmark = pytest.mark.filterwarnings("error:nothing was added")

X = np.array([1, 2], np.float32)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def cached(folder, max_bytes=2**30, **options):
    return ifrt.CompileOptions(cache=ifrt.CompileCache(folder, max_bytes), **options)


def times(factor):
    return ifrt.Program.from_jax(lambda x: x * factor, X)


def test_a_second_compile_loads_what_the_first_kept(client, program, folder, monkeypatch):
    first = client.compile(program, cached(folder))
    monkeypatch.setattr("ifrt_xla.compiler.Compiler.compile", None)
    (entry,) = folder.iterdir()
    for exe in (client.compile(program, cached(folder)), client.load(entry, strict=True)):
        assert exe.fingerprint == first.fingerprint
        assert np.asarray(exe({"x": X})["y"]).tolist() == [2, 4]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.filterwarnings("ignore:option toy.level has no effect")
def test_whatever_shapes_the_code_is_a_miss(toy, folder):
    client = ifrt.Client(toy)
    client.compile(times(2), cached(folder))
    client.compile(times(3), cached(folder))
    client.compile(times(2), cached(folder, compiler_options={"unroll": 4}))
    ifrt.set_options("toy", {"level": 1})
    client.compile(times(2), cached(folder))
    toy.processor = "second"
    client.compile(times(2), cached(folder))
    assert (len(toy.compiled), len(toy.loaded)) == (5, 0)
    client.compile(times(2), cached(folder))
    assert (len(toy.compiled), len(toy.loaded)) == (5, 1)


def test_a_change_that_only_another_platform_sees_is_a_miss(toy, folder):
    def using(on_gpu):
        def choose(x):
            return jax.lax.platform_dependent(x, cuda=on_gpu, default=jnp.exp)

        return ifrt.Program.from_jax(choose, X)

    toy.platform = "cuda"
    for on_gpu in (jnp.sin, jnp.cos, jnp.sin):
        ifrt.Client(toy).compile(using(on_gpu), cached(folder))
    assert (len(toy.compiled), len(toy.loaded)) == (2, 1)


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "another entry"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(toy, folder, tmp_path, damage):
    client = ifrt.Client(toy)
    client.compile(times(3), cached(tmp_path / "other"))
    client.compile(times(2), cached(folder))
    (entry,), (other,) = folder.iterdir(), (tmp_path / "other").iterdir()
    data = entry.read_bytes()
    damaged = {"flipped": data[:-1] + b"?", "cut": data[:-1], "empty": b""}
    entry.write_bytes(damaged.get(damage, other.read_bytes()))
    for _ in range(2):
        client.compile(times(2), cached(folder))
    assert (len(toy.compiled), toy.loaded) == (3, [b"native code"])


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(toy, folder):
    client, programs = ifrt.Client(toy), [times(factor) for factor in (2, 3, 4)]
    for program in programs[:2]:
        client.compile(program, cached(folder))
    bound = sum(entry.stat().st_size for entry in folder.iterdir()) + 200
    (folder / "notes.ifrt").write_bytes(bytes(bound))
    (folder / ".killed.ifrt-partial").touch()
    for entry in folder.iterdir():
        os.utime(entry, (1, 1))
    for index in (0, 2, 0, 2):
        client.compile(programs[index], cached(folder, bound))
    assert toy.compiled == programs
    assert len(list(folder.iterdir())) == 3 and (folder / "notes.ifrt").exists()


def test_a_cache_that_cannot_take_an_entry_only_warns(toy, program, folder, tmp_path):
    (tmp_path / "file").touch()
    for options, reason in (
        (cached(tmp_path / "file" / "cache"), "Not a directory"),
        (cached(folder, max_bytes=10), "max_bytes=10"),
    ):
        with pytest.warns(RuntimeWarning, match=reason) as warnings:
            assert ifrt.Client(toy).compile(program, options).name == "double"
        assert warnings[0].filename == __file__


@pytest.mark.parametrize(
    ("where", "mode"), [(".", 0o777), (".", 0o1777), (".", 0o770), (".", 0o703), ("..", 0o777)]
)
@pytest.mark.parametrize("by_link", [False, True])
def test_a_folder_that_others_can_change_is_not_used(toy, tmp_path, where, mode, by_link):
    client, folder = ifrt.Client(toy), tmp_path / "above" / "cache"
    client.compile(times(2), cached(folder))
    (tmp_path / "link").symlink_to(folder)
    options = cached(tmp_path / "link" if by_link else folder)
    (folder / where).chmod(mode)
    for factor in (2, 3):
        with pytest.warns(RuntimeWarning, match="not used, as other users can write") as warnings:
            client.compile(times(factor), options)
    assert (len(toy.compiled), toy.loaded, len(list(folder.iterdir()))) == (3, [], 1)

    subprocess.run(shlex.split(str(warnings[0].message).partition("run: ")[2]), check=True)
    client.compile(times(2), options)
    assert len(toy.loaded) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("where", [".", ".."])
def test_another_users_folder_is_not_used(toy, tmp_path, where):
    client, folder = ifrt.Client(toy), tmp_path / "above" / "cache"
    client.compile(times(2), cached(folder))
    os.chown(folder / where, 54321, -1)
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        client.compile(times(2), cached(folder))
    assert toy.loaded == []


def test_an_entry_that_others_can_write_is_replaced(toy, folder):
    client = ifrt.Client(toy)
    client.compile(times(2), cached(folder))
    next(folder.iterdir()).chmod(0o666)
    for _ in range(2):
        client.compile(times(2), cached(folder))
    assert (len(toy.compiled), len(toy.loaded)) == (2, 1)


def test_a_cache_works_under_a_sticky_folder_and_any_umask(toy, tmp_path):
    tmp_path.chmod(0o1777)
    before = os.umask(0)
    try:
        for _ in range(2):
            ifrt.Client(toy).compile(times(2), cached(tmp_path / "made" / "cache"))
    finally:
        os.umask(before)
    assert (len(toy.compiled), len(toy.loaded)) == (1, 1)


def test_what_has_no_native_code_to_keep_is_not_kept(client, program, folder):
    chatty = ifrt.Program.from_jax(lambda x: jax.debug.print("{}", x), X)
    client.compile(chatty, cached(folder))
    with ifrt.get_client("reference") as reference:
        reference.compile(program, cached(folder))
    assert not folder.exists()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ifrt.CompileCache(None),
        lambda: ifrt.CompileCache(""),
        lambda: ifrt.CompileCache("folder", 0),
        lambda: ifrt.CompileOptions(cache="folder"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ifrt.InvalidArgumentError, match="should be"):
        make()


@pytest.mark.slow
def test_processes_that_share_a_small_cache_get_right_answers(python, folder):
    code = """
        import subprocess, sys, warnings
        if len(sys.argv) == 1:
            workers = [subprocess.Popen([sys.executable, __file__, "work"]) for _ in range(2)]
            sys.exit(any([worker.wait() for worker in workers]))

        import numpy as np
        import ifrt_py as ifrt

        warnings.filterwarnings("error", "nothing was added")
        client = ifrt.get_client("cpu")
        options = ifrt.CompileOptions(cache=ifrt.CompileCache("cache", max_bytes=20_000))
        for factor in [2, 3, 2, 4, 5, 2, 6, 7, 8, 9] * 2:
            program = ifrt.Program.from_jax(lambda x: x * factor, np.int32(1))
            assert client.compile(program, options)(5) == 5 * factor
    """
    python(code)
    sizes = [entry.stat().st_size for entry in folder.iterdir()]
    assert 0 < len(sizes) < 8 and sum(sizes) <= 20_000
