"""One backend for every PJRT platform."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax

from ifrt_py import (
    Array,
    Client,
    CompileOptions,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    Program,
    backend,
)
from ifrt_py.extend.jax import thread_options
from ifrt_xla import autotune, callbacks, jaxlib_api, native, shardings, zeros
from ifrt_xla.compiler import Compiler, own_options
from ifrt_xla.executable import XlaExecutable
from ifrt_xla.jit import dispatch
from ifrt_xla.packing import rewrite
from ifrt_xla.placement import Placement, checksum_of, describe, on_host
from ifrt_xla.timing import platforms
from ifrt_xla.tracing.tracer import XlaTracer

MAX_PLACEMENTS = 4096

_SAFE_CUPTI = 130_200


class XlaBackend(backend.Backend):
    """A backend on a jaxlib client. Its devices are `jax.Device`s and its arrays `jax.Array`s."""

    options: ClassVar[Sequence[backend.Option]] = (
        backend.Option(
            "log_launches",
            bool,
            default=False,
            help="Log each launch with its XLA run id and custom options, to the logger ifrt_xla.",
            per_call=True,
        ),
    )

    narrow_packings = ("bfloat16", "int8")
    conformance = backend.Conformance(
        parts=("multi_device",), option_reader=callbacks.option_reader
    )

    def __init__(self) -> None:
        if not dispatch.FOLLOWS_JAX.get() and os.getpid() != _first_process():
            raise FailedPreconditionError(
                "XLA was started before this process was forked, and its threads do not survive "
                "a fork; make the first client after forking, or use the 'spawn' start method"
            )
        thread_options()  # from now on, JAX's scopes set the ambient options
        self.client = self.connect()
        self.platform = jaxlib_api.raw_platform(self.client)
        self.timer = platforms.timer_of(self.client)
        self.placement = functools.lru_cache(MAX_PLACEMENTS)(Placement)
        self._zeros = functools.lru_cache(zeros.MAX_PROGRAMS)(self._compile_zeros)
        self._on_device = functools.cache(jaxlib_api.single_device_sharding)

    def connect(self) -> Any:
        """The jaxlib client."""
        return jax.devices(self.name)[0].client

    @functools.cached_property
    def devices(self) -> Sequence[Any]:
        return tuple(self.client.devices())

    @property
    def process_index(self) -> int:
        return int(self.client.process_index())

    @property
    def has_probes(self) -> bool:
        return self.platform == "cpu" and native.has_probes()

    def compiler_options(self) -> dict[str, Any]:
        """What the backend options ask of XLA. A compile's own options win over these."""
        return {}

    def choose_devices(self, program: Program) -> Sequence[Any]:
        return shardings.traced_devices(program, self.devices) or super().choose_devices(program)

    def lower(self, program: Program) -> Program:
        return program.for_platform(self.platform)

    def compile(self, program: Program, options: CompileOptions) -> backend.BaseExecutable:
        def build(compiler: Compiler) -> XlaExecutable:
            probed = self.has_probes and not compiler.defers_probes
            return XlaExecutable(compiler, compiler.compile(probed=probed))

        # On other platforms, XLA tunes its kernels by itself.
        tune = autotune.is_wanted(options.compiler_options) and self.platform == "cpu"
        compiler = self.compiler(program, options)
        return autotune.fastest(compiler, build) if tune else build(compiler)

    def deserialize(
        self, native: bytes, program: Program, options: CompileOptions
    ) -> backend.BaseExecutable:
        compiler = self.compiler(program, options)
        return XlaExecutable(compiler, compiler.deserialize(native))

    def packing(
        self, program: Program, bound: int, narrow: str | None = None
    ) -> backend.Packing | None:
        return (
            rewrite.packing(self.lower(program), bound, narrow) if self.platform == "cpu" else None
        )

    def compiler(self, program: Program, options: CompileOptions) -> Compiler:
        assert options.devices is not None
        overrides = {**self.compiler_options(), **own_options(program), **options.compiler_options}
        overrides.pop(autotune.OPTION, None)
        return Compiler(self, self.lower(program), options.devices, overrides)

    def target(self) -> Mapping[str, str]:
        return {
            **jaxlib_api.versions(),
            **jaxlib_api.compile_settings(),
            "platform": f"{self.platform} {self.client.platform_version}",
            "device kind": self.devices[0].device_kind,
            "XLA_FLAGS": " ".join(
                f for f in os.environ.get("XLA_FLAGS", "").split() if _shapes_code(f)
            ),
            "probes": "1" if self.has_probes else "none",
        }

    def owns(self, value: object) -> bool:
        return type(value) is jaxlib_api.ArrayImpl

    def put(self, value: Any, where: Any) -> Array:
        placement = self.placement(value.shape, value.dtype, self.as_sharding(where))
        if isinstance(where, jax.Device) and zeros.is_broadcast_zero(value):
            make = self._zeros(value.shape, value.dtype, where)
            return make.untracked_outputs([])[0]  # type: ignore[no-any-return]
        if not self.owns(value) or not self._is_ours(value.sharding):
            return placement.put(on_host(value))  # type: ignore[no-any-return]
        if placement.holds(value) and value.sharding == placement.sharding and value.committed:
            copy = jaxlib_api.copy_on_same_devices(value)
            if (known := checksum_of(value)) is not None:
                copy.ifrt_checksum = known
            return copy  # type: ignore[no-any-return]
        with jax.enable_x64(True):
            moved = jax.device_put(value, placement.sharding, may_alias=False)
        return moved if placement.holds(moved) else placement.put(on_host(moved))  # type: ignore[no-any-return]

    def place(self, array: Any, where: Any) -> Array:
        where = self._on_device(where) if isinstance(where, jax.Device) else where
        placement = self.placement(array.shape, array.dtype, where)
        if placement.holds(array):
            return array  # type: ignore[no-any-return]
        if not array.committed:  # as in JAX, an array that nobody placed may move
            return self.put(array, where)
        if not self._is_ours(array.sharding):
            got = f"an array of another client, on {describe(array.sharding)}"
        elif placement.is_at(array.sharding):
            got = "an array with a layout of its own"
        else:
            got = f"an array on {describe(array.sharding)}"
        raise InvalidArgumentError(
            f"should be on {describe(where)}, got {got}; "
            "move it with client.put(array, executable.input_shardings[index])"
        )

    def assemble(self, shards: Sequence[Any], sharding: Any, shape: Sequence[int] | None) -> Array:
        return shardings.assemble(shards, self.as_sharding(sharding), shape)  # type: ignore[no-any-return]

    def disassemble(self, array: Any) -> list[Array]:
        return [jaxlib_api.copy_on_same_devices(shard.data) for shard in array.addressable_shards]

    def as_sharding(self, where: Any) -> Any:
        """`where` as a sharding over this client's devices."""
        sharding = self._on_device(where) if isinstance(where, jax.Device) else where
        if not isinstance(sharding, jax.sharding.Sharding) or not self._is_ours(sharding):
            raise InvalidArgumentError(
                f"where should be one of this client's devices, or a sharding over them, "
                f"got {where!r}"
            )
        return sharding

    @staticmethod
    def error_class(error: BaseException) -> type[Error]:
        return jaxlib_api.error_class(error)

    def adopt(self, jitted: Any, client: Client | None) -> Callable[..., Any] | None:
        """For `ifrt.jit`: what makes the calls of `jitted`, with the code that JAX compiles."""
        is_jaxs_default = self.client is jax.devices()[0].client
        home = None if is_jaxs_default else self.client.local_devices()[0]
        return dispatch.of_function(jitted, client, home)

    def memory_stats(self, device: Any) -> Mapping[str, int]:
        return device.memory_stats() or {}

    def obstacle_to_sampling(self) -> str | None:
        """Why the profiler must not be stopped while other threads launch, if it must not."""
        if self.platform != "cuda" or jaxlib_api.cupti_version() >= _SAFE_CUPTI:
            return None
        return (
            "with a CUPTI below 13.2, stopping the profiler under traffic can crash the process; "
            'run: pip install "nvidia-cuda-cupti>=13.2", or use ifrt_profiling.trace'
        )

    @property
    def trace_scope(self) -> type[XlaTracer]:
        """XLA has one profiler for the process, and it sees the launches of every client."""
        return XlaTracer

    def start_trace(self) -> backend.Tracer:
        return XlaTracer()

    def _compile_zeros(self, shape: tuple[int, ...], dtype: Any, device: Any) -> XlaExecutable:
        options = CompileOptions(devices=[device])
        compiler = self.compiler(zeros.program(shape, dtype, self.platform), options)
        return XlaExecutable(compiler, compiler.compile(probed=False))

    def _is_ours(self, sharding: Any) -> bool:
        return next(iter(sharding.device_set)).client is self.client


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _shapes_code(flag: str) -> bool:
    return not flag.startswith(("--xla_force_host_platform_device_count", "--xla_dump"))
