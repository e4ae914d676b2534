"""Traces and compiles one function at each of its padded shapes."""

import contextlib
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from ifrt_py.core import checks
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.errors import CompileError, FailedPreconditionError, InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.compiles import note_compile
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.buckets import open_program
from ifrt_py.serving.buckets.layout import UNUSUAL, Bucket, Layout
from ifrt_py.serving.buckets.output_shapes import OutputShapes
from ifrt_py.serving.compiling import Compile, Progress, compile_in_background, compile_in_parallel
from ifrt_py.serving.padded import Padded, as_data, shape_at

MAX_BUCKETS = 1024
MAX_PARALLEL_COMPILES = 4
_REQUEST_PROGRAMS_KEPT = 16
_MOST_LISTED = 100_000  # with repeats
_NO_WAIT_NS = 100_000

# JAX keeps these for each thread, and a queue's thread may be the one that traces a shape.
_TRACING_FLAGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_threefry_partitionable",
)


class BucketCompiler:
    """The executables of one function, with no weights bound. Rebinding shares this."""

    def __init__(
        self,
        client: Client,
        fn: Callable[..., Any],
        examples: Sequence[Any],
        sizes: Mapping[str, Iterable[int]],
        donate_argnums: int | Iterable[int],
        options: CompileOptions | None,
    ) -> None:
        import jax

        self.client = client
        self.compiled: dict[Bucket, LoadedExecutable] = {}
        self._fn, self._options = fn, options
        self._donated = (
            tuple(donate_argnums) if isinstance(donate_argnums, Iterable) else donate_argnums
        )
        leaves, self._structure = jax.tree.flatten(tuple(examples))
        self._leaves = list(map(_without_data, leaves))
        self._programs: dict[Bucket, Program] = {}
        self._settings = {name: jax.config.values[name] for name in _TRACING_FLAGS}
        self._one_at_a_time, self._warming = threading.Lock(), threading.Lock()

        inputs = [leaf if isinstance(leaf, Padded) else None for leaf in leaves]
        self.sizes = _checked_sizes(sizes, inputs)
        self.buckets = list(itertools.product(*self.sizes.values()))
        self.outputs = OutputShapes(self.sizes)
        self._alone = functools.lru_cache(_REQUEST_PROGRAMS_KEPT)(self._trace_alone)
        specs = self.program(self.buckets[0]).inputs
        self.inputs = [
            as_data(leaf, spec) if leaf else None for leaf, spec in zip(inputs, specs, strict=True)
        ]

    def layout(self, moved: Collection[tuple[int, int]]) -> Layout:
        """`moved` is `Proof.moved`. Only the first call's counts."""
        if self.outputs.axes is None:
            self.outputs.settle(self.program, moved)
        return Layout(self.sizes, self.inputs, self.outputs.axes or ())

    def executable(self, sizes: Bucket) -> LoadedExecutable:
        """That of any sizes. It is kept only for a bucket."""
        if sizes in self.buckets:
            return self.compile(sizes)
        return self.client.compile(self.program(sizes), self._options)

    def compile(self, bucket: Bucket) -> LoadedExecutable:
        """The executable for `bucket`, which is compiled at most once."""
        if bucket not in self.compiled:
            began = time.monotonic_ns()
            with self._one_at_a_time:
                if bucket in self.compiled or time.monotonic_ns() - began > _NO_WAIT_NS:
                    note_compile("wait", "", began)
                if bucket not in self.compiled:
                    self.compiled[bucket] = self._compiled(bucket, self.program(bucket))
        return self.compiled[bucket]

    def compile_all(self, progress: Progress) -> None:
        """Traces on this thread, whose JAX settings apply, while others compile."""

        def trace(bucket: Bucket) -> Compile:
            return functools.partial(self._compiled, bucket, self.program(bucket))

        threads, take = min(MAX_PARALLEL_COMPILES, os.cpu_count() or 1), self.compiled.__setitem__
        compile_in_parallel(self.buckets, trace, take, progress, threads=threads, ahead=threads + 1)

    def _compiled(self, bucket: Bucket, program: Program) -> LoadedExecutable:
        if bucket in self.compiled:
            return self.compiled[bucket]
        executable = self.client.compile(program, self._options)
        with self._warming:  # each needs room for its inputs
            executable._warm_up()
        return executable

    def program(self, sizes: Bucket) -> Program:
        """The function at any sizes. Raises `CompileError` if it does not take them."""
        if sizes not in self._programs:
            if sizes not in self.buckets:
                return self._alone(sizes)
            program = self._trace(sizes, sharded=True)
            if self.outputs.axes is not None:  # on demand
                self._check_unchanged()
            self.outputs.note(sizes, program, is_bucket=True)
            self._programs[sizes] = program
        return self._programs[sizes]

    def _trace_alone(self, sizes: Bucket) -> Program:
        self.outputs.note(sizes, program := self._trace(sizes), is_bucket=False)
        return program

    def _check_unchanged(self) -> None:
        first = self._programs[self.buckets[0]]
        if self._trace(self.buckets[0], sharded=True).fingerprint != first.fingerprint:
            raise FailedPreconditionError(
                f"{first.name} no longer computes what it did when its buckets were made, so "
                "shapes would disagree; make new buckets, or take its weights as arguments and "
                "bind them"
            )

    def _trace(self, bucket: Bucket, *, sharded: bool = False) -> Program:
        """Without `sharded`, the sizes need not divide among devices."""
        import jax

        sizes = dict(zip(self.sizes, bucket, strict=True))
        try:
            examples = self._structure.unflatten(
                jax.ShapeDtypeStruct(
                    shape_at(leaf, sizes), leaf.dtype, sharding=leaf.sharding if sharded else None
                )
                if isinstance(leaf, Padded)
                else leaf
                for leaf in self._leaves
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"a Padded example is wrong: {error}") from error
        try:
            with contextlib.ExitStack() as stack:
                for name, value in self._settings.items():
                    stack.enter_context(getattr(jax, name.removeprefix("jax_"))(value))
                return Program.from_jax(self._fn, *examples, donate_argnums=self._donated)
        except CompileError as error:
            raise CompileError(f"{error} (in the bucket {sizes})") from error.__cause__


class OpenCompiler:
    """The same for a program of open dimensions, whose one executable takes every bucket."""

    def __init__(
        self,
        client: Client,
        program: Program,
        examples: Sequence[Any],
        sizes: Mapping[str, Iterable[int]],
        options: CompileOptions | None,
    ) -> None:
        if not isinstance(sizes, Mapping) or not sizes:
            raise InvalidArgumentError(f"sizes should list the sizes of dimensions, got {sizes!r}")
        self.client, self._program, self.sizes = client, program, _listed_sizes(sizes)
        self.compiled = self.buckets = list(itertools.product(*self.sizes.values()))
        for bucket in self.buckets:
            _check_conditions(program, dict(zip(self.sizes, bucket, strict=True)))
        # On another thread, so that the padding is checked meanwhile.
        self._compiling = compile_in_background(functools.partial(client.compile, program, options))
        leaves = self.compile(()).flatten(*examples) if examples else ()
        self._layout = open_program.layout_of(program, program.inputs, self.sizes, leaves)
        self.inputs = self._layout.inputs

    def layout(self, moved: Collection[tuple[int, int]]) -> Layout:
        axes = [
            [UNUSUAL if (index, axis) in moved else name for axis, name in enumerate(own)]
            for index, own in enumerate(self._layout.outputs)
        ]
        return attrs.evolve(self._layout, outputs=axes)

    def compile_all(self, progress: Progress) -> None:
        self._compiling.result()
        progress(len(self.buckets), len(self.buckets))

    def compile(self, bucket: Bucket) -> LoadedExecutable:
        return self._compiling.result()

    executable = compile

    def program(self, sizes: Bucket) -> Program:
        return self._program


def _check_conditions(program: Program, bucket: Mapping[Any, int]) -> None:
    shapes = [[bucket.get(size, size) for size in spec.shape] for spec in program.inputs]
    for condition in program.conditions:
        if not condition.holds(shapes):
            raise InvalidArgumentError(
                f"{program.name} was exported only for {condition}, which the bucket {bucket} is "
                "not; leave that size out"
            )


def _without_data(leaf: Any) -> Any:
    import jax

    if isinstance(leaf, Padded) or not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
        return leaf
    sharding, weak = getattr(leaf, "sharding", None), getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)


def _checked_sizes(
    sizes: Mapping[str, Iterable[int]], inputs: Sequence[Padded | None]
) -> dict[str, list[int]]:
    named = {size for leaf in inputs if leaf for size in leaf.shape if isinstance(size, str)}
    if not isinstance(sizes, Mapping) or not named or set(sizes) != named:
        raise InvalidArgumentError(
            f"sizes should list the sizes of each dimension that the Padded examples name "
            f"({', '.join(sorted(named)) or 'there is none'}), got {sizes!r}"
        )
    return _listed_sizes(sizes)


def _listed_sizes(sizes: Mapping[str, Iterable[int]]) -> dict[str, list[int]]:
    checked = {}
    for name, given in sizes.items():
        each = given if isinstance(given, Iterable) else [given]
        if len(listed := list(itertools.islice(each, _MOST_LISTED + 1))) > _MOST_LISTED:
            raise _too_many(f"over {_MOST_LISTED}")
        checked[name] = sorted({checks.integer(f"each size of {name}", s, 1) for s in listed})
        if not checked[name]:
            raise InvalidArgumentError(f"sizes[{name!r}] is empty; give at least one size")
    if (count := math.prod(map(len, checked.values()))) > MAX_BUCKETS:
        raise _too_many(count)
    return checked


def _too_many(count: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the sizes make {count} buckets and the limit is {MAX_BUCKETS}; "
        "use fewer, such as powers of two"
    )
