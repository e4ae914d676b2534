"""A peer that breaks the rules harms only itself."""

import contextlib
import os
import signal
import stat
import struct
from unittest import mock

import numpy as np
import pytest

import ifrt_py as ifrt
import ifrt_remote
import onnx_models
from damage import crashing_damage
from ifrt_py.runtime.archive import Archive
from ifrt_remote import connection, messages, tensors
from ifrt_server.remote import handles, writer
from ifrt_server.remote.socket_file import listening_at
from remote_workers import Peer, inner_server

ROW = tensors.to_wire(np.ones((1, 3), "f4"))
GROW = "grow (int64[1] shape) => (float[N] y) { y = ConstantOfShape(shape) }"


@pytest.fixture
def peer(server):
    with contextlib.ExitStack() as peers:
        address = server.addresses["unix"]
        yield lambda **how: peers.enter_context(contextlib.closing(Peer.at(address, **how)))


def assert_it_serves(client):
    y, _ = ifrt_remote.served_model(client, "scale")(np.ones((1, 3), "f4"))
    assert np.asarray(y).tolist() == [[2, 2, 2]]


def test_one_connection_cannot_use_anothers_handles(peer):
    owner, other = peer(), peer()
    array, model = owner.ask(messages.Put, ROW).id, owner.ask(messages.Open, "scale").id
    other.numbers = iter(range(100, 200))
    own_model = other.ask(messages.Open, "scale").id
    attempts = [
        other.ask(messages.Fetch, array),
        other.ask(messages.Bind, own_model, [array], 0),
        other.ask(messages.Execute, *other.call(model, [ROW], [300, 301])),
        other.ask(messages.Execute, *other.call(own_model, [array], [302, 303])),
    ]
    assert [attempt.code for attempt in attempts] == ["NOT_FOUND"] * 4
    assert "left its handles" in peer(hello=False).ask(messages.Hello, (1, 1), b"guess").message
    assert owner.ask(messages.Fetch, array).tensor == ROW


def test_a_silent_peer_and_one_that_reads_nothing_stall_nobody(peer, client):
    peer(hello=False)
    peer().socket.sendall(struct.pack("<I", 2**30) + b"half of a frame")
    deaf = peer()
    large = deaf.ask(messages.Put, tensors.to_wire(np.ones(2**22))).id
    model = deaf.ask(messages.Open, "scale").id
    deaf.send(messages.Fetch, large)
    for number in range(100):
        deaf.send(messages.Execute, *deaf.call(model, [ROW], [10**6 + number, 10**7 + number]))
    assert_it_serves(client)
    with pytest.raises(ConnectionError):
        for _ in range(1000 * writer.MAX_QUESTIONS):
            deaf.send(messages.Fetch, large)
    assert_it_serves(client)


@pytest.mark.parametrize(
    ("hello", "data", "reason"),
    [
        (False, b"GET / HTTP/1.1\r\n\r\n", "larger than 4,096 bytes"),
        (True, struct.pack("<I", 2**31 + 1), "larger than 2,147,483,648 bytes"),
        (True, struct.pack("<I", 2) + b"\xc1\0", "malformed"),
    ],
)
def test_a_bad_frame_ends_its_connection_with_the_reason(peer, client, hello, data, reason):
    (bad := peer(hello=hello)).socket.sendall(data)
    assert reason in bad.read().message
    with pytest.raises(EOFError):
        bad.read()
    assert_it_serves(client)


def test_the_two_sides_agree_on_a_version_or_say_what_to_install(peer):
    assert peer(hello=False).ask(messages.Hello, (1, 99)).version == messages.VERSIONS[1]
    assert "install one release" in peer(hello=False).ask(messages.Hello, (98, 99)).message


@pytest.mark.parametrize("dtype", ["O", "object", "V8", ">f4", "i4,i4", "int8.view", "floating"])
def test_bytes_never_become_pointers_or_records(peer, dtype):
    tensor = tensors.Tensor(dtype, (1,), memoryview(b"12345678"))
    assert peer().ask(messages.Put, tensor).code == "INVALID_ARGUMENT"


@pytest.mark.long
def test_damaged_bytecode_is_an_error_even_if_it_crashes_its_reader(peer, client, python, tmp_path):
    saved = Archive.of(ifrt.Program.from_jax(lambda x: abs(x @ x.T), np.ones((2, 3), "f4")))
    bytecode = crashing_damage(saved.sections["program"], python, tmp_path).read_bytes()
    sealed = Archive(saved.header, {"program": bytecode}).to_bytes()
    answer = peer().ask(messages.Compile, memoryview(sealed), {})
    assert answer.code == "DATA_LOSS" and "crashes or hangs" in answer.message
    assert_it_serves(client)


def test_memory_and_handles_are_bounded_for_each_connection(serve, connect, monkeypatch):
    served = serve("--socket", "s", "--worker-memory", "0.01")
    (greedy, other), four_mebibytes = (connect(served), connect(served)), np.ones(2**20, "f4")
    held = [greedy.put(four_mebibytes) for _ in range(2)]
    with pytest.raises(ifrt.ResourceExhaustedError, match="--worker-memory"):
        greedy.put(four_mebibytes)
    other.put(four_mebibytes)
    held.pop().delete()
    greedy.put(four_mebibytes)

    grow = other.compile(onnx_models.program(GROW))
    results = [grow.execute([np.int64([2**20])]) for _ in range(4)]
    with pytest.raises(ifrt.ResourceExhaustedError, match="--worker-memory"):
        [result.wait() for result in results]

    monkeypatch.setattr(handles, "MAX_HANDLES", 3)
    with inner_server() as connect_inside, contextlib.closing(connect_inside()[0]) as own:
        answers = [own.ask(messages.Put, ROW) for _ in range(4)]
    assert [type(a) for a in answers[:3]] == [messages.Made] * 3 and "holds 3 " in answers[
        3
    ].message


def test_an_interrupted_put_leaves_nothing_on_the_server(serve, connect):
    served = serve("--socket", "s", "--worker-memory", "0.01")
    client, four_mebibytes = connect(served), np.ones(2**20, "f4")
    with mock.patch.object(connection, "queue") as queue:
        queue.SimpleQueue().get.side_effect = KeyboardInterrupt
        served.process.send_signal(signal.SIGSTOP)
        for _ in range(5):
            with contextlib.suppress(KeyboardInterrupt):
                client.put(four_mebibytes)
        served.process.send_signal(signal.SIGCONT)
    assert len([client.put(four_mebibytes) for _ in range(2)]) == 2


def test_the_socket_is_its_owners_alone_and_replaces_nothing_that_matters(tmp_path):
    def refusal(path):
        with pytest.raises(ifrt.Error) as caught, listening_at(path):
            pass
        return str(caught.value)

    (tmp_path / "notes").write_text("kept")
    with listening_at(path := tmp_path / "new/folder/s"):
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
        assert "another server is listening" in refusal(path)
        assert "is no socket" in refusal(tmp_path / "notes")
        assert "a short path" in refusal(tmp_path / ("s" * 120))
        path.parent.chmod(0o777)
        assert "chmod go-w" in refusal(path.with_name("other"))
        assert list(path.parent.iterdir()) == [path]
    assert not path.exists() and (tmp_path / "notes").read_text() == "kept"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused_even_if_the_mode_lets_it_in(serve, python):
    served = serve("--socket", "s")
    for path in (served.folder, served.folder / "s"):
        path.chmod(0o777)
    output = python(f"""
        import os, remote_workers
        from ifrt_remote import connection

        os.chdir({str(served.folder)!r})
        os.seteuid(12345)
        print(remote_workers.Peer.at("s", hello=False).read().message)
        try:
            connection.connect("s")
        except Exception as error:
            print(error)
        os.seteuid(0)
    """)
    assert "belongs to another user" in output and "is another user's" in output


def test_a_client_with_no_server_says_how_to_start_one(monkeypatch):
    monkeypatch.delenv("IFRT_ADDRESS", raising=False)
    with pytest.raises(ifrt.UnavailableError, match="set IFRT_ADDRESS"):
        ifrt.get_client("remote")
