"""Arrays, and pytrees of them, from anywhere to a device."""

import contextlib
import sys
from collections.abc import KeysView, Mapping
from typing import Any

import numpy as np

from ifrt_py.backend import Backend
from ifrt_py.backend.buffer_array import BufferArray
from ifrt_py.backend.memory import copy_to
from ifrt_py.core import arguments
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.payload import payload_type

_SCALAR_DTYPES = {bool: "bool", int: "int32", float: "float32", complex: "complex64"}


def put(backend: Backend, value: Any, where: Any, *, copy: bool = True) -> Any:
    """See `Client.put`. `where` may also be a pytree with one place for each part of `value`."""
    if value is None or hasattr(value, "shape"):
        return _put_array(backend, value, where, "value", copy)
    return _put_tree(backend, value, where, "value", copy)


def owned(backend: Backend, value: Any, label: str) -> Any:
    """`value`, if it is a live array of `backend`."""
    if not backend.owns(value):
        raise InvalidArgumentError(
            f"{label} should be an array of this client, got {type(value).__name__}; use client.put"
        )
    if value.is_deleted():
        raise InvalidArgumentError(f"{label} was deleted or donated")
    return value


def as_array(backend: Backend, value: Any, spec: ArraySpec | None = None) -> Any:
    """`value` as a live array of `backend` or a NumPy array.

    Error messages omit the subject; the caller adds the argument's name.
    """
    if type(value) is np.ndarray:
        return value
    arguments.check_usable(value)
    if arguments.is_typed_key(value):
        value = arguments.key_data(value, spec)
    if backend.owns(value) or is_placeholder(backend, value):
        return value
    if isinstance(value, BufferArray):
        raise InvalidArgumentError(
            f"belongs to another client, on {value.device!r}; copy it with client.put(array)"
        )
    return arguments.from_host(value, spec or "an array")


def is_placeholder(backend: Backend, value: Any) -> bool:
    """Whether `value` stands for an output that a backend with its own arrays failed to launch."""
    return isinstance(value, BufferArray) and value.backend is backend and not backend.owns(value)


def _put_tree(backend: Backend, value: Any, where: Any, label: str, copy: bool) -> Any:
    """Python's own containers need no JAX, which a backend for ONNX never imports."""

    def put_part(key: Any) -> Any:
        place = where[key] if has_places else where
        return _put_tree(backend, value[key], place, f"{label}[{key!r}]", copy)

    if type(value) not in (dict, list, tuple) and _is_jax_node(value):
        return _put_jax_tree(backend, value, where, label, copy)
    if not isinstance(value, Mapping | list | tuple):
        return None if value is None else _put_array(backend, value, where, label, copy)
    if (has_places := isinstance(where, Mapping | list | tuple)) and _keys(where) != _keys(value):
        raise InvalidArgumentError(
            f"put: {label} has the parts {list(_keys(value))}, and places were given for "
            f"{list(_keys(where))}; give one place for each part, or one for all"
        )
    if isinstance(value, Mapping):
        return {key: put_part(key) for key in value}
    return getattr(value, "_make", type(value))(map(put_part, range(len(value))))


def _keys(container: Any) -> KeysView[Any]:
    return dict.fromkeys(
        container if isinstance(container, Mapping) else range(len(container))
    ).keys()


def _is_jax_node(value: Any) -> bool:
    """Whether JAX takes `value` apart. No class can be registered before JAX is imported."""
    return "jax" in sys.modules and not sys.modules["jax"].tree_util.all_leaves([value])


def _put_jax_tree(backend: Backend, value: Any, where: Any, label: str, copy: bool) -> Any:
    import jax

    def put_part(outer: Any, place: Any, part: Any) -> Any:
        def put_leaf(inner: Any, leaf: Any) -> Any:
            return _put_tree(
                backend, leaf, place, label + jax.tree_util.keystr(outer + inner), copy
            )

        return jax.tree.map_with_path(put_leaf, part)

    return jax.tree.map_with_path(put_part, where, value)


def _holds_strings(backend: Backend) -> bool:
    return any(kind and kind.has_strings for kind in map(payload_type, backend.formats))


def _put_array(backend: Backend, value: Any, where: Any, label: str, copy: bool) -> Any:
    if type(value) in _SCALAR_DTYPES:
        narrow = arguments.held_as(value, np.dtype(_SCALAR_DTYPES[type(value)]))
        value = np.asarray(value) if narrow is None else narrow
    if isinstance(value, BufferArray) and not value.is_deleted() and not backend.owns(value):
        value = np.asarray(value)
    try:
        array = as_array(backend, value)
        if array.dtype.kind == "U" and _holds_strings(backend):
            array = array.astype(np.dtypes.StringDType())
        if array.dtype.char in "OSUMmgG" or array.dtype.fields or not array.dtype.isnative:
            raise InvalidArgumentError(
                f"has the dtype {array.dtype}; devices hold numbers and bools, in native byte order"
            )
    except InvalidArgumentError as problem:
        raise InvalidArgumentError(f"put: {label} {problem}") from problem.__cause__
    placed = None if copy else _in_place(backend, array, where)
    placed = copy_to(backend, array, where) if placed is None else placed
    if arguments.is_typed_key(value) and not isinstance(placed, BufferArray):
        import jax

        return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(value))
    return placed


def _in_place(backend: Backend, array: Any, where: Any) -> Any:
    """`array` as an executable would take it at `where`, or None if it has to be copied."""
    with contextlib.suppress(Exception):  # the copy will say what is wrong
        return backend.place(array, where) if backend.owns(array) else None
    return None
