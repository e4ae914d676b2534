"""Whatever happens to a ledger's path or disk, each record is in a file or in `unwritten`."""

import os
from types import SimpleNamespace

import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import keyed
from ifrt_profiling import Ledger
from ifrt_profiling.store import ledger_file, schema


@pytest.fixture
def write(client):
    exe = client.compile(ifrt.Program.from_jax(abs, 1))

    def write(ledger, *keys):
        for key in keys:
            exe.execute([1], keyed(key))
        ledger.flush()

    return write


def keys_in(*paths):
    return ifrt_profiling.load(*paths).keys()


@pytest.mark.parametrize("change", ["deleted", "moved", "moved and made anew", "truncated"])
def test_later_records_reach_the_path_after_its_file_is(client, write, tmp_path, change):
    path, old = tmp_path / "ledger.jsonl", tmp_path / "old"
    with Ledger(client, path=path) as ledger:
        write(ledger, 1, 2)
        if change == "deleted":
            path.unlink()
        elif change == "truncated":  # logrotate's copytruncate
            os.truncate(path, 0)
        else:
            path.rename(old)
        if change == "moved and made anew":
            path.touch()
        write(ledger, 3, 4)
    assert (keys_in(path), ledger.unwritten) == ([3, 4], 0)
    assert not old.exists() or keys_in(old) == [1, 2]


def test_records_are_counted_while_the_folder_is_gone(client, write, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    with Ledger(client, path=folder / "l") as ledger:
        (folder / "l").unlink(), folder.rmdir()
        write(ledger, 1, 2, 3)
        folder.mkdir()
        write(ledger, 4)
    assert (keys_in(folder / "l"), ledger.unwritten) == ([4], 3)


def test_a_link_stays_and_its_target_rotates(client, write, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (link := tmp_path / "link").symlink_to(disk / "l")
    with Ledger(client, path=link, max_bytes=1) as ledger:
        write(ledger, 1, 2, 3)
    assert (link.is_symlink(), keys_in(link), keys_in(*disk.iterdir())) == (True, [3], [1, 2, 3])


def test_a_relative_path_does_not_follow_the_working_directory(
    client, write, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with Ledger(client, path="l", max_bytes=1) as ledger:
        monkeypatch.chdir(tmp_path.parent)
        write(ledger, 1, 2)
    assert keys_in(*tmp_path.iterdir()) == [1, 2]


def test_a_partial_write_leaves_whole_lines_and_an_exact_count(python):
    code = """
        import resource, signal, ifrt_profiling, ifrt_py as ifrt
        client = ifrt.get_client()
        exe = client.compile(ifrt.Program.from_jax(abs, 1))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with ifrt_profiling.Ledger(client, path="ledger.jsonl") as ledger:
            for limit in (5000, resource.RLIM_INFINITY):
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
                for _ in range(100):
                    exe.execute([1])
                ledger.flush()
        stored = ifrt_profiling.load("ledger.jsonl")
        print(len(stored.records()), ledger.unwritten, stored.dropped)
    """
    stored, unwritten, damaged = map(int, python(code).split())
    assert (stored + unwritten, damaged) == (200, 0)
    assert 100 < stored < 200


def test_an_outcome_that_is_lost_counts_unless_a_record_of_its_request_did(client, write, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    with Ledger(client, path=folder / "l") as ledger:
        with ifrt.request("only its end is lost"):
            write(ledger, 1)
            folder.rename(tmp_path / "moved")
        ledger.flush()
        assert ledger.unwritten == 1
        with ifrt.request("all is lost"):
            write(ledger, 2, 3)
    assert ledger.unwritten == 3


RECORDS = [
    ifrt.ExecutionRecord(key, key, "f", 0, keyed(key).custom_options, 0, 0, 0, 0)
    for key in (1, 2, 3)
]


@pytest.fixture
def file(tmp_path):
    writer = schema.Writer(1, "host", 1)
    file = ledger_file.LedgerFile(tmp_path / "l", lambda: writer)
    file.append(RECORDS[:1])
    yield file
    file.close()


def closing_in_writes(monkeypatch, times, *, written):
    """Closes a ledger's descriptor in its next writes, when `written` of the bytes are through."""
    shares = iter([written] * times)

    def write(descriptor, data):
        if (share := next(shares, None)) is None:
            return os.write(descriptor, data)
        count = os.write(descriptor, data[: int(share * len(data))])
        os.close(descriptor)
        return count or os.write(descriptor, data)

    monkeypatch.setattr(ledger_file, "os", SimpleNamespace(**vars(os) | {"write": write}))


@pytest.mark.parametrize("written", [0, 0.75, 1])
def test_each_line_is_written_once_if_the_program_closes_the_descriptor_in_a_write(
    file, tmp_path, monkeypatch, written
):
    closing_in_writes(monkeypatch, 1, written=written)
    file.append(RECORDS[1:])
    stored = ifrt_profiling.load(tmp_path / "l")
    assert (file.lost, stored.keys(), stored.dropped) == (0, [1, 2, 3], 0)
    assert (tmp_path / "l").read_text().count("profiling_key") == 3


def test_a_write_that_the_program_closes_again_and_again_fails_and_is_counted(file, monkeypatch):
    closing_in_writes(monkeypatch, 100, written=0)
    with pytest.raises(OSError, match="Bad file descriptor"):
        file.append(RECORDS[1:])
    assert file.lost == 2
