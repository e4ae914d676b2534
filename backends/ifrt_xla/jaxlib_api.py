"""The private names of jax and jaxlib that we use, and the differences between their versions.

Those of `jax.jit`'s own dispatch are in jit/jax_internals.py.
"""

import contextlib
import functools
import importlib
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from ifrt_py import (
    Error,
    ExecutionError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
from ifrt_py.extend.jax import thread_options

OLDEST, NEWEST = (0, 10, 2), (0, 12)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


def check_version(version: str) -> None:
    """Refuses a jaxlib whose private names we have not checked."""
    numbers = _numbers(version)
    if numbers < OLDEST or numbers[:2] > NEWEST:
        raise UnavailableError(
            f"the XLA backend works with jax 0.10.2 to 0.12.x, and this is {version}; "
            'install one of those with: pip install "jax>=0.10.2,<0.13"'
        )


# Before the imports that another version would fail with a less helpful message.
check_version(jaxlib.__version__)

from jax._src import compiler, config, core, distributed, sharding_impls, xla_bridge  # noqa: E402
from jax._src import profiler as jax_profiler  # noqa: E402
from jax._src.interpreters import mlir as jax_mlir  # noqa: E402
from jaxlib import _jax, _profiler, xla_client  # noqa: E402

ArrayImpl: Any = _jax.ArrayImpl
is_profiling: Callable[[], bool] = _profiler.TraceMe.is_enabled
collect_garbage: Callable[[], None] = _jax.collect_garbage
COPY_DURING_CALL: Any = xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL
ZERO_COPY: Any = xla_client.HostBufferSemantics.ZERO_COPY
COPY_LATER: Any = xla_client.HostBufferSemantics.IMMUTABLE_UNTIL_TRANSFER_COMPLETES


def release() -> tuple[int, ...]:
    """jaxlib's version, as numbers."""
    return _numbers(jaxlib.__version__)


def versions() -> dict[str, str]:
    return {"jax": jax.__version__, "jaxlib": jaxlib.__version__}


# Clients


def plugin_platforms() -> list[str]:
    """The platforms that JAX knows of, without starting any."""
    xla_bridge._discover_and_register_pjrt_plugins()
    return list(xla_bridge._backend_factories)


def backends_started() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def ordinal(device: Any) -> int:
    """The number by which kernels and the profiler know a local device."""
    return int(device.id if device.platform == "cpu" else device.local_hardware_id or 0)


def startup_errors() -> Mapping[str, str]:
    """Why each platform that JAX tried did not start."""
    return dict(xla_bridge._backend_errors)


def private_cpu_client(device_count: int) -> Any:
    """A CPU client beside JAX's own."""
    return xla_client.make_cpu_client(num_devices=device_count)


def raw_platform(client: Any) -> str:
    """The platform as lowering names it: `cuda` or `rocm`, never `gpu`."""
    return str(client._raw_platform)


# Compiling


def new_ir_context() -> Any:
    return jax_mlir.make_ir_context()


def host_callbacks(lowered: Any) -> list[Any]:
    return list(lowered._lowering.compile_args["host_callbacks"])


def keepalive(lowered: Any) -> Any:
    """Objects that the lowering's custom calls point to."""
    return lowered._lowering.compile_args["keepalive"]


def meshes(lowered: Any) -> list[Any]:
    """The concrete meshes that a function was traced with."""
    arguments = lowered._lowering.compile_args
    names = ("in_shardings", "out_shardings", "intermediate_shardings")
    found = [getattr(s, "mesh", None) for name in names for s in arguments.get(name) or ()]
    found.append(arguments.get("context_mesh"))
    return [mesh for mesh in found if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty]


def compile_options(client: Any, devices: Sequence[Any], overrides: Mapping[str, Any]) -> Any:
    """XLA's options. Without the device assignment, any device but the first aborts the process."""
    efforts = {
        name: _effort(value)
        for name, value in overrides.items()
        if name in ("optimization_level", "memory_fitting_level") and isinstance(value, str)
    }
    return compiler.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides={**overrides, **efforts},
        detailed_logging=False,
        backend=client,
    )


def _effort(name: str) -> Any:
    levels = getattr(compiler, "CompilerEffortLevel", None) or config.EffortLevel
    return levels[name].value if name in levels.__members__ else name


def compile_settings() -> dict[str, str]:
    """The flags of JAX that `compile_options` reads, where they are not at their defaults."""
    defaults = {
        "jax_compiler_enable_remat_pass": True,
        "jax_cpu_flush_subnormals": True,
        "jax_disable_most_optimizations": False,
        "jax_exec_time_optimization_effort": 0.0,
        "jax_memory_fitting_effort": 0.0,
        "jax_memory_fitting_level": "O2",
        "jax_optimization_level": "UNKNOWN",
        "jax_use_shardy_partitioner": True,
        "jax_xla_profile_version": 0,
    }
    now = jax.config.values
    return {
        name: str(now[name]) for name, usual in defaults.items() if now.get(name, usual) != usual
    }


def with_open_shardings(
    options: Any, inputs: Sequence[bool] = (), outputs: Sequence[bool] = ()
) -> Any:
    """`options`, now saying which shardings the compiler may choose."""
    build = options.executable_build_options
    build.allow_spmd_sharding_propagation_to_parameters = list(inputs)
    build.allow_spmd_sharding_propagation_to_output = list(outputs)
    return options


def compile_and_load(
    client: Any, module: Any, devices: Sequence[Any], options: Any, callbacks: Sequence[Any]
) -> Any:
    return client.compile_and_load(
        module, xla_client.DeviceList(tuple(devices)), options, callbacks
    )


def deserialize(client: Any, serialized: bytes, devices: Sequence[Any], options: Any) -> Any:
    return client.deserialize_executable(serialized, xla_client.DeviceList(tuple(devices)), options)


def initialize_lapack() -> None:
    """JAX does this while lowering, so a program from elsewhere would call a null pointer."""
    importlib.import_module("jaxlib.cpu._lapack").initialize()


def initialize_hybrid_solvers() -> None:
    """The same for the GPU's solvers that do part of their work on the host, such as `eig`."""
    importlib.import_module("jaxlib.gpu_solver").initialize_hybrid_kernels()


def optimized_hlo(loaded: Any) -> str:
    return str(loaded.get_hlo_text())


def memory_stats(loaded: Any) -> dict[str, int]:
    stats = loaded.get_compiled_memory_stats()
    return {name: getattr(stats, name) for name in dir(stats) if name.endswith("_in_bytes")}


def aliased_inputs(loaded: Any) -> set[int]:
    """The inputs whose memory the compiled code takes over, whatever made it do so."""
    if not loaded.get_compiled_memory_stats().alias_size_in_bytes:
        return set()
    header = optimized_hlo(loaded).partition("\n")[0]
    return set(map(int, re.findall(r"\}: \((\d+), \{\}, (?:may|must)-alias\)", header)))


def transforms_keep_donation() -> bool:
    return not jaxlib.__version__.startswith("0.10.")


def transforms_keep_frames() -> bool:
    return not jaxlib.__version__.startswith(("0.10.", "0.11."))


# Arrays


def _explicit(transfer: Callable[..., Any], *args: Any) -> Any:
    """Has `jax.transfer_guard` count a transfer as asked for, as it does `jax.device_put`."""
    guard = _jax.guard_lib.thread_local_state()
    before, guard.explicit_device_put = guard.explicit_device_put, True
    try:
        return transfer(*args)
    finally:
        guard.explicit_device_put = before


implicit_device_put: Any = xla_client.batched_device_put
batched_device_put = functools.partial(_explicit, xla_client.batched_device_put)


def single_device_sharding(device: Any) -> Any:
    make = getattr(sharding_impls, "make_single_device_sharding", None)
    return (make or sharding_impls.SingleDeviceSharding)(device)


def sharding_from_xla(proto: Any, devices: Sequence[Any], mesh: Any) -> Any:
    """XLA's description of a sharding, by the axes of `mesh` where they can express it."""
    if mesh is not None:
        with contextlib.suppress(Exception):
            (spec,) = sharding_impls.parse_flatten_op_sharding(proto, mesh)
            return jax.sharding.NamedSharding(mesh, spec)
    return sharding_impls.GSPMDSharding(tuple(devices), proto)


def sharding_to_bytes(sharding: Any, rank: int) -> tuple[list[Any], bytes]:
    """A sharding's devices in order, and XLA's description of it."""
    proto = sharding._to_xla_hlo_sharding(rank).to_proto()
    return list(sharding._device_assignment), proto.SerializeToString()


def sharding_from_bytes(devices: Sequence[Any], data: bytes, mesh: Any) -> Any:
    proto = xla_client.OpSharding()
    proto.ParseFromString(data)
    return sharding_from_xla(proto, devices, mesh)


def aval(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    return core.update_aval_with_sharding(core.ShapedArray(shape, dtype), sharding)


def has_layout(array: Any, layout: Any) -> bool:
    """XLA checks only an argument's size, so it would misread another layout with no sign."""
    return bool(array._pjrt_layout == layout)


def default_layout(dtype: Any, shard_shape: Sequence[int], device: Any) -> Any:
    return device.client.get_default_layout(dtype, shard_shape, device)


def copy_on_same_devices(array: Any) -> Any:
    sharding = array.sharding
    if not array.is_fully_addressable:
        shards = [copy_on_same_devices(shard.data) for shard in array.addressable_shards]
        return ArrayImpl(array.aval, sharding, shards, committed=True)
    always = xla_client.ArrayCopySemantics.ALWAYS_COPY
    copy = xla_client.batched_copy_array_to_devices_with_sharding
    return _explicit(copy, [array], [sharding._internal_device_list], [sharding], [always])[0]


def result_handler(abstract: Any, sharding: Any, committed: bool = True) -> Any:
    unchecked = (True,) if _takes_skip_checks() else ()
    return xla_client.array_result_handler(abstract, sharding, committed, *unchecked)


@functools.cache
def _takes_skip_checks() -> bool:
    return "_skip_checks" in (xla_client.array_result_handler.__doc__ or "")


# Executing


def execute(
    loaded: Any, args: Sequence[Any], run_id: int, stream: int, options: Mapping[str, Any] | None
) -> Any:
    """Launches, and gives the results, which have the outputs and a token for the end.

    `run_id` reaches traces and kernels. `options` become IFRT's own `custom_options`.
    """
    # jax.jit does this on each call; without it, finished calls' references pile up.
    collect_garbage()
    if stream:
        previous = _jax.get_execution_stream_id()
        _jax.set_execution_stream_id(stream)
    try:
        return with_custom_options(options, loaded.execute_sharded, args, True, run_id)
    finally:
        if stream:
            _jax.set_execution_stream_id(previous)


def with_custom_options(
    options: Mapping[str, Any] | None, work: Callable[..., Any], /, *args: Any
) -> Any:
    """Calls `work`, whose launches get exactly these options, where jaxlib can pass them."""
    if (variable := thread_options()) is None:
        return work(*args)
    outer = variable.get_local()
    try:  # Ctrl-C must not leave one request's options on the thread
        variable.set_local(options or None)
        return work(*args)
    finally:
        variable.set_local(outer)


def for_native_code() -> dict[str, Any]:
    """What `execute` and `Placement.holds` use, as plain functions for cpp/shortcut.cc."""
    return {
        "array_type": ArrayImpl,
        "get_aval": ArrayImpl.aval.fget,
        "get_sharding": ArrayImpl._sharding.fget,
        "get_layout": ArrayImpl._pjrt_layout.fget,
        "is_deleted": ArrayImpl.is_deleted,
        "is_ready": ArrayImpl.is_ready,
        "is_profiling": is_profiling,
        "collect_garbage": collect_garbage,
        "execute": _jax.LoadedExecutable.execute_sharded,
        "consume_outputs": _jax.ExecuteResults.consume_with_handlers,
        "consume_token": _jax.ExecuteResults.consume_token,
    }


def error_class(error: BaseException) -> type[Error]:
    """See `Backend.error_class`. XLA's status code is only in the text of its errors."""
    exhausted = isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED")
    return ResourceExhaustedError if exhausted else ExecutionError


# Jobs of several processes


def coordination_client() -> Any:
    return distributed.global_state.client


def job_position() -> tuple[int, int]:
    """This process's index, and how many there are."""
    return distributed.global_state.process_id, distributed.global_state.num_processes


def forget_job() -> None:
    """After a failed join: at exit, JAX would try to leave a job that it is not in."""
    distributed.global_state.client = distributed.global_state.service = None


@contextlib.contextmanager
def joining_without_abort(timeout: int) -> Iterator[None]:
    """Has `jax.distributed.initialize` raise when time runs out, where it would abort the process.

    The service gives up before its clients do, so that it can say who is missing.
    """

    def service(*args: Any, **options: Any) -> Any:
        return _jax.get_distributed_runtime_service(
            *args, **options, cluster_register_timeout=timeout
        )

    def client(*args: Any, **options: Any) -> Any:
        options |= {"init_timeout": timeout + 3, "use_compression": False}
        return _jax.get_distributed_runtime_client(
            *args, **options, missed_heartbeat_callback=print
        )

    ours = {"get_distributed_runtime_service": service, "get_distributed_runtime_client": client}
    distributed._jax = types.SimpleNamespace(**vars(_jax) | ours)
    try:
        yield
    finally:
        distributed._jax = _jax


def bind_cpu_collectives(host: str) -> None:
    """Has JAX's CPU client listen on `host`, and not on whatever this machine's name leads to."""

    def make() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(coordination_client(), hostname=host)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", make, priority=0, fail_quietly=False)


# Profiling


def cupti_version() -> int:
    """Of NVIDIA's tracing library, as 130200 for 13.2. It is 0 if that is not known."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return int(importlib.import_module("jax._src.lib").cuda_versions.cupti_get_version())
    return 0


class _OurSession:
    """Stands in JAX's own record of the one profiler session, so that neither starts a second."""

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("the running profiler session belongs to ifrt_profiling")


def start_profiler() -> Callable[[], Any]:
    """Starts XLA's profiler, and gives the function that stops it and returns its `ProfileData`."""
    state: Any = jax_profiler._profile_state
    slot = "profile_session" if hasattr(state, "profile_session") else "session"
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with state.lock:
        running = getattr(state, slot)
        if running is not None or is_profiling():
            whose = (
                "another trace" if isinstance(running, _OurSession) else "a jax.profiler session"
            )
            raise FailedPreconditionError(
                f"{whose} is running, and XLA allows one at a time; let it end first"
            )
        session = _profiler.ProfilerSession(options)
        setattr(state, slot, _OurSession())

    def stop() -> Any:
        with state.lock:
            try:
                return session.stop_and_get_profile_data()
            finally:
                setattr(state, slot, None)

    return stop
