"""The hook imports our code from inside the program's imports, and no module may run twice."""

import pytest

CODE = """
    import importlib, sys, types
    from ifrt_profiling.instrumenters.imports import ImportWatcher
    sys.path.insert(0, {folder!r})
    first, second = (sys.modules.setdefault(name, types.ModuleType(name)) for name in "AB")
    on_import = lambda name: print(name, importlib.import_module("needed").value)
    watcher = ImportWatcher(dict.fromkeys("AB", "mark"), on_import)
    {steps}
    import needed
    assert needed is sys.modules["needed"] and needed.value
"""


@pytest.mark.parametrize(
    "steps",
    [
        "first.mark = second.mark = 1; watcher.catch_up()",
        "watcher.catch_up(); first.mark = second.mark = 1",
    ],
)
def test_what_the_callback_imports_runs_once(python, tmp_path, steps):
    (tmp_path / "needed.py").write_text("import colorsys; print('ran'); value = 1")
    printed = python(CODE.format(folder=str(tmp_path), steps=steps))
    assert printed.splitlines() == ["ran", "A 1", "B 1"]
