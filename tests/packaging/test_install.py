"""Each way of installing gives a package that works outside the checkout.

`make test-long` takes the wheel, built from the sdist, and borrows this environment's dependencies.
`make test-install` takes every way, each in a clean environment.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
THOROUGH = bool(os.environ.get("IFRT_THOROUGH"))
NO_COMPILER = {"CC": "/absent/cc", "CXX": "/absent/c++"}
PACKAGES = [ROOT / "ifrt_py", *ROOT.glob("*/ifrt_*/")]

pytestmark = [pytest.mark.slow, pytest.mark.long]
thorough = pytest.mark.skipif(not THOROUGH, reason="make test-install runs this")

FACTS = """
import importlib.util, json, jax, ifrt_xla
from ifrt_profiling import report

with ifrt_profiling.trace(client) as trace:
    model.execute([tokens], options).wait()
report.write_html(trace, "report.html")
with ifrt_profiling.Ledger(client) as executed:
    model.execute([tokens]).wait()
print(json.dumps({
    "executions": ledger.request("req-42").executions,
    "sources": [op.source for op in trace.ops("req-43")],
    "estimated": executed.records()[0].estimated,
    "native": [bool(importlib.util.find_spec(f"{p}._native")) for p in ("ifrt_py", "ifrt_xla")],
    "include": ifrt_xla.include_dir(),
    "jax": jax.__version__,
}))
"""


def run(*command, cwd, **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("IFRT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Environment:
    """A virtual environment in `folder`, which is also where its commands run."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        run(python, "-m", "venv", *([] if THOROUGH else ["--without-pip"]), "env", cwd=folder)
        if not THOROUGH:
            # A path in a .pth file does not bring that folder's own editable installs along.
            (packages,) = folder.glob("env/lib/*/site-packages")
            (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, program, *arguments, **env):
        return run(self.folder / "env/bin" / program, *arguments, cwd=self.folder, **env)

    def install(self, *requirements, **env):
        alone = [] if THOROUGH else ["--no-deps", "--ignore-installed"]
        self.run("python", "-m", "pip", "install", "--no-compile", *alone, *requirements, **env)

    def check(self, *, native):
        """Runs the README's examples, and gives the version of jax that they ran on."""
        readme = (ROOT / "README.md").read_text(encoding="utf-8")
        examples = "".join(re.findall(r"^```python\n(.*?)^```", readme, re.S | re.M))
        facts = json.loads(self.run("python", "-c", examples + FACTS).splitlines()[-1])
        assert facts["executions"] == 1
        assert any("dot_general" in source for source in facts["sources"])
        assert (facts["native"], facts["estimated"]) == ([native, native], not native)
        header = Path(facts["include"], "ifrt_xla/options.h")
        assert header.is_file() and header.is_relative_to(self.folder.resolve())
        assert "req-43" in (self.folder / "report.html").read_text(encoding="utf-8")
        return facts["jax"]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


def wheel_of(sdist, python, folder):
    run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    return wheel_of(sdist, sys.executable, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_has_every_file_of_the_packages_and_no_other(wheel):
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and not {"__pycache__", "cpp"} & set(path.relative_to(package).parts)
    }
    expected |= {f"{package.name}/py.typed" for package in PACKAGES}
    expected |= {"_ifrt_record.py", "ifrt_record.pth"}  # which start `ifrt record` in a process
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    expected |= {
        f"{name}/_native{suffix}"
        for name in ("ifrt_py", "ifrt_xla", "ifrt_onnxruntime", "ifrt_profiling")
    }
    with zipfile.ZipFile(wheel) as opened:
        assert {name for name in opened.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_runs_the_readme_the_template_and_the_suite(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel)
    environment.check(native=True)
    environment.run("ifrt", "new-backend", "toy")
    assert len(list(tmp_path.glob("*toy*/pyproject.toml"))) == 1
    environment.install(f"{wheel}[testing]")
    said = environment.run("ifrt", "conformance", "cpu", "--quick", "--only", "delivery")
    assert "passed" in said


@thorough
@pytest.mark.parametrize("native", [True, False], ids=["compiler", "no compiler"])
def test_the_sdist_installs(sdist, tmp_path, native):
    environment = Environment(tmp_path)
    environment.install(sdist, **({} if native else NO_COMPILER))
    environment.check(native=native)


@thorough
def test_the_last_commit_installs_from_git(tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"git+{ROOT.as_uri()}")
    environment.check(native=True)


@thorough
def test_one_wheel_serves_each_jax_of_its_python(sdist, tmp_path):
    python = shutil.which(os.environ.get("IFRT_NEWER_PYTHON", "python3.12"))
    assert python, "this needs Python 3.12 or later: make test-install NEWER_PYTHON=python3.13"
    environment = Environment(tmp_path, python)
    wheel = wheel_of(sdist, tmp_path / "env/bin/python", tmp_path)
    for version in ("0.11.", "0.12."):
        environment.install(wheel, f"jax=={version}*")
        assert environment.check(native=True).startswith(version)
