"""The programs of the runtime tests.

They use only `add`, `multiply` and `dot_general` on float32, so a backend can take these tests
before it has any other op. All values are small whole numbers, so results are exact.
A backend that takes no StableHLO gets them in ONNX.
"""

import functools

import numpy as np

from ifrt_py import Client, Program, UnavailableError
from ifrt_py.core.array import HostArray

LENGTH = 16
LARGE_LENGTH = 2**18 + 3
"""Past a mebibyte, where runtimes begin to pool, split or borrow buffers."""
_SLOW_SIDE = 256
_SLOW_STEPS = 24


def takes_stablehlo(client: Client) -> bool:
    return "stablehlo" in client.runtime.backend.formats


def square_plus(client: Client, *, donate: bool = False, length: int = LENGTH) -> Program:
    """`x * x + y` on two vectors, perhaps with `x` donated."""
    return _square_plus(takes_stablehlo(client), donate, length, "x")


def look_alike(client: Client) -> Program:
    """`x * y + y`, with the name, the types and the ops of `square_plus`."""
    return _square_plus(takes_stablehlo(client), False, LENGTH, "y")


def slow(client: Client) -> Program:
    """Multiplies `x` by `step` again and again, so that it is still running when a call returns."""
    return _slow(takes_stablehlo(client))


def unknown_op(client: Client) -> Program:
    """A program that no backend can compile."""
    if not takes_stablehlo(client):
        return _from_onnx("main (float[2] x) => (float[2] y) { y = nobodys.NoSuchKernel(x) }")
    return Program.from_stablehlo("""
        func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
          %0 = stablehlo.custom_call @no_such_kernel(%x)
            {api_version = 4 : i32, backend_config = {}} : (tensor<2xf32>) -> tensor<2xf32>
          return %0 : tensor<2xf32>
        }""")


def _from_onnx(graph: str) -> Program:
    try:
        from onnx import parser
    except ModuleNotFoundError as error:
        raise UnavailableError('this test needs onnx: pip install ".[onnx]"') from error
    header = '<ir_version: 8, opset_import: ["" : 17, "nobodys" : 1]>'
    return Program.from_onnx(parser.parse_model(header + graph))


@functools.cache
def _square_plus(is_stablehlo: bool, donate: bool, length: int, factor: str) -> Program:
    if not is_stablehlo:
        row = f"float[{length}]"
        nodes = f"s = Mul(x, {factor}) z = Add(s, y)"
        graph = f"square_plus ({row} x, {row} y) => ({row} z) {{ {nodes} }}"
        return _from_onnx(graph).with_signature(donated_inputs=(0,) * donate)
    vector = f"tensor<{length}xf32>"
    mark = "{tf.aliasing_output = 0 : i32}" if donate else ""
    return Program.from_stablehlo(f"""
        func.func @square_plus(%x: {vector} {mark}, %y: {vector}) -> {vector} {{
          %0 = stablehlo.multiply %x, %{factor} : {vector}
          %1 = stablehlo.add %0, %y : {vector}
          return %1 : {vector}
        }}""")


def vector(seed: int, length: int = LENGTH) -> HostArray:
    """An input of `square_plus`, different for each seed."""
    return (np.arange(length) % 1009 + seed % 1000).astype(np.float32)


def square_plus_of(x_seed: int, y_seed: int, length: int = LENGTH) -> HostArray:
    """The right result of `square_plus`."""
    return np.asarray(vector(x_seed, length) ** 2 + vector(y_seed, length))


@functools.cache
def _slow(is_stablehlo: bool) -> Program:
    if not is_stablehlo:
        square = f"float[{_SLOW_SIDE},{_SLOW_SIDE}]"
        steps = " ".join(f"x{i + 1} = MatMul(x{i}, step)" for i in range(_SLOW_STEPS))
        signature = f"({square} x0, {square} step) => ({square} x{_SLOW_STEPS})"
        return _from_onnx(f"slow {signature} {{ {steps} }}")
    matrix = f"tensor<{_SLOW_SIDE}x{_SLOW_SIDE}xf32>"
    products = "\n".join(
        f"%x{i + 1} = stablehlo.dot_general %x{i}, %step, contracting_dims = [1] x [0]"
        f" : ({matrix}, {matrix}) -> {matrix}"
        for i in range(_SLOW_STEPS)
    )
    return Program.from_stablehlo(f"""
        func.func @slow(%x0: {matrix}, %step: {matrix}) -> {matrix} {{
          {products}
          return %x{_SLOW_STEPS} : {matrix}
        }}""")


def slow_inputs(seed: int) -> list[HostArray]:
    """Inputs of `slow`, whose right result is the first of them."""
    x = np.random.default_rng(seed).integers(-8, 8, (_SLOW_SIDE, _SLOW_SIDE)).astype(np.float32)
    return [x, np.eye(_SLOW_SIDE, dtype=np.float32)]
