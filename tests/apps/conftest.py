import contextlib
import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

from ifrt_cli import main

MODEL = """func.func @model(%x: tensor<3xf32>, %y: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.add %x, %y : tensor<3xf32>
  %1 = call @activate(%0) : (tensor<3xf32>) -> tensor<3xf32>
  %2 = stablehlo.negate %1 : tensor<3xf32>
  return %2 : tensor<3xf32>
}
func.func private @activate(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.abs %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}
"""


class Command:
    """`ifrt`, in a folder that holds model.mlir, x.npy and y.npy."""

    def __call__(self, line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    def json(self, line, status=0):
        return json.loads(self(f"{line} --json", status))

    def error(self, line):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code != 0
        (message,) = result.output.splitlines()
        assert message.startswith("ifrt: error: ")
        return message


@pytest.fixture
def ifrt_command(tmp_path):
    (tmp_path / "model.mlir").write_text(MODEL)
    np.save(tmp_path / "x.npy", np.float32([1, -5, 3]))
    np.save(tmp_path / "y.npy", np.float32([1, 1, np.inf]))
    with contextlib.chdir(tmp_path):
        yield Command()
