"""Compiles for an H100 that is not there, and checks what can be checked without running.

`make test-cuda` makes the environment. XLA's own list of each program's launches is the truth.
"""

import functools
import importlib.util
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
import unrolled_decoder
from examples import minilm
from ifrt_py.testing import op_cases
from ifrt_py.testing.runtime import programs
from ifrt_server.models.llama import Llama
from ifrt_xla import jaxlib_api
from ifrt_xla.timing import platforms
from ifrt_xla.tracing import events, hlo_text, tracer

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="run make test-cuda"
)

H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 12 }
    gpu_device_info {
      name: "NVIDIA H100 80GB HBM3" core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
      cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
      device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
      shared_memory_per_core: 233472 shared_memory_per_block: 49152
      shared_memory_per_block_optin: 232448
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
      dnn_version: "9.12.0" cub_version: "3.1.2"
    }"""
NEED_A_DEVICE = {"sort", "argsort", "top_k"}  # XLA asks it how much scratch memory a sort takes


@functools.cache
def device():
    from jax.experimental import topologies

    return topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x1"
    ).devices[0]


def compiled(module, **overrides):
    """The optimized HLO."""
    options = jaxlib_api.compile_options(device().client, [device()], overrides)
    made = device().client.compile(module, jaxlib_api.xla_client.DeviceList((device(),)), options)
    return made.hlo_modules()[0].to_string()


def launches_of(program, folder, **overrides):
    """The HLO, and for each launch that XLA plans: its instruction, and its kernel's name."""
    text = compiled(program.for_platform("cuda").module(), xla_dump_to=str(folder), **overrides)
    (plan,), (notes,) = (
        list(Path(folder).glob(f"*.{name}.txt")) for name in ("thunk_sequence", "thunk_metadata")
    )
    names = dict(
        pair[::-1]
        for pair in re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', notes.read_text())
    )
    launches = []
    for number, kind, rest in re.findall(
        r"^ *0*(\d+): (\w+) +(?:\[.*?\] )?(.*)", plan.read_text(), re.M
    ):
        if kind == "kAsyncStart":  # the text has no name for what is inside
            names[str(int(number) + 2)] = names[number]
        if number not in names:  # inside a fusion, which has been counted
            continue
        if kind in ("kCustomKernel", "kKernel"):
            launches.append((names[number], rest.split()[0]))
        elif kind not in ("kWhile", "kSequential", "kConditional", "kAsyncStart", "kAsyncDone"):
            launches.append(
                (
                    names[number],
                    "MemcpyD2D"
                    if kind in ("kCopy", "kDynamicSliceFusion") and "params=2" not in rest
                    else "Memset"
                    if "Mem" in kind
                    else "library",
                )
            )
    return text, launches


def attributed(text, launches):
    """The sources that a trace gives them if all are in a graph, and those that are right."""
    found = [
        events.Event(1, "m", kernel, 0, n, n + 1, True) for n, (_, kernel) in enumerate(launches)
    ]
    module = hlo_text.Module(lambda: text)
    return tracer._sources(module, found), [module.sources[name] for name, _ in launches]


def embedding(*shape):
    tokens = dict.fromkeys(("ids", "mask"), np.ones(shape, np.int32))
    return ifrt.Program.from_jax(minilm.embed, minilm.random_weights(), tokens)


def generation(kind):
    """The chat model at the sizes of SmolLM2-135M."""

    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32)

    model = Llama(30, 9, 3, tuple(np.geomspace(1, 1e-5, 32).tolist()), 1e-5)
    shapes = {"attention_norm": [576], "query_key_value": [960, 576], "output": [576, 576]}
    shapes |= {"feed_forward_norm": [576], "gate": [1536, 576], "up": [1536, 576]}
    layers = {name: floats(30, *shape) for name, shape in (shapes | {"down": [576, 1536]}).items()}
    weights = {"embeddings": floats(49152, 576), "final_norm": floats(576), "layers": layers}
    cache = dict.fromkeys(model.cache, floats(30, 1, 3, 256, 64))
    one, sixteen = np.ones(1, np.int32), np.ones(16, np.int32)
    function, rest = {
        "prefill": (model.prefill, (sixteen, np.int32(0), np.int32(1))),
        "step": (model.step, (one, one)),
    }[kind]
    function = functools.partial(function, length=256)
    return ifrt.Program.from_jax(function, weights, cache, *rest, donate_argnums=1)


LAYER_SCOPES = {f"layer{n}" for n in range(6)}
CHAT_SCOPES = {"attention", "feed_forward", "logits"}
MODELS = {
    "MiniLM 1x16": (lambda: embedding(1, 16), LAYER_SCOPES),
    "MiniLM 8x128": (lambda: embedding(8, 128), LAYER_SCOPES),
    "unrolled prefill": (lambda: unrolled_decoder.program("prefill"), LAYER_SCOPES),
    "unrolled decode": (lambda: unrolled_decoder.program("decode"), LAYER_SCOPES),
    "chat prefill": (lambda: generation("prefill"), CHAT_SCOPES),
    "chat step": (lambda: generation("step"), CHAT_SCOPES),
}


@pytest.mark.parametrize("products", ["triton", "cublas"])
@pytest.mark.parametrize("name", MODELS)
def test_each_launch_of_a_model_gets_its_own_layer_and_line(name, products, tmp_path):
    make, scopes = MODELS[name]
    text, launches = launches_of(make(), tmp_path, xla_gpu_enable_triton_gemm=products == "triton")
    found, right = attributed(text, launches)
    unmatched = [own for own, true in zip(found, right, strict=True) if own != true]
    if name == "chat prefill":  # its launches cannot all be told apart, and the trace says so
        assert {own.kind for own in unmatched} <= {"ambiguous"}
    else:
        assert not unmatched
    if scopes is LAYER_SCOPES:  # its layers are no loop, and share their kernels
        assert len({kernel for _, kernel in launches}) < len(launches) / 2
    assert scopes <= {part for source in right for part in source.name.split("/")}
    assert all(
        Path(source.location).parts[-1].startswith(("model.py:", "unrolled_decoder.py:"))
        for source in found
        if source.location
    )


def test_a_convolution_and_a_loop_are_matched(tmp_path):
    def function(image, filters):
        convolve = lambda x: jnp.tanh(jax.lax.conv(x, filters, (1, 1), "SAME"))  # noqa: E731
        return convolve(
            jax.lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) + x.mean(), convolve(image))
        )

    examples = np.ones((8, 16, 32, 32), np.float32), np.ones((16, 16, 3, 3), np.float32)
    found, right = attributed(*launches_of(ifrt.Program.from_jax(function, *examples), tmp_path))
    assert found == right
    assert sum("conv" in source.name for source in found) >= 2


BATCHES = op_cases.Batch.by_op(
    case
    for case in op_cases.all_cases(False)
    # For large arrays XLA may ask the device which kernel is the fastest.
    if case.test.name not in NEED_A_DEVICE and not case.test.sample.startswith("large_")
)


@pytest.mark.parametrize("batch", BATCHES, ids=lambda batch: batch.tests[0].name)
def test_an_op_case_compiles_in_full_precision_and_no_launch_gets_a_wrong_source(batch, tmp_path):
    text, launches = launches_of(op_cases.program_of(batch.make_cases()), tmp_path)
    for product in re.findall(
        r"= [fc]\d+\[.* (?:dot|convolution)\(.*",
        next(tmp_path.glob("*.before_optimizations.txt")).read_text(),
    ):
        assert "operand_precision={highest,highest}" in product
    pairs = list(zip(*attributed(text, launches), strict=True))
    assert all(found == right or found.kind == "ambiguous" for found, right in pairs)
    if " conditional(" not in text:  # where the list has every branch, as no run does
        assert all(
            found == right
            for found, right in pairs
            if right.kind == "fusion" and "-start(" not in text
        )


def test_the_runtime_tests_programs_and_the_stream_finder_compile():
    with ifrt.get_client("cpu") as client:
        made = [programs.square_plus(client, donate=donate) for donate in (False, True)]
        made.append(programs.slow(client))
    for program in made:
        assert hlo_text.Module(lambda p=program: compiled(p.module())).schedule.computes
    assert "ifrt_probe_stream" in compiled(platforms.stream_finder())
