"""Python imports this as it starts, in each process of a program that `ifrt record` runs.

It is installed at the top of site-packages, beside the `.pth` file that imports it. Unlike a
`sitecustomize`, such a file hides no other, and no launcher can hide it.

It imports nothing that Python has not loaded or built in, and nothing of ours before the program
imports a library that we record, or makes a web application. The program may have modules of any
name, variables to set, or forks to make.
"""

import _thread
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LEDGER, _FIRST, _TENANT = "IFRT_RECORD", "IFRT_RECORD_FIRST", "IFRT_RECORD_TENANT"
_WATCHED = ("jax", "torch", "onnxruntime", "ifrt_py", "ifrt_xla", "ifrt_profiling")
# The methods that make an application. A framework's import would be too early: the recording
# imports NumPy, which reads variables such as OMP_NUM_THREADS that the program may yet set.
_APPLICATIONS = {
    "starlette.applications": ("Starlette", "__init__"),
    "fastapi.applications": ("FastAPI", "__init__"),
    "flask.app": ("Flask", "__init__"),
    "django.core.handlers.base": ("BaseHandler", "load_middleware"),
}


class _Watcher:
    """An import hook that starts the recording once none of the watched modules is half made."""

    def __init__(self, run: "_Run") -> None:
        self._run = run
        self._importing: list[int] = []  # the thread of each import in progress

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "sitecustomize":  # Python looks for it once it has read every `.pth` file
            self._run.note_folders()
        if name not in _WATCHED and name not in _APPLICATIONS:
            return None
        later = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        later = later[later.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec is not None and hasattr(spec.loader, "path"):  # a loader for this module alone
            load = spec.loader.exec_module
            then = self._load if name in _WATCHED else self._load_framework
            spec.loader.exec_module = lambda module: then(load, module)
        return spec

    def _load(self, load: "Any", module: "Any") -> None:
        self._importing.append(thread := _thread.get_ident())
        try:
            load(module)
            if self._importing.count(thread) == 1:
                self._run.start()
        finally:
            self._importing.remove(thread)

    def _load_framework(self, load: "Any", module: "Any") -> None:
        load(module)
        class_name, method_name = _APPLICATIONS[module.__name__]
        owner = getattr(module, class_name, None)
        if (method := getattr(owner, method_name, None)) is not None:

            def starting(*args: "Any", **kwargs: "Any") -> "Any":
                self._run.start()
                return method(*args, **kwargs)

            setattr(owner, method_name, sys.modules["functools"].wraps(method)(starting))


class _Installed:
    """An import hook for what the recording itself imports, on this thread, in a `with` block.

    The program may have a `statistics.py` of its own. We must not run that, nor hide it.
    """

    def __init__(self, folders: list[str]) -> None:
        self._folders, self._thread = folders, _thread.get_ident()
        self._namesakes: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if path is not None or name in _WATCHED or self._thread != _thread.get_ident():
            return None
        find = sys.modules["_frozen_importlib_external"].PathFinder.find_spec
        ours, its = find(name, self._folders), find(name)
        if ours is None or its is None or ours.origin in (None, its.origin):
            return None
        self._namesakes.add(name)
        return ours

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *exception: object) -> None:
        # A new list, as an import on another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        for name in list(sys.modules):
            if name.partition(".")[0] in self._namesakes:
                del sys.modules[name]


class _Run:
    """What the recording needs to know of the process as it began."""

    def __init__(self) -> None:
        import time

        self.ledger, self._began = os.environ[_LEDGER], time.time()
        self.tenant_header = os.environ.get(_TENANT) or None
        os.environ[_FIRST] = self._first = os.environ.get(_FIRST) or str(os.getpid())
        self._errors, self._has_ended = _identity(2), False
        self._folders, self._has_all_folders = sys.path[:], False

    def note_folders(self) -> None:
        """Notes where libraries are installed, before the program's own folder joins the path."""
        if not self._has_all_folders:
            self._folders, self._has_all_folders = sys.path[:], True

    @property
    def is_first(self) -> bool:
        """Whether this is the program's first Python process, and not one that it started."""
        return self._first == str(os.getpid())

    def start(self) -> None:
        try:
            with _Installed(self._folders):
                from ifrt_cli import recording

                recording.start(self)
        except Exception as error:  # the program must run all the same
            self.say(f"not recording {sys.executable}: {type(error).__name__}: {error}")

    def say(self, text: str) -> None:
        """Writes to standard error, unless the program has put a file of its own there."""
        if self._errors is not None and _identity(2) == self._errors:
            try:  # noqa: SIM105 - see above on imports
                os.write(2, os.fsencode(f"ifrt: {text}\n"))
            except OSError:
                pass

    def say_how_to_report(self) -> None:
        if not self.is_first or self._has_ended:
            return
        self._has_ended = True
        if files := " ".join(map(_quoted, self._files())):
            self.say(f"to see where the time went, run: ifrt report {files} --html")
        else:
            self.say(
                "nothing was recorded, as the program ran nothing on JAX, PyTorch or ONNX Runtime"
            )

    def _files(self) -> list[str]:
        """Those that were written since it began: the ledger's name, with any numbers in it."""
        folder, name = os.path.split(self.ledger)
        try:
            with os.scandir(folder) as entries:
                ours = (e for e in entries if _without_numbers(e.name) == _without_numbers(name))
                return sorted(e.path for e in ours if e.stat().st_mtime >= self._began - 0.02)
        except OSError:
            return []


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _without_numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if not part.replace("-", "").isdecimal()]


def _quoted(path: str) -> str:
    is_plain = all(character.isalnum() or character in "/._-" for character in path)
    return path if is_plain else "'" + path.replace("'", "'\\''") + "'"


if _LEDGER in os.environ:
    _run = _Run()
    sys.meta_path.insert(0, _Watcher(_run))
    atexit.register(_run.say_how_to_report)
