"""A ledger's files say what they lack, and rotation touches no file but those."""

import contextlib
import os
import shutil
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

import ifrt_profiling
import ifrt_py as ifrt
import toy_model as toy
from gates import PATIENCE, keyed
from ifrt_cli import main
from ifrt_profiling import Gaps, Ledger
from ifrt_profiling.store import ledger_lines
from ifrt_py import serving

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def run(client):
    exe = client.compile(ifrt.Program.from_jax(abs, 1))

    def run(path, count, **settings):
        """Each turn is two requests and three records, with options named as our own fields."""
        awkward = {"request_id": 7, "event": "request", "is_revision": True, "start_ns": 1}
        with Ledger(client, path=path, **settings) as ledger:
            for _ in range(count):
                exe.execute([1], keyed("call", **awkward)).wait()
                with ifrt.request("block", **awkward):
                    exe(1), exe(2).block_until_ready()
                ledger.flush()
        return ledger

    return run


def said(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments))).output


@pytest.mark.parametrize(("max_bytes", "backups"), [(1, 1), (2000, 2), (5000, 9)])
def test_what_rotation_removes_is_counted_exactly_across_restarts(
    run, tmp_path, max_bytes, backups
):
    ledgers = [run(tmp_path / "l", 25, max_bytes=max_bytes, backups=backups) for _ in range(3)]
    files = list(tmp_path.iterdir())
    kept = ifrt_profiling.load(*files, *files)
    assert len(files) == backups + 1
    assert kept.gaps == Gaps(225 - len(kept.records()), 150 - len(kept.requests()))
    assert sum(ledger.removed for ledger in ledgers) == kept.gaps.removed_records > 0

    remark = f"Rotation removed {kept.gaps.removed_requests} older requests"
    kept.save(trace := tmp_path / "trace.json")
    assert remark in said("report", *files) and remark in said("report", trace)
    assert remark in said("report", *files, "--json", "--html", tmp_path / "page")
    assert remark in (tmp_path / "page").read_text()
    assert all(remark in said("explain", *files, "--key", key) for key in ("block", "gone"))


def test_the_commands_say_that_they_were_not_given_the_older_files(run, tmp_path):
    run(newest := tmp_path / "l", 2, max_bytes=1, backups=2)
    remark = f"leaves out 2 older files of l; for all of them, name {newest}*"
    assert remark in said("report", newest) and remark in said("explain", newest, "--key", "gone")
    assert "leaves out" not in said("report", *tmp_path.iterdir())


def test_rotation_passes_over_all_that_is_not_its_own(run, tmp_path):
    (tmp_path / "l.1").write_text('notes\n{"ifrt_ledger":2}\n')
    (tmp_path / "l.2").mkdir()
    (tmp_path / "l.3").touch()
    (tmp_path / "l.4").symlink_to("absent")
    run(tmp_path / "l.5", 1)  # another worker's ledger
    run(tmp_path / "other", 1)
    (tmp_path / "other").rename(tmp_path / "l.7")
    before = {path: path.lstat().st_ino for path in tmp_path.iterdir()}
    run(tmp_path / "l", 5, max_bytes=1, backups=2)
    assert {path: path.lstat().st_ino for path in before} == before
    assert {path.name for path in tmp_path.iterdir() if path not in before} == {"l", "l.6", "l.8"}


def test_an_earlier_releases_files_are_whole_and_rotate_as_ours(run, tmp_path):
    old = shutil.copy(FIXTURES / "ledger-v2.jsonl", tmp_path / "l.1")
    assert not ifrt_profiling.load(old, FIXTURES / "ledger-v1.jsonl").gaps
    records = len(ifrt_profiling.load(old).records())
    assert run(tmp_path / "l", 1, max_bytes=1, backups=1).removed == records + 2


def test_rotation_closes_an_earlier_releases_files_to_others(run, tmp_path):
    Path(shutil.copy(FIXTURES / "ledger-v2.jsonl", tmp_path / "l.1")).chmod(0o644)
    run(tmp_path / "l", 1, max_bytes=1, backups=20)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_ledger_is_closed_by_any_exit_but_not_by_a_kill(python, tmp_path):
    python("""
        import os, ifrt_profiling, ifrt_py as ifrt
        for name in "killed", "exited":
            if (child := os.fork()) == 0:
                ifrt_profiling.Ledger(ifrt.get_client("reference"), path=name)
                os.kill(os.getpid(), 9) if name == "killed" else exit()
            os.waitpid(child, 0)
    """)
    assert "never closed" in said("report", tmp_path / "killed")
    assert not ifrt_profiling.load(tmp_path / "exited").gaps
    Ledger(path=tmp_path / "killed").close()
    assert ifrt_profiling.load(tmp_path / "killed").gaps == Gaps(unclosed=1)


def test_records_that_were_not_written_are_counted_in_the_file(client, tmp_path):
    exe = client.compile(ifrt.Program.from_jax(abs, 1))
    (folder := tmp_path / "logs").mkdir()
    with Ledger(client, path=folder / "l") as ledger:
        shutil.rmtree(folder)
        exe(1), exe(2), ledger.flush()
        folder.mkdir()
    assert "2 records could not be written" in said("report", folder / "l")


@pytest.mark.parametrize("ending", ["ledger.close()", "os._exit(0)"])
def test_a_forked_child_keeps_no_lock_and_writes_nothing(python, tmp_path, ending):
    python(f"""
        import os, ifrt_profiling, ifrt_py as ifrt
        held, done = os.pipe(), os.pipe()
        if (parent := os.fork()) == 0:
            ledger = ifrt_profiling.Ledger(ifrt.get_client("reference"), path="l")
            if os.fork() == 0:
                os.close(held[1]), os.write(done[1], b"."), os.read(held[0], 1), os._exit(0)
            {ending}, os._exit(0)
        os.waitpid(parent, 0), os.read(done[0], 1)
        ifrt_profiling.Ledger(ifrt.get_client("reference"), path="l").close()
    """)
    assert ifrt_profiling.load(tmp_path / "l").gaps.unclosed == (ending != "ledger.close()")


def test_a_forked_worker_is_told_that_its_parents_ledger_does_not_see_it(python):
    code = """
        import logging, os, sys, ifrt_profiling, ifrt_py as ifrt
        logging.basicConfig(stream=sys.stdout)
        ledger = ifrt_profiling.Ledger(path="l")
        if os.fork() == 0:
            ifrt.default_client(), ifrt.default_client(), os._exit(0)
        os.wait()
    """
    assert python(code, env={"IFRT_BACKEND": "reference"}).count("make its own after the fork") == 1


def test_a_descriptor_that_the_program_took_over_is_left_alone(client, tmp_path):
    exe = client.compile(ifrt.Program.from_jax(abs, 1))
    with (tmp_path / "own").open("w") as own:
        with Ledger(client, path=tmp_path / "l") as ledger:
            os.dup2(own.fileno(), number := ledger._writer.file._file._descriptor)
            exe(1)
        os.close(number)
    assert (tmp_path / "own").read_text() == ""
    assert len(ifrt_profiling.load(tmp_path / "l").records()) == 1


def test_a_streams_steps_reach_the_file_while_the_next_is_held_up(client, tmp_path):
    os.mkfifo(pipe := tmp_path / "ledger")  # so that reading waits for each line
    steps, go_on = [], threading.Event()

    def hold_the_tenth(*_):
        steps.append(1)
        if len(steps) == 10:
            go_on.wait(PATIENCE)

    sizes = {"slots": [1], "context": [64], "chunk": [8]}
    engine = serving.Engine(client, toy.WEIGHTS, toy.prefill, toy.step, toy.STATE, sizes=sizes)
    with (
        Ledger(client, path=pipe),
        pipe.open() as lines,
        engine,
        client.observe(len, on_request=hold_the_tenth),
        contextlib.ExitStack() as afterwards,
    ):
        afterwards.callback(go_on.set)
        stream, tokens = engine.generate([1], 30), 0
        while tokens < 8:
            (event,), _ = ledger_lines.read_lines([lines.readline()])
            tokens += getattr(event, "counters", {}).get("engine.tokens", 0)
        assert len(steps) == 10
        go_on.set()
        assert len(list(stream)) == 30
