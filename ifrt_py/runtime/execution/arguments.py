"""Checks a call's arguments and puts them on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.backend import Backend, BaseExecutable
from ifrt_py.backend.memory import copy_to
from ifrt_py.core import arguments, conditions, dimensions, python_values
from ifrt_py.core.array import Array, ArraySpec
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.runtime.execution.transfer import as_array, is_placeholder

_RESHAPE = "reshape or pad it, or compile a program for this shape"


@attrs.frozen
class Arguments:
    """The inputs of `executable` that follow the `bound` ones, which callers count from 0."""

    backend: Backend
    executable: BaseExecutable
    bound: tuple[Array, ...] = ()
    specs: tuple[ArraySpec, ...] = attrs.field(init=False)
    donatable: tuple[int, ...] = attrs.field(init=False)
    bound_ids: frozenset[int] = attrs.field(init=False)
    _optional_specs: Mapping[str, ArraySpec] = attrs.field(init=False)

    @_optional_specs.default
    def _optional_by_name(self) -> Mapping[str, ArraySpec]:
        return {spec.path: spec for spec in self.executable.program.optional_inputs}

    @specs.default
    def _remaining_specs(self) -> tuple[ArraySpec, ...]:
        return self.executable.program.inputs[len(self.bound) :]

    @donatable.default
    def _remaining_donatable(self) -> tuple[int, ...]:
        skipped = len(self.bound)
        return tuple(i - skipped for i in self.executable.program.donated_inputs if i >= skipped)

    @bound_ids.default
    def _ids_of_bound(self) -> frozenset[int]:
        return frozenset(map(id, self.bound))

    def check(self, args: Any) -> list[Any]:
        """Each argument as a NumPy array or an array of the backend. Nothing is copied yet."""
        args, optional = self._split(args)
        for name in optional:  # whoever checks first may merge calls, and knows only `specs`
            raise InvalidArgumentError(
                f"{self._name}: {name!r} has a default, which only a direct call can replace; make "
                f"it an ordinary input with Program.from_onnx(..., dims={{{name!r}: "
                f"{self._optional_specs[name].shape}}})"
            )
        if type(args) not in (list, tuple):
            args = self._as_list(args)
        if len(args) != len(self.specs):
            raise self._wrong_count(len(args))
        return self.check_leading(args)

    def check_with_optional(self, args: Any) -> list[Any]:
        """The same. If optional inputs are given, a last array holds a dict of their copies."""
        args, optional = self._split(args)
        checked = self.check(args)
        if not optional:
            return checked
        specs, copies = [self._optional_specs[name] for name in optional], {}
        for spec, value in zip(specs, optional.values(), strict=True):
            try:
                copies[spec.path] = np.array(self._converted(spec, value), order="C")
            except InvalidArgumentError as problem:
                raise InvalidArgumentError(f"{self._name}: {spec.path} {problem}") from problem
        specs = [*self.executable.program.inputs, *specs]
        shapes = [array.shape for array in (*self.bound, *checked, *copies.values())]
        if found := dimensions.disagreement(specs, shapes):
            raise InvalidArgumentError(f"{self._name}: {specs[found[0]].path} {found[1]}")
        return [*checked, np.array(copies, object)]

    def check_leading(self, args: Sequence[Any]) -> list[Any]:
        """The same for the first few arguments."""
        accepts, skipped = self.executable.accepts, len(self.bound)
        checked = [
            value if accepts(skipped + index, value) else self._checked(index, value)
            for index, value in enumerate(args)
        ]
        if (signature := self.executable.program.signature).has_open_shapes:
            shapes = [array.shape for array in (*self.bound, *checked)]
            found = dimensions.disagreement(signature.inputs, shapes)
            if found := found or conditions.violation(signature.conditions, shapes, skipped):
                raise self._refusal(found[0] - skipped, found[1])
        return checked

    def on_device(self, checked: Sequence[Any]) -> list[Array]:
        """The checked arguments with the NumPy arrays copied to the device."""
        return [
            self._copy(len(self.bound) + index, value) if type(value) is np.ndarray else value
            for index, value in enumerate(checked)
        ]

    def donated(self, checked: Sequence[Any], kept: frozenset[int]) -> list[Array]:
        """The caller's arrays that this call gives up."""
        arguments.check_kept(self._name, kept, len(self.specs))
        given_up = [
            i for i in self.donatable if i not in kept and type(checked[i]) is not np.ndarray
        ]
        donors = {id(checked[index]): index for index in given_up}
        for index, value in enumerate(checked if donors else ()):
            donor = donors.get(id(value))
            if donor is not None and (donor != index or id(value) in self.bound_ids):
                other = "a bound argument" if donor == index else f"argument {index}"
                raise self._refusal(
                    donor,
                    f"is donated, and the same array is also {other}; pass a copy, "
                    "or list it in non_donatable_input_indices",
                )
        return [checked[index] for index in given_up]

    def complete(self, checked: Sequence[Any], kept: frozenset[int]) -> list[Array]:
        """All of the program's inputs on the device, with copies of those that must survive."""
        inputs = [*self.bound, *self.on_device(checked)]
        skipped = len(self.bound)
        for index in self.executable.program.donated_inputs:
            survives = index < skipped or index - skipped in kept
            if survives and not is_placeholder(self.backend, inputs[index]):
                inputs[index] = self._copy(index, inputs[index])
        return inputs

    def check_bound_alive(self) -> None:
        """Refuses the call if the owner of a bound array has deleted it."""
        for index, array in enumerate(self.bound):
            if array.is_deleted():
                label = arguments.label(index, self.executable.program.inputs[index])
                raise InvalidArgumentError(
                    f"{self._name}: bound {label} was deleted or donated after bind; "
                    "bind a new array"
                )

    @property
    def _name(self) -> str:
        return self.executable.program.name

    def _copy(self, input_index: int, value: Any) -> Array:
        where = self.executable.input_placement(input_index)
        return copy_to(self.backend, value, where)  # type: ignore[no-any-return]

    def _checked(self, index: int, value: Any) -> Any:
        try:
            array = self._converted(self.specs[index], value)
            if type(array) is np.ndarray or is_placeholder(self.backend, array):
                return array
            where = self.executable.input_placement(len(self.bound) + index)
            return self.backend.place(array, where)
        except InvalidArgumentError as problem:
            raise self._refusal(index, problem) from problem.__cause__

    def _converted(self, spec: ArraySpec, value: Any) -> Any:
        """An array of the type `spec`. The caller adds the argument's name to any error."""
        if spec.dtype.kind in "OT" and not self.backend.owns(value):
            value = python_values.as_array(value, spec)
        if arguments.is_scalar(value, spec):
            return arguments.from_scalar(value, spec)
        array = as_array(self.backend, value, spec)
        if not (fits := dimensions.fits(spec, array.shape)) or array.dtype != spec.dtype:
            raise arguments.wrong_type(spec, array, "" if fits else _RESHAPE)
        return array

    def _split(self, args: Any) -> tuple[Any, Mapping[str, Any]]:
        """The arguments less the optional inputs, and those by name."""
        if not self._optional_specs:
            return args, {}
        if isinstance(args, Mapping):
            return arguments.split_optional(args, self._optional_specs)
        if type(args) is list and args and type(args[-1]) is arguments.OptionalInputs:
            return args[:-1], args[-1]
        return args, {}

    def _as_list(self, args: Any) -> list[Any]:
        if isinstance(args, Mapping) and self.executable.program.signature.takes_names:
            return arguments.in_order(self._name, [spec.path for spec in self.specs], args)
        if not isinstance(args, Sequence) or isinstance(args, str | bytes | Mapping):
            raise InvalidArgumentError(
                f"{self._name}: args should be a list of arrays, got {type(args).__name__}; "
                "write execute([x]), or call the executable with pytrees"
            )
        return list(args)

    def _wrong_count(self, count: int) -> InvalidArgumentError:
        message = f"{self._name}: expected {len(self.specs)} arguments, got {count}"
        if self.bound:
            message += f" ({len(self.bound)} more are bound)"
        if count < len(self.specs):
            spec = self.specs[count]
            message += f"; the first missing is {arguments.label(count, spec)}, {spec}"
        return InvalidArgumentError(message)

    def _refusal(self, index: int, predicate: object) -> InvalidArgumentError:
        return arguments.refusal(self._name, index, self.specs[index], predicate)
