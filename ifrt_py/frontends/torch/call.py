"""Examples and their open dimensions, in the one order in which PyTorch's exporter pairs them."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ifrt_py.core.errors import InvalidArgumentError


class Call(NamedTuple):
    """A call of `forward`, with all in the order of its parameters.

    Attributes:
        names: See `Signature.parameter_names`.
        axes: For each tensor, what `dynamic_shapes` says of its axes.
        flags: The bools that were given by name, which are no inputs of the program.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    names: tuple[str, ...]
    axes: list[dict[int, Any]]
    flags: dict[str, bool]


def call_of(
    torch: Any, module: Any, examples: Sequence[Any], named: Mapping[str, Any], dynamic_shapes: Any
) -> Call:
    """The examples are copied: the exporter would take a tensor given twice for one input."""
    subject, signature = type(module).__name__, inspect.signature(module.forward)
    flags = {name: value for name, value in named.items() if type(value) is bool}
    try:
        signature.bind(*examples, **named)
        bound = signature.bind(*examples, **{n: v for n, v in named.items() if n not in flags})
    except TypeError as error:
        raise InvalidArgumentError(
            f"{subject}: the examples do not fit its forward: {error}"
        ) from None
    for name, example in bound.arguments.items():
        bound.arguments[name] = _copied(torch, f"{subject}: the example for {name}", example)
    names = (f"{n}_{i}" if p.kind is p.VAR_POSITIONAL else n for n, p, i in _places(signature))
    in_order = itertools.islice(names, len(bound.args))
    by_name = ["*", *bound.kwargs] if bound.kwargs else []
    arguments: Any = bound.arguments
    if isinstance(dynamic_shapes, list | tuple):
        arguments = type(dynamic_shapes)(arguments.values())
    axes: list[dict[int, Any]] = []
    shapes = _aligned(subject, dynamic_shapes, arguments, axes)
    shapes = None if dynamic_shapes is None else shapes
    return Call(bound.args, bound.kwargs, shapes, (*in_order, *by_name), axes, flags)


def _places(signature: inspect.Signature) -> Any:
    for name, parameter in signature.parameters.items():
        for index in itertools.count() if parameter.kind is parameter.VAR_POSITIONAL else [0]:
            yield name, parameter, index


def _copied(torch: Any, subject: str, example: Any) -> Any:
    if isinstance(example, Mapping):
        return {key: _copied(torch, subject, part) for key, part in example.items()}
    if isinstance(example, list | tuple):
        return _like(example, [_copied(torch, subject, part) for part in example])
    if not isinstance(example, torch.Tensor | None):
        raise InvalidArgumentError(
            f"{subject} should be tensors, got {type(example).__name__}; "
            "use torch.as_tensor, or fix the value in a module that calls this one"
        )
    return None if example is None else example.detach().clone()


def _aligned(subject: str, shapes: Any, example: Any, axes: list[dict[int, Any]]) -> Any:
    """`shapes` with the structure and the order of `example`. It adds to `axes`."""
    if isinstance(example, Mapping):
        if not isinstance(shapes or {}, Mapping) or set(shapes or ()) - set(example):
            raise InvalidArgumentError(
                f"{subject}: dynamic_shapes should have keys among {list(example)}, got {shapes!r}"
            )
        return {k: _aligned(subject, (shapes or {}).get(k), example[k], axes) for k in example}
    if isinstance(example, list | tuple):
        shapes = [None] * len(example) if shapes is None else shapes
        if not isinstance(shapes, list | tuple) or len(shapes) != len(example):
            raise InvalidArgumentError(
                f"{subject}: dynamic_shapes should have {len(example)} parts, got {shapes!r}"
            )
        pairs = zip(shapes, example, strict=True)
        return _like(example, [_aligned(subject, own, part, axes) for own, part in pairs])
    if example is not None:
        axes.append(dict(shapes) if isinstance(shapes, Mapping) else dict(enumerate(shapes or ())))
    return shapes


def _like(sequence: Any, parts: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(parts)
