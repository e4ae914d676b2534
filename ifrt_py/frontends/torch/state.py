"""What a module holds in Python, which its `forward` may change and a program cannot."""

import collections
import contextlib
import numbers
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

# How far to look from each submodule. An attribute may lead to all of an application's objects.
_DEPTH = 4
_CONTAINERS = (dict, list, set, collections.deque)


@contextlib.contextmanager
def restored(module: Any) -> Iterator[None]:
    """Puts back afterwards the attributes, containers and buffers that the module has now."""
    parts = [part for _, _, _, part in _walk(module)]
    containers = [(each, _entries(each)) for each in map(_container, parts) if each is not None]
    arrays = [(part, _copied(part)) for part in parts if _is_array(part)]
    try:
        yield
    finally:
        for container, entries in containers:
            now = _entries(container)
            if [(key, id(v)) for key, v in now] != [(key, id(v)) for key, v in entries]:
                _refill(container, entries)
        for array, values in arrays:
            # Only if it changed: to write would make a pending backward pass fail.
            if array.shape == values.shape and ((array != values) & (values == values)).any():
                with torch.inference_mode():
                    array[...] = values


def counters(module: Any) -> dict[str, str]:
    """The numbers that the module holds, and the lengths of its containers, by their paths."""
    return {
        path: repr(len(part) if isinstance(part, _CONTAINERS) else part)
        for path, _, _, part in _walk(module)
        if isinstance(part, (numbers.Number, *_CONTAINERS))
    }


def forbid_reading(module: Any, path: str) -> None:
    """Makes a call of the module fail if it does more with one of its `counters` than add to it."""
    for found, container, key, _ in _walk(module):
        if found == path:
            container[key] = _WriteOnly()
            return


class _WriteOnly:
    def __add__(self, other: Any) -> "_WriteOnly":
        return self if isinstance(other, numbers.Number) else self._refuse()

    __radd__ = __sub__ = __add__

    def append(self, value: Any) -> None:
        pass

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError("it is read")

    __bool__ = __eq__ = __hash__ = _refuse


def _walk(module: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each object that the module holds: its path, its container, its key in that, and itself."""
    waiting = collections.deque([("", None, None, module, 0)])
    seen = set()
    while waiting:
        path, outer, key, part, depth = waiting.popleft()
        container = _container(part)
        if container is not None and id(container) in seen:
            continue
        yield path.removeprefix("."), outer, key, part
        depth = 0 if isinstance(part, torch.nn.Module) else depth
        if container is not None and depth < _DEPTH:
            seen.add(id(container))
            for key, inner in () if isinstance(part, set) else _entries(container):
                if key == "_modules":  # whose entries are spelled as attributes
                    waiting += [(f"{path}.{n}", inner, n, m, 0) for n, m in inner.items()]
                step = f"[{key!r}]" if container is part else f".{key}"
                waiting.append((path + step, container, key, inner, depth + 1))


def _container(part: Any) -> Any:
    """The object itself, the dict of its attributes, or None."""
    if isinstance(part, _CONTAINERS):
        return part
    # Such as loggers, queues and threads, which others use meanwhile.
    is_pythons = type(part).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(part, torch.Tensor | type) or (
        is_pythons and type(part) is not types.SimpleNamespace
    ):
        return None
    return getattr(part, "__dict__", None)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _refill(container: Any, entries: list[tuple[Any, Any]]) -> None:
    if isinstance(container, dict):
        for key in container.keys() - dict(entries).keys():
            del container[key]
        for key, value in entries:
            container[key] = value
    else:
        container.clear()
        add = container.update if isinstance(container, set) else container.extend
        add(value for _, value in entries)


def _is_array(part: Any) -> bool:
    """Parameters are too large to copy, and a module that changes one is refused before it runs."""
    if type(part) is torch.Tensor:
        return bool(part.layout == torch.strided and not (part.is_meta or part.requires_grad))
    return type(part) is np.ndarray and part.dtype.kind in "biufc"


def _copied(array: Any) -> Any:
    return array.clone() if isinstance(array, torch.Tensor) else array.copy()
