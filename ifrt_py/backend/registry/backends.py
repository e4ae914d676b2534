"""Finds backends by name. None is imported until it is asked for."""

import contextlib
import functools
import inspect
import logging
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from ifrt_py.backend import Backend, Option
from ifrt_py.core.errors import InvalidArgumentError, UnavailableError, not_found

BACKENDS_GROUP = "ifrt_py.backends"
# A finder is a function that gives backends whose names are not known until run time.
FINDERS_GROUP = "ifrt_py.backend_finders"

_BackendClass = TypeVar("_BackendClass", bound=type[Backend])

_registered: dict[str, type[Backend]] = {}
_lock = threading.Lock()


def register_backend(backend: _BackendClass) -> _BackendClass:
    """Makes `backend` available to `get_client` under its `name`. Also a class decorator."""
    _check_contract(backend)
    installed = [point for point in _entry_points(BACKENDS_GROUP) if point.name == backend.name]
    if not all(map(_is_being_defined, installed)):
        find(backend.name)
    with _lock:
        other = _registered.setdefault(backend.name, backend)
    if other is not backend:
        raise _name_taken(backend.name, [_qualified(other), _qualified(backend)])
    return backend


def find(name: str) -> type[Backend]:
    """The backend called `name`, in any letter case."""
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a backend's name is a str, got {type(name).__name__}")
    for spelling in dict.fromkeys([name, name.strip().lower()]):
        backend = _registered.get(spelling) or _load(spelling) or _found().get(spelling)
        if backend is not None:
            with _lock:
                return _registered.setdefault(spelling, backend)
    raise not_found("backend", name, names())


def names() -> list[str]:
    """The names of all backends, usable or not."""
    return sorted({*_registered, *(p.name for p in _entry_points(BACKENDS_GROUP)), *_found()})


def _entry_points(group: str) -> Sequence[Any]:
    changes = []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            changes.append((folder, Path(folder).stat().st_mtime_ns))
    return list(_scan(tuple(changes)).select(group=group))


@functools.lru_cache(maxsize=1)
def _scan(last_changes: object) -> Any:
    """Reads a file of each installed package, so it is repeated only after an install."""
    from importlib import metadata

    return metadata.entry_points()


def _is_being_defined(point: Any) -> bool:
    """Whether its module is half imported, as it is when a decorator registers its class."""
    module, name = sys.modules.get(point.module), (point.attr or "__name__").partition(".")[0]
    return module is not None and not hasattr(module, name)


def _load(name: str) -> type[Backend] | None:
    points = {point.value: point for point in _entry_points(BACKENDS_GROUP) if point.name == name}
    if len(points) > 1:
        raise _name_taken(name, sorted(points))
    for target, point in points.items():
        try:
            backend: type[Backend] = point.load()
        except (Exception, SystemExit) as error:
            raise UnavailableError(
                f"backend {name!r} ({target}) failed to import: {type(error).__name__}: {error}"
            ) from error
        _check_contract(backend)
        if backend.name != name:
            raise InvalidArgumentError(
                f"the entry point {name!r} leads to a backend named {backend.name!r}; rename one"
            )
        return backend
    return None


@functools.cache
def _found() -> dict[str, type[Backend]]:
    """Threads may each get classes of their own here. `find` keeps the first of each name."""
    found: dict[str, type[Backend]] = {}
    for point in _entry_points(FINDERS_GROUP):
        try:
            found |= {backend.name: backend for backend in point.load()()}
        except Exception as error:
            logging.getLogger("ifrt_py").warning("finder %s failed: %r", point.value, error)
    return found


def _check_contract(backend: Any) -> None:
    if not inspect.isclass(backend) or not issubclass(backend, Backend):
        raise InvalidArgumentError(f"expected a subclass of backend.Backend, got {backend!r}")
    missing = [f"the method {method}" for method in sorted(backend.__abstractmethods__)]
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name:
        missing.append("a name")
    if missing:
        raise InvalidArgumentError(f"backend {_qualified(backend)} lacks {' and '.join(missing)}")
    if isinstance(backend.formats, str) or not backend.formats:
        raise InvalidArgumentError(f"backend {name!r}: formats should be a tuple, like ('onnx',)")
    options = backend.options
    if not isinstance(options, Sequence) or not all(isinstance(o, Option) for o in options):
        raise InvalidArgumentError(f"backend {name!r}: options should be a tuple of backend.Option")
    if len({option.name for option in options}) < len(options):
        raise InvalidArgumentError(f"backend {name!r} declares an option twice")


def _qualified(backend: type[Backend]) -> str:
    return f"{backend.__module__}:{backend.__qualname__}"


def _name_taken(name: str, claimants: Sequence[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"two backends are named {name!r}: {' and '.join(claimants)}; rename or uninstall one"
    )
