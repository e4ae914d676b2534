"""The rules of the layout that import-linter cannot see."""

import ast
import importlib
import pickle
from pathlib import Path

import pytest

import ifrt_py as ifrt

ROOT = Path(__file__).parent.parent
SOURCES = [
    path for top in ("ifrt_py", "backends", "profiling") for path in (ROOT / top).rglob("*.py")
]
RELEASED = (ROOT / "tests/released_modules.txt").read_text().splitlines()
# ExecuteOptions(7, [1], True, 2, {"profiling_key": "k", "ids": [1, 2]}), from the first release.
PICKLED_OPTIONS = (
    b"ccopy_reg\n_reconstructor\n(cifrt_py.execute_options\nExecuteOptions\nc__builtin__\nobject\n"
    b"NtR(dVlaunch_id\nI7\nsVnon_donatable_input_indices\nc__builtin__\nfrozenset\n((lI1\natRs"
    b"Vfill_status\nI01\nsVexecution_stream_id\nI2\nsVcustom_options\ncifrt_py.option_map\n"
    b"CustomOptions\n((dVprofiling_key\nVk\nsVids\n(I1\nI2\ntstRsb."
)


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_module_touches_the_private_names_of_another():
    found = []
    for path in SOURCES:
        if path.name in ("jaxlib_api.py", "jax_internals.py"):  # their job is JAX's private names
            continue
        attributes = nodes(path, ast.Attribute)
        own = {a.attr for a in attributes if ast.unparse(a.value) in ("self", "cls")}
        own |= {node.name for node in nodes(path, ast.FunctionDef)}
        own |= {ast.unparse(node.target) for node in nodes(path, ast.AnnAssign)}
        own |= {"_asdict", "_field_defaults", "_fields", "_replace"}  # a named tuple's, and public
        names = [a.attr for a in attributes if a.attr not in own]
        names += [alias.name for node in nodes(path, ast.ImportFrom) for alias in node.names]
        found += [f"{path.relative_to(ROOT)}: {name}" for name in names if is_private(name)]
    assert found == []


def test_serving_takes_only_public_names_and_shared_helpers():
    imports = [
        n for path in (ROOT / "ifrt_py/serving").rglob("*.py") for n in nodes(path, ast.ImportFrom)
    ]
    ours = [n for n in imports if n.module.startswith("ifrt_py") and "serving" not in n.module]
    names = {alias.name for node in ours for alias in node.names}
    assert names - set(ifrt.__all__) == {
        *("Latch", "arguments", "checks", "custom_calls", "device_label", "HostArray"),
        *("can_cancel", "dimensions", "leading_pytrees", "python_values"),
        # What the isolation checks read programs with, and keep their verdicts in
        *("Graph", "Model", "Node", "Reference", "Tensor", "describe", "dtype_of", "stablehlo"),
        *("compile_options", "conditions", "remembered"),
        # What it tells observers
        *("HeldRequest", "as_one_request", "note_compile", "outcomes", "record_refusal", "warm_up"),
    }


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.split()[0])
def test_a_public_name_is_still_in_the_module_where_it_was_released(line):
    name, *members = line.split()
    module, (package, _, last) = importlib.import_module(name), name.rpartition(".")
    attribute = getattr(importlib.import_module(package), last)
    assert attribute is (ifrt.request if name == "ifrt_py.request" else module)
    assert all(getattr(attribute, member) is getattr(module, member) for member in members)
    homes = (ifrt, ifrt.backend, ifrt.serving)
    for member in members:
        assert any(getattr(module, member) is getattr(home, member, None) for home in homes)


def test_an_old_module_can_be_the_first_import(python):
    assert python("from ifrt_py.errors import Error; print(Error.__name__)") == "Error\n"


def test_options_and_programs_that_an_earlier_release_pickled_still_load():
    expected = ifrt.ExecuteOptions(7, [1], True, 2, {"profiling_key": "k", "ids": [1, 2]})
    assert pickle.loads(PICKLED_OPTIONS) == expected
    program = ifrt.Program.from_jax(abs, 1.0)
    older = pickle.dumps(program, 0).replace(b"program.program\n", b"program.storage\n")
    assert pickle.loads(older.replace(b"program.archive\n", b"archive\n")) == program


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_options_and_records_can_be_pickled_and_subclassed(protocol):
    record = ifrt.ExecutionRecord(1, 1, "f", 0, ifrt.CustomOptions({"a": 1}), 2, 3, 4, 5)
    for value in (record, ifrt.ExecuteOptions(custom_options={"a": 1})):
        assert pickle.loads(pickle.dumps(value, protocol)) == value
    subclass = type("Mine", (ifrt.ExecuteOptions,), {})
    assert type(subclass(custom_options={"a": 1})) is subclass
