"""What a caller may say about one compilation."""

import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TypeAlias

import attrs

from ifrt_py.core.compile_cache import CompileCache
from ifrt_py.core.device import Device
from ifrt_py.core.errors import InvalidArgumentError

Setting: TypeAlias = str | bool | int | float


def reaches_other_files(name: str) -> bool:
    """For XLA's options that name a file or a folder, which may hold code, or go on to LLVM."""
    return bool(re.fullmatch(r"xla_(\w+_)?(dump|file|dir|path|from|extra_options)(_\w+)?", name))


def _devices(devices: Iterable[Device] | Device | None) -> tuple[Device, ...] | None:
    if devices is None:
        return None
    chosen = tuple(devices) if isinstance(devices, Iterable) else (devices,)
    if not chosen or not all(isinstance(device, Device) for device in chosen):
        raise InvalidArgumentError(
            f"devices should be one or more items of client.devices, got {devices!r}"
        )
    if len(set(chosen)) < len(chosen):
        raise InvalidArgumentError(f"devices names a device twice: {chosen!r}")
    return chosen


def _compiler_options(options: Mapping[str, Setting] | None) -> Mapping[str, Setting]:
    if not isinstance(options, Mapping | None):
        raise InvalidArgumentError(
            f"compiler_options should be a mapping, got {type(options).__name__}"
        )
    for name, value in (options or {}).items():
        if not isinstance(name, str) or not isinstance(value, Setting):
            raise InvalidArgumentError(
                f"compiler option {name!r} should have a str for its name and a str, bool, int "
                f"or float for its value, got {value!r}"
            )
    return MappingProxyType(dict(options or {}))


def _cache(cache: CompileCache | None) -> CompileCache | None:
    if not isinstance(cache, CompileCache | None):
        raise InvalidArgumentError(
            f"cache should be a CompileCache, got {type(cache).__name__}; "
            "write ifrt.CompileCache(folder)"
        )
    return cache


@attrs.frozen
class CompileOptions:
    """Where and how to compile a program.

    Attributes:
        devices: The devices to run on. By default, the first that the program needs.
        compiler_options: Passed to the backend's compiler, such as XLA's `xla_*` options.
        cache: Where to look for the compiled code first, and to keep it.
    """

    devices: tuple[Device, ...] | None = attrs.field(default=None, converter=_devices)
    compiler_options: Mapping[str, Setting] = attrs.field(
        default=None, converter=_compiler_options, hash=False
    )
    cache: CompileCache | None = attrs.field(default=None, converter=_cache)
