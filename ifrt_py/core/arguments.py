"""The checks of one argument that `execute`, `put` and queues share.

Their errors are predicates, such as "should be float32[2]". `refusal` adds the subject.
"""

import math
import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from ifrt_py.core import dimensions
from ifrt_py.core.array import ArraySpec, HostArray, type_text
from ifrt_py.core.errors import Error, InvalidArgumentError

# For each type of Python number, the kinds of dtype that take it.
SCALAR_KINDS = {bool: "b", int: "iufc", float: "fc", complex: "c"}
# What JAX makes of the 64-bit dtypes while its x64 flag is off.
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


class OptionalInputs(dict[str, Any]):
    """Values for some of `Program.optional_inputs`, as the last of a list of flat arguments."""


def split_optional(
    named: Mapping[str, Any], optional: Container[str]
) -> tuple[dict[str, Any], OptionalInputs]:
    """The arguments whose names are not in `optional`, and those whose names are."""
    given = OptionalInputs({name: value for name, value in named.items() if name in optional})
    return {name: value for name, value in named.items() if name not in given}, given


def label(index: int, spec: ArraySpec) -> str:
    """How messages name an argument: `argument 2 (tokens['mask'])`."""
    return f"argument {index} ({spec.path})" if spec.path else f"argument {index}"


def refusal(name: str, index: int, spec: ArraySpec, predicate: object) -> InvalidArgumentError:
    """The error about an argument of the executable `name`."""
    return InvalidArgumentError(f"{name}: {label(index, spec)} {predicate}")


def in_order(program: str, names: Sequence[str], named: Mapping[str, Any]) -> list[Any]:
    """The values of `named`, which should have exactly the keys `names`."""
    unknown, missing = [n for n in named if n not in names], [n for n in names if n not in named]
    if unknown or missing:
        problem = f"takes no input {unknown[0]!r}" if unknown else f"needs the input {missing[0]!r}"
        listed = ", ".join(map(repr, names[:16])) + ", ..." * (len(names) > 16)
        raise InvalidArgumentError(f"{program} {problem}; give it {listed or 'none'}")
    return [named[name] for name in names]


def wrong_type(wanted: Any, array: Any, reshaping: str) -> InvalidArgumentError:
    """The error for an array of another type. `reshaping` is "" if its shape is right."""
    remedy = reshaping or f'convert it with .astype("{wanted.dtype}")'
    got = type_text(array.shape, array.dtype)
    return InvalidArgumentError(f"should be {wanted}, got {got}; {remedy}")


def copy_failure(kind: type[Error], value: Any, where: Any, cause: Exception) -> Error:
    """The whole error for an array that did not reach the device."""
    return kind(f"cannot put {type_text(value.shape, value.dtype)} on {where}: {cause}")


def check_usable(value: Any) -> None:
    """Refuses a deleted array, and the placeholder that JAX passes while it traces."""
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer):
        raise InvalidArgumentError(
            "is being traced; an executable cannot run under jax.jit, grad or vmap, "
            "so transform the function before Program.from_jax"
        )
    if hasattr(value, "is_deleted") and value.is_deleted():
        raise InvalidArgumentError(
            "was deleted, or donated to an earlier call; pass that call's output instead, "
            "or keep the array with non_donatable_input_indices"
        )


def check_kept(name: str, kept: frozenset[int], count: int) -> None:
    """Refuses `non_donatable_input_indices` that name no input."""
    if kept and max(kept) >= count:
        raise InvalidArgumentError(
            f"{name}: non_donatable_input_indices has {max(kept)}, and there are {count} inputs"
        )


def is_wide(value: Any) -> bool:
    """Whether `value` has a dtype that JAX would narrow while its x64 flag is off."""
    return str(getattr(value, "dtype", None)) in _NARROWED


def is_typed_key(value: Any) -> bool:
    """Whether `value` is a typed PRNG key of JAX's."""
    dtype = getattr(value, "dtype", None)
    return not isinstance(dtype, np.dtype | None) and str(dtype).startswith("key<")


def key_data(key: Any, spec: ArraySpec | None) -> Any:
    """The array behind a typed key, if its algorithm is the one that `spec` names."""
    random = sys.modules["jax"].random
    if spec is not None and str(random.key_impl(key)) != spec.key_impl:
        wanted = f"a {spec.key_impl} key" if spec.key_impl else str(spec)
        raise InvalidArgumentError(f"should be {wanted}, got a {random.key_impl(key)} key")
    return random.key_data(key)


def to_host(output: Any) -> HostArray:
    """An output as a NumPy array, which for a typed key is its data."""
    return np.asarray(key_data(output, None) if is_typed_key(output) else output)


def from_host(value: Any, wanted: object) -> HostArray:
    """Anything with `__array__` or DLPack, as a NumPy array."""
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise InvalidArgumentError(
            "has masked elements, and a program cannot see a mask; "
            "pass array.filled(value), and the mask as an argument of its own"
        )
    readers: list[Any] = [np.asarray] if hasattr(value, "__array__") else []
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        readers = [_from_torch]
    elif hasattr(value, "__dlpack__"):
        readers += [np.from_dlpack, _from_dlpack_with_jax]
    failure = None
    for read in readers:
        try:
            return read(value)  # type: ignore[no-any-return]
        except Exception as cause:
            failure = failure or cause
    if failure is not None:
        raise InvalidArgumentError(f"could not be read: {failure}") from failure
    got = "None" if value is None else f"a {type(value).__name__}; convert it with numpy.asarray"
    raise InvalidArgumentError(f"should be {wanted}, got {got}")


def is_scalar(value: Any, spec: ArraySpec) -> bool:
    """Whether `value` is a Python number, or a 32-bit scalar for a 64-bit input.

    The second is for inputs whose example was a Python number, whose width callers cannot see.
    A float on a device does not count, as `put` may have rounded it.
    """
    if type(value) in SCALAR_KINDS:
        return True
    if spec.shape or str(getattr(value, "dtype", "")) != _NARROWED.get(spec.dtype.name):
        return False
    return value.shape == () and (isinstance(value, np.generic) or spec.dtype.kind == "i")


def from_scalar(value: Any, spec: ArraySpec) -> HostArray:
    """A number as an array of the type `spec`, if it fits."""
    number = value
    if type(value) not in SCALAR_KINDS:
        check_usable(value)
        number = from_host(value, spec).item()
    if not dimensions.fits(spec, ()) or kind_of(spec.dtype) not in SCALAR_KINDS[type(number)]:
        raise InvalidArgumentError(f"should be {spec}, got a Python {type(number).__name__}")
    if (array := held_as(number, spec.dtype)) is None:
        problem = "a number outside its range"
        if type(number) is int and kind_of(spec.dtype) in "fc" and abs(number) < 2**1000:
            rounds = held_as(float(number), spec.dtype) is not None
            problem = (
                f"{number}, which it would round; pass a float to allow that" if rounds else problem
            )
        raise InvalidArgumentError(f"should be {spec}, got {problem}")
    return array


def held_as(number: complex, dtype: np.dtype[Any]) -> HostArray | None:
    """`number` in `dtype`, or None if that changes it by more than the rounding of a float."""
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(number, dtype)
    except (OverflowError, TypeError, ValueError):
        return None
    held = array.item()
    if isinstance(number, int) or kind_of(dtype) not in "fc":
        return array if held == number else None
    for given, kept in ((number.real, held.real), (number.imag, held.imag)):
        # The narrowest floats have no infinity, and turn large numbers into their largest.
        is_close = kept != 0 and (abs(kept - given) <= abs(given) / 2 or abs(given) < abs(kept) < 1)
        if not (
            kept == given
            or (given != given and kept != kept)
            or (is_close and math.isfinite(given))
        ):
            return None
    return array


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the dtype's kind, which the narrow types of ml_dtypes do not all have."""
    return dtype.kind if dtype.kind != "V" else "i" if "int" in dtype.name else "f"


def _from_torch(tensor: Any) -> HostArray:
    """On any device, with or without a gradient. PyTorch gives NumPy no bfloat16 or float8."""
    name, torch = str(tensor.dtype).removeprefix("torch."), sys.modules["torch"]
    if hasattr(np, name):
        return tensor.numpy(force=True)  # type: ignore[no-any-return]
    import ml_dtypes

    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.numpy(force=True).view(getattr(ml_dtypes, name))  # type: ignore[no-any-return]


def _from_dlpack_with_jax(value: Any) -> HostArray:
    """NumPy reads neither bfloat16 nor a GPU's memory through DLPack."""
    import jax

    with jax.enable_x64(True):
        return np.asarray(jax.dlpack.from_dlpack(value))
