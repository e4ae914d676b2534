"""Settings of backends: declared, typed and strict, unlike custom options."""

import os
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, overload

from ifrt_py.backend import Backend, Option
from ifrt_py.backend.registry import backends, option_sources
from ifrt_py.backend.registry.option_sources import Unparsed
from ifrt_py.backend.registry.settings import Settings
from ifrt_py.core.compile_options import Setting
from ifrt_py.core.errors import InvalidArgumentError, NotFoundError
from ifrt_py.system.files import FilePath

_settings: dict[type[Backend], Settings] = {}
_lock = threading.RLock()


@overload
def set_options(backend: str, options: Mapping[str, Setting], /) -> None: ...
@overload
def set_options(options: Mapping[str, Mapping[str, Setting]], /) -> None: ...
def set_options(backend: Any, options: Any = None, /) -> None:
    """Sets options of one backend, or of several by a map from their names.

    The first error is raised and nothing is changed. Each execution sees all of a change or none.
    """
    wanted = _by_backend(backend, options)
    changes = [(settings, _checked(settings, values)) for settings, values in wanted]
    for settings, values in changes:  # before the lock, as showing a warning runs users' code
        _warn_if_too_late(settings, values)
    with _lock:
        for settings, values in changes:
            settings.update(values)


@overload
def get_options(backend: str, names: Iterable[str] | None = None, /) -> dict[str, Setting]: ...
@overload
def get_options(names: Mapping[str, Iterable[str] | None], /) -> dict[str, dict[str, Setting]]: ...
def get_options(backend: Any, names: Any = None, /) -> Any:
    """The values of the named options, or of all for None: of one backend, or of several."""
    wanted = list(_by_backend(backend, names))
    with _lock:
        found = [_values(settings, chosen) for settings, chosen in wanted]
    return dict(zip(backend, found, strict=True)) if isinstance(backend, Mapping) else found[0]


def describe_options(backend: str) -> tuple[Option, ...]:
    """A backend's options, with their types, defaults and help."""
    return tuple(backends.find(backend).options)


def load_options(path: FilePath) -> None:
    """Sets options from a TOML file with a table for each backend, all or nothing."""
    options = option_sources.from_file(path)
    try:
        set_options(options)
    except (InvalidArgumentError, NotFoundError) as error:
        raise type(error)(f"{path}: {error}") from None


def settings_of(backend: type[Backend]) -> Settings:
    """A backend's settings, which start from its defaults and `IFRT_OPTIONS`."""
    if backend not in _settings:
        settings = Settings(backend)
        settings.update(_from_environment(settings))
        _settings.setdefault(backend, settings)
    return _settings[backend]


def _from_environment(settings: Settings) -> dict[str, Setting]:
    try:
        options = option_sources.from_variable(os.environ.get("IFRT_OPTIONS", ""))
        own = options.pop(settings.backend.lower(), {})
        if options:  # listing the backends is slow
            for unknown in options.keys() - {name.lower() for name in backends.names()}:
                backends.find(unknown)  # raises, with the closest names
        return _checked(settings, own)
    except (InvalidArgumentError, NotFoundError) as error:
        raise type(error)(f"IFRT_OPTIONS: {error}") from None


def _by_backend(backend: Any, argument: Any) -> Iterable[tuple[Settings, Any]]:
    if isinstance(backend, Mapping) and argument is not None:
        raise InvalidArgumentError("pass a backend's name and its options, or one map of several")
    for name, value in backend.items() if isinstance(backend, Mapping) else [(backend, argument)]:
        yield settings_of(backends.find(name)), value


def _checked(settings: Settings, values: Any) -> dict[str, Setting]:
    if not isinstance(values, Mapping):
        raise InvalidArgumentError(
            f"the options of {settings.backend!r} should be a mapping from names to values, "
            f"got {values!r}"
        )
    checked = {}
    for name, value in values.items():
        option = settings.declaration(name)
        label = f"option {settings.backend}.{option.name}"
        if isinstance(value, Unparsed):
            checked[option.name] = option.parse(str(value), label)
        else:
            checked[option.name] = option.check(value, label)
    return checked


def _values(settings: Settings, names: Any) -> dict[str, Setting]:
    if names is None:
        return dict(settings.values)
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidArgumentError(f"expected a list of option names or None, got {names!r}")
    return {name: settings.values[settings.declaration(name).name] for name in names}


def _warn_if_too_late(settings: Settings, values: Mapping[str, Setting]) -> None:
    existing = {
        "client": (settings.clients, "clients that are open", "call get_client again"),
        "compile": (settings.executables, "executables that exist", "compile them again"),
    }
    for name, value in values.items():
        affected, who, remedy = existing.get(settings.declared[name].applies_to, ((), "", ""))
        if affected and value != settings.values[name]:
            warnings.warn(
                f"option {settings.backend}.{name} has no effect on {who}; {remedy}",
                RuntimeWarning,
                stacklevel=3,
            )
