"""What a caller may say about one execution."""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from ifrt_py.core import checks, native
from ifrt_py.core.custom_options import MAX_BYTES, MAX_ENTRIES, CustomOptions
from ifrt_py.core.errors import InvalidArgumentError


def _launch_id(value: int) -> int:
    return checks.integer("launch_id", value, -(2**31), 2**31 - 1)


def _stream_id(value: int) -> int:
    return checks.integer("execution_stream_id", value, -(2**63), 2**63 - 1)


def _indices(values: Iterable[int]) -> frozenset[int]:
    field = "non_donatable_input_indices"
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise InvalidArgumentError(
            f"{field} should be a collection of ints, got {type(values).__name__}"
        )
    return frozenset(checks.integer(f"each of {field}", value, 0, 2**31 - 1) for value in values)


def _fill_status(value: bool) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgumentError(f"fill_status should be a bool, got {type(value).__name__}")
    return bool(value)


def _custom_options(value: Mapping[str, object] | None) -> CustomOptions | None:
    return value if value is None or type(value) is CustomOptions else CustomOptions(value)


@native.struct
@attrs.frozen(weakref_slot=False)
class ExecuteOptions:
    """The options of one execution. Immutable, so one value can serve many calls and threads.

    Attributes:
        launch_id: The caller's own int32 label. It is recorded, and may repeat.
        non_donatable_input_indices: Inputs that stay valid although the program donates them.
        fill_status: Whether `ExecuteResult.status` is a future.
        execution_stream_id: Calls from one thread on one stream run in order on a device.
        custom_options: Metadata that the runtime carries, unread, to the backend and the records.
    """

    launch_id: int = attrs.field(default=0, converter=_launch_id)
    non_donatable_input_indices: frozenset[int] = attrs.field(default=(), converter=_indices)
    fill_status: bool = attrs.field(default=False, converter=_fill_status)
    execution_stream_id: int = attrs.field(default=0, converter=_stream_id)
    custom_options: CustomOptions | None = attrs.field(default=None, converter=_custom_options)


DEFAULT_OPTIONS = ExecuteOptions()

if (_extension := native.extension()) is not None:
    _extension.use_options(DEFAULT_OPTIONS, CustomOptions, MAX_ENTRIES, MAX_BYTES)


def checked_options(options: object) -> ExecuteOptions:
    """`options` itself, or the defaults for None."""
    if options is None:
        return DEFAULT_OPTIONS
    if isinstance(options, ExecuteOptions):
        return options
    raise InvalidArgumentError(
        f"options should be an ExecuteOptions, got {type(options).__name__}; "
        "write ExecuteOptions(custom_options={...})"
    )
