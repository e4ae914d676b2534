"""The leader's backend: XLA, with every step that involves other processes told to them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from ifrt_py import Array, Client, CompileOptions, InvalidArgumentError, Program, UnimplementedError
from ifrt_py.backend import BaseExecutable, Launch
from ifrt_xla import order
from ifrt_xla.backend import XlaBackend
from ifrt_xla.distributed import messages
from ifrt_xla.distributed.leader import Leader

_UNKNOWN = (
    "is an array that the followers do not have; "
    "make it with the leader's put, or pass it to both lead and follow"
)


class LeaderBackend(XlaBackend):
    """See `Job.lead`."""

    name = "leader"

    def __init__(self, like: Client, leader: Leader) -> None:
        self._like: Any = like
        self._leader = leader
        self._sharding_text = functools.lru_cache(4096)(messages.sharding_to_json)
        super().__init__()
        self._until_closed = contextlib.ExitStack()
        self._until_closed.enter_context(order.using(None))  # it puts the work in one order

    def connect(self) -> Any:
        return self._like.devices[0].client

    def adopt(self, jitted: Any, client: Client | None) -> None:
        """The followers would know nothing of what JAX compiles."""

    def close(self) -> None:
        with self._until_closed:
            self._leader.stop()

    def compile(self, program: Program, options: CompileOptions) -> BaseExecutable:
        devices, leader = options.devices or (), self._leader
        here = [device.process_index == self.process_index for device in devices]
        if all(here):
            return super().compile(program, options)
        if not any(here):
            raise InvalidArgumentError(f"{program.name} needs at least one of the leader's devices")
        shared, number = leader.number_of(program), leader.new_number()
        if shared is None and program.host_callbacks:
            raise InvalidArgumentError(
                f"{program.name} has host callbacks, which cannot be sent; "
                "trace it in every process, and pass it to both lead and follow"
            )
        fields = {
            "do": "compile",
            "number": number,
            "shared": shared,
            "devices": [device.id for device in devices],
            "compiler_options": dict(options.compiler_options),
        }
        # First, as some platforms' compilers work together across processes.
        leader.do((fields, self.lower(program).to_bytes() if shared is None else b""), lambda: None)
        executable = leader.name(_LedExecutable(super().compile(program, options), leader), number)
        leader.wait_until_compiled(number)
        return executable

    def deserialize(
        self, native: bytes, program: Program, options: CompileOptions
    ) -> BaseExecutable:
        raise UnimplementedError("followers compile for themselves")

    def put(self, value: Any, where: Any) -> Array:
        sharding, leader = self.as_sharding(where), self._leader
        spread = self.owns(value) and not value.is_fully_addressable
        if sharding.is_fully_addressable and (not spread or value.is_fully_replicated):
            return super().put(np.asarray(value) if spread else value, sharding)
        leader.check()
        self.placement(value.shape, value.dtype, sharding)  # refuses before anyone is told
        number = leader.new_number()
        fields = {"number": number, "sharding": self._sharding_text(sharding, value.ndim)}
        if not spread:
            host = np.asarray(value)
            fields |= {"do": "put", "dtype": host.dtype.name, "shape": host.shape}
            placed = super().put(host, sharding)
            leader.tell_later((fields, host.tobytes()))
            return leader.name(placed, number)
        if (source := leader.number_of(value)) is None:
            raise InvalidArgumentError(f"put: value {_UNKNOWN}")
        if sharding.device_set != value.sharding.device_set:
            raise UnimplementedError(
                "an array on several hosts can move only among its own devices"
            )
        move = functools.partial(super().put, value, sharding)
        return leader.name(
            leader.do(({**fields, "do": "move", "source": source}, b""), move), number
        )

    def place(self, array: Any, where: Any) -> Array:
        placed: Any = super().place(array, where)
        if not placed.is_fully_addressable and self._leader.number_of(placed) is None:
            raise InvalidArgumentError(_UNKNOWN)
        return placed  # type: ignore[no-any-return]

    def assemble(self, shards: Sequence[Any], sharding: Any, shape: Sequence[int] | None) -> Array:
        raise UnimplementedError("the leader lacks its followers' shards; assemble before lead")


class _LedExecutable(BaseExecutable):
    """An executable that followers launch too, in the same order."""

    def __init__(self, own: BaseExecutable, leader: Leader) -> None:
        super().__init__(own.program)
        self._own = own
        self._leader = leader

    def launch(self, args: Sequence[Any], launch: Launch) -> Sequence[Any]:
        leader = self._leader
        numbers = [leader.new_number() for _ in self.program.outputs]
        fields = {
            "do": "run",
            "executable": leader.number_of(self),
            "args": [leader.number_of(arg) for arg in args],
            "outputs": numbers,
            "launch_id": launch.options.launch_id,
            "members": launch.members,
        }
        if any(arg.is_deleted() for arg in args):  # a bound one; the runtime will name it
            raise InvalidArgumentError("an argument was deleted")

        def launch_here() -> tuple[Sequence[Any], "Future[None]"]:
            outputs = self._own.launch(args, launch)
            for spec, output, number in zip(self.program.outputs, outputs, numbers, strict=True):
                leader.name(jax.random.key_data(output) if spec.key_impl else output, number)
            return outputs, leader.watch(launch.completion)

        launch.keep_until_done(self)
        launch.mark_queued()
        outputs, ended = leader.do((fields, b""), launch_here)
        launch.completion = _Ended(ended)
        return outputs

    def accepts(self, index: int, value: object) -> bool:
        return self._leader.number_of(value) is not None and self._own.accepts(index, value)

    def expect_observers(self) -> None:
        self._own.expect_observers()

    def input_placement(self, index: int) -> Any:
        return self._own.input_placement(index)

    def output_placement(self, index: int) -> Any:
        return self._own.output_placement(index)

    def cost_analysis(self) -> Mapping[str, float]:
        return self._own.cost_analysis()

    def memory_stats(self) -> Mapping[str, int]:
        return self._own.memory_stats()


class _Ended:
    def __init__(self, future: "Future[None]") -> None:
        self.block_until_ready = future.result
