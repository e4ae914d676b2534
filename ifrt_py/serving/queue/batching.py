"""Which waiting requests share an execution."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.core import checks, custom_calls
from ifrt_py.core.custom_options import PROFILING_KEY
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.buckets import open_program
from ifrt_py.serving.buckets.model import Model
from ifrt_py.serving.isolation.rows import Rows
from ifrt_py.serving.isolation.subject import Sizes, Subject, small_sizes
from ifrt_py.serving.queue.call import Call

OPEN_MAX_SIZE = 64

_BATCHES_OF_LOOKAHEAD = 8
_FOR_PROFILING = (PROFILING_KEY, "profile", "traceparent", "tracestate")


def _max_size(value: int | None) -> int | None:
    return None if value is None else checks.integer("max_size", value, 1)


def _max_delay(value: float) -> float:
    return checks.seconds("max_delay", value)


def _unchecked(value: bool) -> bool:
    return checks.flag("unchecked", value)


def _reads(names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (None,)
    if not all(isinstance(name, str) for name in listed):
        raise InvalidArgumentError(f"reads should be a list of option names, got {names!r}")
    return tuple(map(str, listed))


@attrs.frozen
class Batching:
    """Has a `Queue` merge waiting requests into one execution.

    It merges them only if the model is shown to treat rows independently. Otherwise each runs
    alone, and a warning names the op. Each member keeps its own options and record, with a share of
    the run time in proportion to its size. Requests are not merged if they differ in an argument
    that has no rows, or in an option which the program may read.

    Attributes:
        max_size: The most rows to merge. By default, as many as the model takes, or 64 if it
            takes any number.
        max_delay: While the device is busy, the seconds that a request waits for others before
            it is launched behind the running work. Nothing waits while the device is idle.
        dimension: The dimension of `Buckets` that counts rows. For a single executable, rows are
            the first axis of every input and output, unless an ONNX program has a dimension of
            this name.
        reads: The custom options that the program or its backend reads. By default none, or for a
            program with callbacks or kernels that can see options, all but those for profiling.
        unchecked: Takes your word that the rows are independent.
    """

    max_size: int | None = attrs.field(default=None, converter=_max_size)
    max_delay: float = attrs.field(default=0.01, converter=_max_delay)
    dimension: str = "batch"
    reads: tuple[str, ...] | None = attrs.field(default=None, converter=_reads, kw_only=True)
    unchecked: bool = attrs.field(default=False, converter=_unchecked, kw_only=True)


def filled_in(batching: Batching, served: LoadedExecutable | Model) -> Batching:
    """`batching` with what it leaves to a program of open dimensions filled in."""
    executable, sizes = (
        (served.sample, served.layout.sizes) if isinstance(served, Model) else (served, {})
    )
    if not open_program.is_open(executable):
        return batching
    rows = open_program.rows_of(executable, batching.dimension)
    is_bounded = sizes.get(rows, open_program.EVERY_SIZE) is not open_program.EVERY_SIZE
    most = batching.max_size or (None if is_bounded else OPEN_MAX_SIZE)
    return attrs.evolve(batching, dimension=rows, max_size=most)


def batched(model: Model, batching: Batching) -> Model:
    """`model` with requests laid end to end, once it is clear that they can be."""
    layout, rows, sample = model.layout, batching.dimension, model.sample
    if layout.sizes and rows not in layout.sizes:
        raise InvalidArgumentError(
            f"{sample.name} has no dimension named {rows!r}; "
            f"give Batching a dimension among {', '.join(map(repr, layout.sizes))}"
        )
    for role, specs, axes, allowed in (
        ("argument", sample.inputs, [p.shape if p else () for p in layout.inputs], (0, 1)),
        ("output", sample.outputs, layout.outputs, (1,)),
    ):
        for index, (spec, own) in enumerate(zip(specs, axes, strict=True)):
            if own.count(rows) not in allowed and layout.sizes:
                naming = open_program.naming(sample.program, rows) if layout.declared else None
                raise InvalidArgumentError(
                    f"{sample.name} cannot be batched: {role} {index} ({spec.path or spec}) "
                    f"should have one {rows} axis, as each request has its own part; "
                    + (naming or "compute it for each row, or leave batching out")
                )
    for spec in sample.program.inputs[: len(sample.bound_arrays)]:
        if rows in spec.shape:
            raise InvalidArgumentError(
                f"{sample.name} cannot be batched: the bound input {spec.path} ({spec}) fixes its "
                f"{rows}; pass it with each request"
            )
    if not layout.sizes:
        raise InvalidArgumentError(f"{sample.name} cannot be batched: it has no arguments")
    if (batching.max_size or 0) > (limit := layout.sizes[rows][-1]):
        raise InvalidArgumentError(
            f"max_size is {batching.max_size}, and {sample.name} takes at most {limit} rows"
        )
    return attrs.evolve(model, layout=attrs.evolve(layout, batch=rows))


def why_alone(model: Model, batching: Batching) -> str | None:
    """What keeps the rows of a `batched` model from being shown independent, if anything."""
    if batching.unchecked:
        return None
    layout, sample, rows = model.layout, model.sample, batching.dimension
    weights = dict(enumerate(sample.bound_arrays))
    padded = {n: own for n, own in layout.sizes.items() if own is not open_program.EVERY_SIZE}

    def execute(sizes: Sizes, args: list[Any]) -> Sequence[Any]:
        executable = model.executable(tuple(sizes[name] for name in padded))
        return executable.execute(args[len(weights) :]).wait()

    if model.subject is None:
        inputs = [*[None] * len(weights), *layout.inputs]
        program = sample.program
        subject = Subject(
            program, lambda _: program, execute, inputs, sample._shared.compilation.options
        )
    else:
        subject = attrs.evolve(model.subject, execute=execute)
    counts = padded.get(rows) or [batching.max_size or OPEN_MAX_SIZE]
    axes = [own.index(rows) for own in layout.outputs]
    base = small_sizes(padded)
    others = [
        {**base, name: size}
        for name, own in padded.items()
        for size in own
        if name != rows and size != base[name]
    ]
    return Rows(subject, rows, counts, axes, base).problem(weights, others)


def in_common(model: Model, batching: Batching | None) -> Callable[[Call], object]:
    """Gives what a request must have in common with the others of its batch."""
    if batching is None:
        return lambda call: None
    program, names, rows = model.sample.program, batching.reads, batching.dimension
    shared = [i for i, own in enumerate(model.layout.inputs) if not own or rows not in own.shape]
    reads_all = names is None and custom_calls.may_read_options(
        program.custom_calls, program.bytecode
    )

    def common(call: Call) -> object:
        options = call.request.custom_options
        if reads_all:
            read: Any = {k: repr(v) for k, v in options.items() if k not in _FOR_PROFILING}
        else:
            read = [repr(options.get(name)) for name in names or ()]
        return read, [_identity(call.item.args[index]) for index in shared]

    return common


def _identity(arg: Any) -> object:
    """Equal only for equal arguments. One on a device is not read, so it equals only itself."""
    if type(arg) is not np.ndarray:
        return id(arg)
    data = repr(arg.tolist()).encode() if arg.dtype.hasobject else arg.tobytes()
    return arg.shape, hashlib.sha256(data).digest()


def gather(
    head: Call, candidates: Iterator[Call], model: Model, batching: Batching
) -> tuple[list[Call], bool]:
    """`head` with the candidates that go well with it, and whether the batch is full.

    Padding costs as much as data, so no member makes the others wider: those of the first one's
    padded shape are merged, and smaller ones only take rows that would be padding anyway.
    """
    if head.alone:
        return [head], True
    layout, dimension = model.layout, batching.dimension
    limit = batching.max_size or layout.sizes[dimension][-1]
    shape = [(name, size) for name, size in head.item.padded.items() if name != dimension]
    never_padded = [name for name, _ in shape if layout.sizes[name] is open_program.EVERY_SIZE]
    members, smaller, rows = [head], [], head.item.sizes[dimension]

    def add(call: Call, room: int) -> None:
        nonlocal rows
        if rows + call.item.sizes[dimension] <= room:
            rows += call.item.sizes[dimension]
            members.append(call)

    for call in itertools.islice(candidates, _BATCHES_OF_LOOKAHEAD * limit):
        if rows >= limit:
            break
        margins = [size - call.item.padded[name] for name, size in shape]
        if call.alone or call.common != head.common or min(margins, default=0) < 0:
            continue
        if not any(margins):
            add(call, limit)
        elif all(call.item.sizes[name] == head.item.sizes[name] for name in never_padded):
            smaller.append(call)
    room = min(layout.round_up(dimension, rows), limit)
    for call in smaller:
        add(call, room)
    is_full = rows >= limit
    while len(members) > 1 and not model.takes([call.item for call in members]):
        members.pop()
        is_full = True
    return members, is_full
