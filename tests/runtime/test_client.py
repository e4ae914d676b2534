import os
import threading

import numpy as np
import pytest

import ifrt_py as ifrt
from gates import MATRIX, Gate


def test_an_unknown_backend_gets_the_closest_name():
    with pytest.raises(ifrt.NotFoundError, match="no backend named 'cpuu'; did you mean 'cpu'"):
        ifrt.get_client("cpuu")


def test_the_environment_chooses_the_default(monkeypatch):
    monkeypatch.setenv("IFRT_BACKEND", " Reference ")
    assert ifrt.get_client().name == "reference"


def test_an_absent_gpu_is_an_error_with_the_install_line():
    statuses = {status.name: status for status in ifrt.list_backends()}
    assert statuses["cpu"] == ifrt.BackendStatus("cpu", available=True)
    if statuses["gpu"].available:
        pytest.skip("this machine has a GPU")
    with pytest.raises(
        ifrt.UnavailableError, match=r"no gpu device: .*pip install .*cuda13"
    ) as caught:
        ifrt.get_client("gpu")
    assert statuses["gpu"].reason == str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_count": 0}, "device_count should be an int from 1"),
        ({"device_count": "4"}, "device_count should be an int from 1"),
        ({"devices": 4}, "takes device_count.*'devices'"),
    ],
)
def test_a_bad_creation_option_is_named(options, message):
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        ifrt.get_client("cpu", **options)


def test_compile_refuses_what_it_cannot_use(client):
    program = ifrt.Program.from_jax(abs, MATRIX)
    other = ifrt.get_client("cpu", device_count=2)
    cases = {
        "expected a Program, got builtin": lambda: client.compile(abs),
        "expected CompileOptions": lambda: client.compile(program, {}),
        "another client": lambda: client.compile(program, ifrt.CompileOptions(other.devices[0])),
        "for 1 devices, and the options name 2": lambda: other.compile(
            program, ifrt.CompileOptions(other.devices)
        ),
        "items of client.devices": lambda: ifrt.CompileOptions([0]),
        "compiler option 'a'": lambda: ifrt.CompileOptions(compiler_options={"a": None}),
    }
    for message, call in cases.items():
        with pytest.raises(ifrt.InvalidArgumentError, match=message):
            call()
    with pytest.raises(ifrt.CompileError, match="xla_no_such_option"):
        client.compile(program, ifrt.CompileOptions(compiler_options={"xla_no_such_option": 1}))


def test_close_finishes_what_is_in_flight_and_then_refuses(client):
    gate = Gate(client)
    pure = client.compile(ifrt.Program.from_jax(abs, MATRIX))
    result = gate.hold("k", stream=3)
    closing = threading.Thread(target=client.close)
    closing.start()
    closing.join(0.05)
    assert closing.is_alive()
    gate.open("k")
    closing.join()
    np.testing.assert_array_equal(result.wait(0)[0], MATRIX)
    for call in (
        lambda: pure.execute([MATRIX]),
        lambda: client.put(MATRIX),
        lambda: client.compile(pure.program),
    ):
        with pytest.raises(ifrt.FailedPreconditionError, match="the client is closed"):
            call()


@pytest.mark.parametrize("first", ["", "import toy.inner"])
@pytest.mark.parametrize("target", ["toy:Toy", "toy.inner:Toy"])
def test_a_backend_may_be_both_registered_and_installed(python, tmp_path, first, target):
    files = {
        "toy/__init__.py": "from toy.inner import Toy",
        "toy/inner.py": "import ifrt_py as ifrt\n@ifrt.register_backend\n"
        "class Toy(ifrt.backend.Backend):\n name = 'toy'\n def compile(self, *_): pass",
        "toy-1.dist-info/METADATA": "Name: toy\nVersion: 1",
        "toy-1.dist-info/entry_points.txt": f"[ifrt_py.backends]\ntoy = {target}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert python(f"{first}\nimport ifrt_py\nprint(ifrt_py.get_client('toy').name)") == "toy\n"


def test_a_backend_that_is_installed_later_is_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ifrt.NotFoundError):
        ifrt.get_client("late")
    (info := tmp_path / "late-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: late\nVersion: 1")
    (info / "entry_points.txt").write_text("[ifrt_py.backends]\nlate = absent_module:Late")
    os.utime(tmp_path, (1, 1))  # a file system's clock may not have moved on yet
    with pytest.raises(ifrt.UnavailableError, match="absent_module"):
        ifrt.get_client("late")


def test_a_name_is_taken_by_an_entry_point_inside_an_imported_module(python, tmp_path):
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1")
    (info / "entry_points.txt").write_text("[ifrt_py.backends]\ntoy = __main__:Outer.Toy")
    code = """
        import pytest, ifrt_py as ifrt
        class Outer:
            class Toy(ifrt.backend.Backend):
                name, compile = "toy", None
        with pytest.raises(ifrt.InvalidArgumentError, match="two backends are named 'toy'"):
            ifrt.register_backend(type("Other", (Outer.Toy,), {}))
        print(ifrt.get_client("toy").name)
    """
    assert python(code) == "toy\n"


def test_options_for_the_cpu_are_not_refused_by_an_absent_gpu(monkeypatch):
    monkeypatch.delenv("IFRT_BACKEND", raising=False)
    if ifrt.get_client().name != "cpu":
        pytest.skip("this machine has an accelerator")
    with ifrt.get_client(device_count=2) as client:
        assert (client.name, len(client.devices)) == ("cpu", 2)
    with pytest.raises(ifrt.InvalidArgumentError, match="backend 'cpu' takes device_count"):
        ifrt.get_client(device_cuont=2)
