"""One view of a single executable and of a set of buckets, for the code that serves either."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.core import arguments, conditions, python_values
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.buckets import open_program
from ifrt_py.serving.buckets.layout import Bucket, Item, Layout, Sizes
from ifrt_py.serving.isolation.proof import Proof
from ifrt_py.serving.isolation.subject import Subject
from ifrt_py.serving.padded import Padded, shape_at

# NumPy arguments of types that have passed before need no second look.
MAX_KNOWN_TYPES = 4096


@attrs.frozen(eq=False)
class Model:
    """An executable for each bucket, all bound to one set of weights.

    Attributes:
        layout: Which axes vary.
        sample: Any one of the executables, for checks, names and records.
        ready: Those that exist.
        make: Compiles and binds one that does not. None if `sample` takes every shape.
        subject: What the checks see of `Buckets`.
        proof: If what was shown about the padding holds only for some requests.
    """

    layout: Layout
    sample: LoadedExecutable
    ready: dict[Bucket, LoadedExecutable]
    make: Callable[[Bucket], LoadedExecutable] | None
    subject: Subject | None = None
    proof: Proof | None = None
    _specs: Sequence[ArraySpec] = attrs.field(init=False)
    _placeholders: Sequence[Any] = attrs.field(init=False)
    _known: dict[Hashable, tuple[Sizes, Sizes]] = attrs.field(init=False, factory=dict)

    @_specs.default
    def _inputs_of_sample(self) -> Sequence[ArraySpec]:
        return self.sample.inputs

    @_placeholders.default
    def _arrays_without_memory(self) -> Sequence[Any]:
        if self.make is None:
            return []
        return [np.broadcast_to(np.zeros((), spec.dtype), spec.shape) for spec in self._specs]

    @classmethod
    def of(cls, executable: LoadedExecutable, rows: str | None = None) -> "Model":
        """With `rows`, that names the first axis of all its arrays, unless they have names."""
        if open_program.is_open(executable):
            sizes = {} if rows is None else {rows: open_program.EVERY_SIZE}
            layout = open_program.layout_of(executable.program, executable.inputs, sizes)
            return cls(layout, executable, {}, None)
        inputs, outputs = executable.inputs, executable.outputs
        layout = Layout({}, [None] * len(inputs), [()] * len(outputs))
        counts = list(map(_rows, inputs))
        # The first argument may be one that all rows share.
        first = next(
            (own for own in map(_rows, outputs) if own and own in counts), next(iter(counts), ())
        )
        if rows is not None and first:
            layout = Layout(
                {rows: first},
                [
                    Padded((rows, *s.shape[1:]), s.dtype, "" if s.dtype.kind == "T" else 0)
                    if _rows(s) == first
                    else None
                    for s in inputs
                ],
                [[rows] if _rows(s) == first else [] for s in outputs],
            )
        only = tuple(sizes[0] for sizes in layout.sizes.values())
        return cls(layout, executable, {only: executable}, lambda _: executable)

    def executable(self, bucket: Bucket) -> LoadedExecutable:
        """The executable for `bucket`, compiled now if need be."""
        if self.make is None:
            return self.sample
        return self.ready.get(bucket) or self.ready.setdefault(bucket, self.make(bucket))

    def is_ready(self, bucket: Bucket) -> bool:
        """Whether `executable` would compile nothing."""
        return self.make is None or bucket in self.ready

    def takes(self, items: Sequence[Item]) -> bool:
        """Whether their batch meets what the program needs of its sizes."""
        program = self.sample.program
        if not program.conditions:
            return True
        sizes = dict(zip(self.layout.sizes, self.layout.bucket_of(items), strict=True))
        given = zip(self.layout.inputs, items[0].args, strict=True)
        shapes = [array.shape for array in self.sample.bound_arrays]
        shapes += [shape_at(declared, sizes) if declared else arg.shape for declared, arg in given]
        return conditions.violation(program.conditions, shapes) is None

    def admit(self, args: Sequence[Any] | Mapping[str, Any]) -> Item:
        """Checks a request and copies its host data, without waiting for any device."""
        item = self._copied(args)
        if self.proof is not None and not self.on_device(item):
            self.proof.guard(item.args, item.sizes, item.padded)
        return item

    def _copied(self, args: Sequence[Any] | Mapping[str, Any]) -> Item:
        if type(args) is not list or any(type(arg) is not np.ndarray for arg in args):
            return self._checked(args)
        types = tuple([(arg.shape, arg.dtype) for arg in args])
        if (known := self._known.get(types)) is not None:
            _ = self.sample.bound_arrays  # raises if it is deleted, or its client closed or forked
            return Item([arg.copy() for arg in args], *known)
        item = self._checked(args)
        is_plain = all(arg.dtype.kind not in "OU" for arg in args)  # others are converted
        if is_plain and len(self._known) < MAX_KNOWN_TYPES:
            self._known[types] = item.sizes, item.padded
        return item

    def on_device(self, item: Item) -> list[int]:
        """The arguments that must come to the host, to be padded or looked at."""
        guarded = self.proof.guarded if self.proof else ()
        return [
            index
            for index, declared in enumerate(self.layout.inputs)
            if (declared is not None or index in guarded)
            and type(item.args[index]) is not np.ndarray
        ]

    def fetch(self, item: Item) -> None:
        """Waits for those arguments, and brings them to the host."""
        for index in (indices := self.on_device(item)):
            try:
                item.args[index] = arguments.to_host(item.args[index])
            except Exception as cause:
                raise self._refusal(index, f"could not be read: {cause}") from cause
        if indices and self.proof is not None:
            self.proof.guard(item.args, item.sizes, item.padded)

    def _checked(self, args: Any) -> Item:
        sizes: Sizes = {}
        check = self._check_open if self.make is None else self._check_padded
        copies = [v.copy() if type(v) is np.ndarray else v for v in check(args, sizes)]
        padded = {name: self.layout.round_up(name, size) for name, size in sizes.items()}
        return Item(copies, sizes, padded)

    def _check_open(self, args: Any, sizes: Sizes) -> list[Any]:
        values = self.sample.check(args)
        for index, declared in enumerate(self.layout.inputs):
            if declared is not None:
                self._varying(index, values[index], declared, sizes)
        return values

    def _check_padded(self, args: Any, sizes: Sizes) -> list[Any]:
        if isinstance(args, Mapping) and self.sample.program.signature.takes_names:
            args = arguments.in_order(self.sample.name, [s.path for s in self._specs], args)
        if not isinstance(args, Sequence) or len(args) != len(self._specs) or type(args) is str:
            self.sample.check(args)  # raises
        values, shown = list(args), list(args)
        for index, declared in enumerate(self.layout.inputs):
            if declared is not None:
                values[index] = self._varying(index, values[index], declared, sizes)
            if declared is not None or _is_live_array(values[index], self._specs[index]):
                shown[index] = self._placeholders[index]
        for index, checked in enumerate(self.sample.check(shown)):
            if checked is not self._placeholders[index]:
                values[index] = checked
        return values

    def _varying(self, index: int, value: Any, declared: Padded, sizes: Sizes) -> Any:
        try:
            arguments.check_usable(value)
            if declared.dtype.kind == "T":
                value = python_values.as_array(value, self._specs[index])
            if arguments.is_typed_key(value):
                value = arguments.key_data(value, self._specs[index])
            array = value if hasattr(value, "is_deleted") else arguments.from_host(value, declared)
            fits = len(array.shape) == len(declared.shape) and all(
                isinstance(wanted, str) or wanted == size
                for wanted, size in zip(declared.shape, array.shape, strict=True)
            )
            if not fits or array.dtype != declared.dtype:
                raise arguments.wrong_type(declared, array, "" if fits else "reshape it")
            self.layout.measure(array.shape, declared, sizes)
        except InvalidArgumentError as problem:
            raise self._refusal(index, str(problem)) from problem.__cause__
        return array

    def _refusal(self, index: int, predicate: str) -> InvalidArgumentError:
        return arguments.refusal(self.sample.name, index, self._specs[index], predicate)


def _rows(spec: ArraySpec) -> tuple[int, ...]:
    """The size of the first axis, if there is one. That of a single key's data does not count."""
    return (spec.shape[:-1] if spec.key_impl else spec.shape)[:1]


def _is_live_array(value: Any, spec: ArraySpec) -> bool:
    """Whether it is a device array of the right type. Placing it may wait, so that comes later."""
    is_live = hasattr(value, "is_deleted") and not value.is_deleted()
    return is_live and (value.shape, value.dtype) == (spec.shape, spec.dtype)
