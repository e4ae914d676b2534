"""Registering backends, and setting their options."""

import threading
import warnings

import pytest

import ifrt_py as ifrt
from ifrt_py import backend
from own_backends import X, compiled, toy

pytestmark = pytest.mark.usefixtures("own_registry")


def test_registration_names_what_is_missing_or_taken():
    with pytest.raises(ifrt.InvalidArgumentError, match="lacks the method compile and a name"):
        ifrt.register_backend(type("Empty", (backend.Backend,), {}))
    for name in (toy(), "cpu"):
        with pytest.raises(ifrt.InvalidArgumentError, match=f"two backends are named '{name}'"):
            toy(name=name)


def test_options_are_set_and_read_by_name_or_by_map():
    a, b = toy(), toy()
    ifrt.set_options(a, {"low": 1})
    ifrt.set_options({a: {"share": 1}, b: {"verbose": True}})
    assert ifrt.get_options(a, ["low", "share"]) == {"low": 1, "share": 1.0}
    everything = {"verbose": True, "low": 0, "high": 0, "level": "O1", "share": 0.5}
    assert ifrt.get_options({a: ["low"], b: None}) == {a: {"low": 1}, b: everything}


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"verbos": True}, ifrt.NotFoundError, "did you mean 'verbose'"),
        ({"verbose": 1}, ifrt.InvalidArgumentError, "should be of type bool"),
        ({"low": True}, ifrt.InvalidArgumentError, "should be of type int"),
        ({"low": -1}, ifrt.InvalidArgumentError, "should be from 0"),
        ({"level": "O9"}, ifrt.InvalidArgumentError, "one of 'O1', 'O2'"),
    ],
)
def test_the_first_error_is_raised_and_nothing_changes(values, error, message):
    a, b = toy(), toy()
    with pytest.raises(error, match=message):
        ifrt.set_options({a: {"high": 5}, b: values, "no such backend": {}})
    assert ifrt.get_options(a, ["high"]) == {"high": 0}


def test_an_execution_sees_the_set_of_options_from_its_launch():
    entered, changed, seen = threading.Event(), threading.Event(), []

    def run(args, launch):
        seen.append(launch.option("low"))
        entered.set()
        changed.wait(60)
        seen.append(launch.option("high"))
        return args

    name = toy(run)
    exe = compiled(name)[1]
    result = exe.execute([X])
    entered.wait(60)
    ifrt.set_options(name, {"low": 1, "high": 1})
    changed.set()
    result.wait()
    exe.execute([X]).wait()
    assert seen == [0, 0, 1, 1]


def test_only_a_well_typed_per_call_override_counts():
    seen = []
    name = toy(
        lambda args, launch: seen.append((launch.option("verbose"), launch.option("low"))) or args
    )
    exe = compiled(name)[1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in (True, "yes", "yes"):
            with ifrt.custom_options({f"{name}.verbose": value, f"{name}.low": 9}):
                exe.execute([X]).wait()
    assert seen == [(True, 0), (False, 0), (False, 0)]
    assert len(caught) == 1


def test_an_option_that_comes_too_late_says_so_and_a_compile_option_enters_the_fingerprint():
    name = toy()
    client, exe = compiled(name)
    with pytest.warns(RuntimeWarning, match="share has no effect on clients that are open"):
        ifrt.set_options(name, {"share": 0.9})
    assert client.compile(exe.program).fingerprint == exe.fingerprint
    with pytest.warns(RuntimeWarning, match="level has no effect on executables that exist"):
        ifrt.set_options(name, {"level": "O2"})
    assert client.compile(exe.program).fingerprint != exe.fingerprint


def test_the_environment_gives_pairs_or_a_file(monkeypatch, tmp_path):
    a, b, c = toy(), toy(), toy()
    monkeypatch.setenv("IFRT_OPTIONS", f"{a}.verbose=ON, {a.upper()}.level=o2;{b}.low=x")
    assert ifrt.get_options(a, ["verbose", "level"]) == {"verbose": True, "level": "O2"}
    with pytest.raises(ifrt.InvalidArgumentError, match=f"IFRT_OPTIONS: option {b}.low should be"):
        ifrt.get_client(b)
    path = tmp_path / "options.toml"
    path.write_bytes(f"\ufeff[{c.upper()}]\r\nLow = 3\r\n".encode())
    monkeypatch.setenv("IFRT_OPTIONS", str(path))
    assert ifrt.get_options(c, ["low"]) == {"low": 3}


def test_a_bad_options_file_is_named(tmp_path):
    path = tmp_path / "options.toml"
    for text, message in [
        ("[cpu", "not valid TOML"),
        ("a = 1", "outside any table"),
        ("[cpu]\na = 1", "no option"),
    ]:
        path.write_text(text)
        with pytest.raises(ifrt.Error, match=f"options.toml.*{message}"):
            ifrt.load_options(path)
