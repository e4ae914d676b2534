"""Finds the device and the shapes of a call's tensors, and runs none of the program's code."""

import collections
from collections.abc import Iterable
from typing import Any

import torch

from ifrt_py import extend
from ifrt_py.extend.library import CPU, KNOWN_SHAPES, Place, shared_shapes

_MAX_DEPTH, _MAX_ITEMS = 3, 64  # of the containers in which it looks
_PLAIN = (torch.Tensor, torch.nn.Parameter)  # a subclass would see that we read its shape
_has_function_mode = torch._C._is_torch_function_mode_enabled


def describe(arguments: Iterable[Any]) -> tuple[Place, extend.Shapes]:
    """The device is that of the first tensor that is not on the CPU."""
    if _has_function_mode():  # which would see that too
        with torch._C.DisableTorchFunction():
            return describe(arguments)
    shapes: list[tuple[int, ...]] = []
    place = _look_at(arguments, shapes, _MAX_DEPTH)
    return place or CPU, KNOWN_SHAPES.get(found := tuple(shapes)) or shared_shapes(found)


def _look_at(values: Iterable[Any], shapes: list[tuple[int, ...]], depth: int) -> Place | None:
    place = None
    for value in values:
        if type(value) in _PLAIN:
            shapes.append(() if value.is_nested else value.shape)
            if place is None and not value.is_cpu:
                device = value.device
                place = "gpu" if device.type == "cuda" else device.type, device.index or 0
        elif depth and value is not None and (items := _items_of(value)):
            inner = _look_at(items, shapes, depth - 1)
            place = place or inner
    return place


def _items_of(value: Any) -> list[Any]:
    """Through the built-in types' own methods, as another mapping may load what it is asked for."""
    kind = type(value)
    if issubclass(kind, collections.UserDict):  # as a tokenizer's result is
        kind = type(value := vars(value).get("data"))
    for container in (dict, list, tuple):
        if issubclass(kind, container) and container.__len__(value) <= _MAX_ITEMS:
            return list(dict.values(value) if container is dict else container.__iter__(value))
    return []
