"""Inputs that fuzzing found, and a moment of each reader so that the fuzzer keeps working."""

import random

import jax
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py.backend.registry import options as backend_options
from stress import fuzz, readers


@pytest.mark.filterwarnings("ignore:.*invalid escape")  # NumPy evaluates a damaged header
@pytest.mark.parametrize("name", readers.OURS)
def test_a_reader_takes_its_seeds_and_refuses_some_of_their_damage(name, tmp_path, monkeypatch):
    monkeypatch.setattr(backend_options, "_settings", {})
    seeds, read = readers.READERS[name](tmp_path / "scratch")
    chance, refused = random.Random(1), 0
    for data in seeds:
        read(data)
    for _ in range(100):
        try:
            read(fuzz.damaged(chance.choice(seeds), chance))
        except ifrt.Error:
            refused += 1
    assert refused > 0


@pytest.mark.parametrize(
    "text",
    [
        r'func.func @main() { func.call @"\FF"() : () -> () return }',
        r'func.func @main() { "stablehlo.\FF"() : () -> () return }',
        r'func.func @"\FF"() { return }',
        r'func.func @main() { stablehlo.custom_call @"\FF"() : () -> () return }',
        "module attributes {mhlo.num_partitions = [1]} { func.func @main() { return } }",
        'module attributes {mhlo.num_partitions = "2"} { func.func @main() { return } }',
        "module attributes {mhlo.num_partitions = 0} { func.func @main() { return } }",
    ],
)
def test_odd_names_and_attributes_are_compile_errors(text):
    with pytest.raises(ifrt.CompileError):
        ifrt.Program.from_stablehlo(text)


@pytest.mark.long
def test_bytecode_that_is_cut_short_anywhere_is_a_compile_error():
    x = np.float32(1)
    portable = jax.export.export(jax.jit(abs))(x).mlir_module_serialized
    for whole in (ifrt.Program.from_jax(abs, x).bytecode, portable):
        for size in range(0, len(whole), 3):
            with pytest.raises(ifrt.CompileError):
                ifrt.Program.from_stablehlo(whole[:size])


def test_a_zip_file_that_points_outside_itself_is_refused(tmp_path):
    (_, packed, _), read = readers.arrays(tmp_path / "scratch")
    with pytest.raises(ifrt.InvalidArgumentError, match=r"not a whole \.npy or \.npz"):
        read(packed[:100] + packed[108:])
