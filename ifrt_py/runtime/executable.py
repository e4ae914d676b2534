"""A compiled program that is ready to run."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from ifrt_py.core import native
from ifrt_py.core.ambient import with_ambient
from ifrt_py.core.array import Array, ArraySpec
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.custom_options import CustomOptions, common_options
from ifrt_py.core.device import Device
from ifrt_py.core.errors import FailedPreconditionError, InvalidArgumentError
from ifrt_py.core.execute_options import ExecuteOptions, checked_options
from ifrt_py.core.program import Program
from ifrt_py.core.pytrees import check_positional, pytrees_to_leaves, with_named
from ifrt_py.core.signature import signature_text
from ifrt_py.runtime.compilation import cache
from ifrt_py.runtime.compilation.compilation import Compilation
from ifrt_py.runtime.compilation.compiler import Built
from ifrt_py.runtime.compiles import note_compile
from ifrt_py.runtime.events import accounting
from ifrt_py.runtime.execution import fast_path
from ifrt_py.runtime.execution.binding import Binding
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.dispatcher import Dispatcher
from ifrt_py.runtime.execution.inbox import Unlaunched
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.variants import Variants
from ifrt_py.runtime.ids import next_id
from ifrt_py.runtime.own_request import record_refusal
from ifrt_py.runtime.request import Request
from ifrt_py.runtime.result import ExecuteResult, outputs_unless_failed
from ifrt_py.system import user_warnings
from ifrt_py.system.files import FilePath

_Part = TypeVar("_Part")


@attrs.define(eq=False)
class _Shared:
    """What an executable has in common with those that are bound from it."""

    client: ClientState
    compilation: Compilation
    info: ExecutableInfo
    sharers: "weakref.WeakSet[LoadedExecutable]" = attrs.Factory(weakref.WeakSet)
    deleted: bool = False


class LoadedExecutable:
    """A program compiled for some devices of a client. Made by `Client.compile` or `Client.load`.

    All methods are thread-safe.
    """

    __slots__ = (
        "__weakref__",
        "_binding",
        "_bound_inputs",
        "_bound_parameters",
        "_compilation",
        "_dispatcher",
        "_fast",
        "_flat_parameters",
        "_is_original",
        "_shared",
    )

    def __init__(
        self, shared: _Shared, binding: Binding, bound_parameters: int | None = None
    ) -> None:
        """`bound_parameters` is None for the executable that was compiled, and not bound."""
        self._is_original, bound_parameters = bound_parameters is None, bound_parameters or 0
        self._shared, variant = shared, binding.variant
        self._binding: Binding | None = binding
        self._compilation = variant.compilation
        signature = shared.compilation.program.signature
        self._bound_inputs, self._bound_parameters = len(binding.arrays), bound_parameters
        rest = signature.parameters[bound_parameters:]
        is_flat = all(each.is_leaf for each in rest) and "*" not in signature.parameter_names
        self._flat_parameters = len(rest) if is_flat else None
        arguments = binding.arguments()
        self._dispatcher: Dispatcher | None = Dispatcher(shared.client, variant.info, arguments)
        self._fast = fast_path.of(
            self._dispatcher, self._flat_parameters is not None, signature.result.unflattener()
        )
        shared.sharers.add(self)
        if shared.deleted:  # by another thread, while this one was binding
            self._release()

    @native.fast
    def execute(
        self, args: Sequence[Any] | Mapping[str, Any], options: ExecuteOptions | None = None
    ) -> ExecuteResult:
        """Launches the program on `args`, and returns before the work is done.

        `args` is the flat sequence of `inputs`: device arrays, NumPy arrays, anything with DLPack,
        or Python scalars. Host buffers are the caller's again as soon as this returns. A bad
        argument raises here, before anything is launched or donated. A failure of the execution
        itself is raised by the result's `wait`. An ONNX program also takes a dict of its inputs.
        """
        try:
            options = checked_options(options)
            return self._execute(args, options, with_ambient(options.custom_options), None)
        except Exception as error:
            self._record_refusal(options, error)
            raise

    @native.fast
    def __call__(
        self, /, *pytrees: Any, options: ExecuteOptions | None = None, **named: Any
    ) -> Any:
        """`execute` with the structure of the original function, in and out.

        It raises an execution's error if that is known already; otherwise using an output does.
        An ONNX program's arguments may be given by name.
        """
        is_flat = len(pytrees) == self._flat_parameters and not named
        try:
            args = pytrees if is_flat else self.flatten(*pytrees, **named)
        except Exception as error:
            self._record_refusal(options, error)
            raise
        return self.unflatten(outputs_unless_failed(self.execute(args, options)))

    def flatten(self, /, *pytrees: Any, **named: Any) -> list[Any]:
        """The arguments of the original function, as the flat list that `execute` takes."""
        program, skipped = self.program, self._bound_parameters
        check_positional(program, skipped + len(pytrees))
        given = with_named(program, skipped, pytrees, named) if named else pytrees
        return pytrees_to_leaves(program, skipped, given, whole=True)

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The flat outputs, in the structure that the original function returned."""
        return self.program.signature.result.unflatten(outputs)

    def bind(self, *leading_pytrees: Any, pack: bool | str = False) -> "LoadedExecutable":
        """An executable whose first arguments are these, placed and checked once.

        It shares this one's compiled code. Bound arguments are never donated, and its `inputs`
        are those that remain.

        With `pack`, the backend may lay all the bound weights out for its kernels, which changes
        results only by rounding. The first such call compiles again. `packed` says what it took.
        With `pack="bfloat16"` or `"int8"`, it may also round their products' factors to that.
        """
        bound = self._bind_quietly(*leading_pytrees, pack=pack)
        if pack and not bound.packed and (first := next(iter(bound.unpacked.items()), None)):
            user_warnings.warn(f"{self.name}: no weight was packed; of {first[0]}, {first[1]}")
        return bound

    def rebind(self, *bound_pytrees: Any) -> "LoadedExecutable":
        """An executable with these in place of all the bound arguments. This one is unchanged.

        They are packed if the old ones were, and nothing is compiled.
        """
        if len(bound_pytrees) != self._bound_parameters:
            raise InvalidArgumentError(
                f"{self.name}: {self._bound_parameters} arguments are bound, and "
                f"{len(bound_pytrees)} were given to replace them; pass what bind was given"
            )
        replace = self._bound().replaced
        return self._shared.client.call(self.name, self._bind, replace, 0, bound_pytrees)

    def execute_for(self, requests: Sequence[Request], args: Sequence[Any]) -> ExecuteResult:
        """`execute` on behalf of requests that have waited, such as the members of a batch.

        Each gets its own record, with its share of the run time, and the backend finds their
        options in `Launch.members`. The first request's typed options apply. A request can be a
        member of any number of executions; only its first counts a wait.
        """
        members = tuple(requests)
        for member in members or (None,):  # a plain loop is the quickest for one member
            if not isinstance(member, Request):
                raise InvalidArgumentError(f"{self.name}: requests should be one or more Requests")
        if self._bound_inputs:  # or it shows only at the launch, which gives the requests records
            self._usable().arguments.check_bound_alive()
        options, agreed = members[0].options, members[0].custom_options
        if len(members) > 1:
            agreed = common_options([member.custom_options for member in members])
        result = (fast := self._fast) and fast.execute_for(args, options, agreed, members)
        result = result or self._execute(args, options, agreed, members)
        for member in members:
            member.note_launched()
        return result

    def record_failure(self, request: Request, error: BaseException) -> None:
        """Gives observers the record of a request that will not be launched, and ends it."""
        client = self._shared.client
        if (inbox := client.inbox) is not None:  # no user's code runs here, so a lock may be held
            step = request.next_step()
            record = accounting.record_of_failure(self._shared.info, step, error)
            inbox.unlaunched.add(Unlaunched(next_id(), record, step))
            request.note_client_used(client, self.name)
            if request.ends_with(step):
                request.end(error)

    def check(self, args: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
        """Raises what `execute` would for `args`; else gives them as NumPy or device arrays."""
        return self._usable().arguments.check(args)

    @property
    def program(self) -> Program:
        """The program that it was compiled from."""
        return self._shared.compilation.program

    @property
    def name(self) -> str:
        """The program's name."""
        return self.program.name

    @property
    def fingerprint(self) -> str:
        """A hash of the program, the backend, and the options that shaped the compiled code."""
        return self._compilation.fingerprint

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        """The type of each argument of `execute`."""
        return self.program.inputs[self._bound_inputs :]

    @property
    def bound_arrays(self) -> tuple[Array, ...]:
        """The flat arguments that `bind` placed. Other executables can bind them with no copy."""
        return self._bound().arrays

    @property
    def packed(self) -> tuple[ArraySpec, ...]:
        """The bound inputs that the backend holds in a layout of its own. See `bind`."""
        return tuple(self.program.inputs[index] for index in self._bound().packed)

    @property
    def unpacked(self) -> dict[str, str]:
        """For each large weight that `bind` was asked to pack and did not: its path, and why."""
        inputs, reasons = self.program.inputs, self._bound().unpacked
        return {inputs[index].path or f"input {index}": why for index, why in reasons.items()}

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        """The type of each output."""
        return self.program.outputs

    @property
    def devices(self) -> tuple[Device, ...]:
        """Where it runs."""
        return self._shared.compilation.options.devices or ()

    @property
    def input_shardings(self) -> tuple[Any, ...]:
        """Where each argument belongs, as `Client.put` takes it: a sharding, or a device."""
        executable = self._bound().variants.plain.executable
        indices = range(self._bound_inputs, len(self.program.inputs))
        return tuple(map(executable.input_placement, indices))

    @property
    def output_shardings(self) -> tuple[Any, ...]:
        """Where each output will be."""
        executable = self._usable().executable
        return tuple(map(executable.output_placement, range(len(self.outputs))))

    @property
    def donatable_input_indices(self) -> tuple[int, ...]:
        """The arguments that a call deletes, unless it lists them as non-donatable."""
        return self._usable().arguments.donatable

    def cost_analysis(self) -> Mapping[str, float]:
        """The compiler's estimates, such as `flops`."""
        return self._bound().variants.plain.executable.cost_analysis()

    def memory_stats(self) -> Mapping[str, int]:
        """The bytes that an execution needs, such as `temp_size_in_bytes`."""
        return self._usable().executable.memory_stats()

    def save(self, path: FilePath) -> None:
        """Writes the program and its native code for `Client.load`, without bound arguments.

        Any code that `bind` has compiled for packed weights is written too.
        """
        self._shared.client.call(self.name, self._bound().variants.to_archive).write(path)

    def delete(self) -> None:
        """Lets go of a bound executable's arguments, or of an unbound one's code.

        The second also deletes all that were bound from it. Executions in flight finish.
        Later calls raise `FailedPreconditionError`.
        """
        self._release()
        if self._is_original:
            self._shared.deleted = True
            with contextlib.suppress(KeyError):  # iterating would fail beside a thread that binds
                while True:
                    self._shared.sharers.pop()._release()

    def is_deleted(self) -> bool:
        """Whether `delete` has been called on it, or on the executable that it was bound from."""
        return self._dispatcher is None

    def __repr__(self) -> str:
        state = "deleted" if self.is_deleted() else f"on {', '.join(self._shared.info.devices)}"
        return f"<LoadedExecutable {self.name}{signature_text(self.inputs, self.outputs)} {state}>"

    def _execute(
        self,
        args: Sequence[Any] | Mapping[str, Any],
        options: ExecuteOptions,
        custom_options: CustomOptions,
        batch: tuple[Request, ...] | None,
    ) -> ExecuteResult:
        """Any call, in Python. Every error about a call comes from here."""
        call, launch = self._shared.client.call, self._usable().launch
        return ExecuteResult(*call(self.name, launch, args, options, custom_options, batch))

    def _record_refusal(self, options: object, error: Exception) -> None:
        record_refusal(self._shared.client, self.name, options, error)

    def _warm_up(self) -> None:
        """Spares the first request the cost of a first run, where the backend can."""
        client, variant, began = self._shared.client, self._bound().variant, time.monotonic_ns()
        if variant.info.first_id is None and client.call(self.name, variant.executable.warm_up):
            variant.info.first_id = variant.info.first_id or 0
            note_compile("warm-up", self.name, began, client)

    def _compile_alike(self, program: Program) -> "LoadedExecutable":
        """`program` with this one's options and bound arguments, which it must take first too."""
        client = self._shared.client
        compilation = attrs.evolve(self._shared.compilation, program=program)
        binding = client.call(program.name, self._bound().for_code, Variants(client, compilation))
        shared = _Shared(client, compilation, binding.variant.info)
        return LoadedExecutable(shared, binding, self._bound_parameters)

    def _bind_quietly(self, *leading_pytrees: Any, pack: bool | str) -> "LoadedExecutable":
        extend = functools.partial(self._bound().extended, pack=pack)
        call, skipped = self._shared.client.call, self._bound_parameters
        return call(self.name, self._bind, extend, skipped, leading_pytrees)

    def _bind(
        self, bind: Callable[[Sequence[Any]], Binding], skipped: int, pytrees: Sequence[Any]
    ) -> "LoadedExecutable":
        check_positional(self.program, skipped + len(pytrees))
        leaves = pytrees_to_leaves(self.program, skipped, pytrees, whole=False)
        return LoadedExecutable(self._shared, bind(leaves), skipped + len(pytrees))

    def _release(self) -> None:
        self._dispatcher, self._fast, self._binding = None, None, None

    def _usable(self) -> Dispatcher:
        return self._unless_deleted(self._dispatcher)

    def _bound(self) -> Binding:
        return self._unless_deleted(self._binding)

    def _unless_deleted(self, part: _Part | None) -> _Part:
        self._shared.client.check_open(self.program.name)
        if part is None:
            raise FailedPreconditionError(
                f"{self.name}: the executable was deleted; compile or load it again"
            )
        return part


def loaded(client: ClientState, built: Built) -> LoadedExecutable:
    """The caller's hold on what a backend has compiled."""
    variants = Variants(client, built.compilation, built)
    shared = _Shared(client, built.compilation, variants.plain.info)
    return LoadedExecutable(shared, Binding(variants))


def remembered(options: object, key: Callable[[], str], answer: Callable[[], Any]) -> Any:
    """`answer`'s result, through the cache of these `CompileOptions`, if there is one."""
    folder = options.cache if isinstance(options, CompileOptions) else None
    return answer() if folder is None else cache.remembered(folder, key(), answer)
