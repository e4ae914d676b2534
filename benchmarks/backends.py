"""The reference and IREE backends against their peers, and the conformance suite's time."""

import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

import ifrt_py as ifrt
from benchmarks.harness import Row, duration, interleave, ratio_row, timed
from examples import minilm


def rows() -> Iterator[Row]:
    yield from small_iree_calls("local-sync")
    yield from small_iree_calls("local-task")
    yield from minilm_against_cpu()
    yield suite_on_cpu(["--quick"], within=30)
    yield suite_on_cpu([], within=180)


def small_iree_calls(driver: str) -> Iterator[Row]:
    from iree import compiler, runtime

    x = np.ones(4, np.float32)
    program = ifrt.Program.from_jax(lambda x, y: x + y, x, x)
    ifrt.set_options("iree", {"driver": driver})
    code = compiler.compile_str(
        program.text,
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    config = runtime.Config(driver)
    module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, code), config)
    with ifrt.get_client("iree") as client:
        executable = client.compile(program)
        options = ifrt.ExecuteOptions(custom_options={"profiling_key": "req-42"})
        inputs = {
            "device": (client.put(x), runtime.asdevicearray(config.device, x)),
            "NumPy": (x, x),
        }
        for kind, (ours, theirs) in inputs.items():
            names = {"exe": executable, "options": options, "main": module.main}
            contenders = {
                "ours": timed("exe.execute([x, x], options)", 1000, names | {"x": ours}),
                "peer": timed("main(x, x)", 1000, names | {"x": theirs}),
            }
            samples = interleave(contenders, rounds=21).values()
            yield ratio_row(f"iree {driver}, {kind} inputs / IREE's call", *samples, at_most=1.2)


def minilm_against_cpu() -> Iterator[Row]:
    params, _ = minilm.load()
    ids = np.random.default_rng(0).integers(1000, 20_000, (8, 128), dtype=np.int32)
    tokens = {"ids": ids, "mask": np.ones_like(ids)}
    program = ifrt.Program.from_jax(minilm.embed, params, tokens)
    names = ("cpu", "reference", "iree")
    models = {name: ifrt.get_client(name).compile(program).bind(params) for name in names}
    statement = "model.execute(model.flatten(tokens)).wait()"
    samples = interleave(
        {name: timed(statement, 1, {"model": m, "tokens": tokens}) for name, m in models.items()},
        rounds=9,
    )
    yield ratio_row(
        "MiniLM 8x128, reference / cpu", samples["reference"], samples["cpu"], at_most=5
    )
    yield ratio_row("MiniLM 8x128, iree / cpu", samples["iree"], samples["cpu"])


def suite_on_cpu(flags: list[str], within: float) -> Row:
    command = ["conformance", "cpu", *flags]
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "ifrt_cli", *command], check=True, capture_output=True)
    seconds = time.monotonic() - began
    return Row(f"ifrt {' '.join(command)}", duration(seconds), f"< {within} s", seconds < within)
