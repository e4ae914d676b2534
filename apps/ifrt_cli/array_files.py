"""A program's inputs and outputs as NumPy files. Nothing is ever unpickled."""

import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ifrt_py import InvalidArgumentError, Program
from ifrt_py.core import arguments
from ifrt_py.core.array import HostArray
from ifrt_py.system import files


class Given(NamedTuple):
    """An array, under the name of its `.npy` file or of its member of a `.npz` file."""

    name: str
    array: HostArray
    is_member: bool


def read(paths: Sequence[Path]) -> list[Given]:
    """The arrays in `paths`, in order."""
    return [given for path in paths for given in _read(path)]


def as_inputs(program: Program, given: Sequence[Given]) -> list[HostArray]:
    """What `read` gave, with the dtypes of `program` where a file does not name its own."""
    arrays = _by_name(program, given) or [each.array for each in given]
    if len(arrays) != len(program.inputs):
        wanted = ", ".join(map(str, program.inputs[:8])) + ", ..." * (len(program.inputs) > 8)
        raise InvalidArgumentError(
            f"{program.name} takes {len(program.inputs)} inputs ({wanted}), "
            f"and --input gives {len(arrays)}"
        )
    # NumPy saves dtypes that it does not know, such as bfloat16, as plain bytes.
    return [
        array.view(spec.dtype)
        if spec.dtype.isbuiltin != 1 and array.dtype == f"V{spec.dtype.itemsize}"
        else array
        for array, spec in zip(arrays, program.inputs, strict=True)
    ]


def write_outputs(path: Path, arrays: Sequence[HostArray]) -> None:
    """Writes a `.npy` file with the one array, or else a `.npz` file with `out0`, `out1`..."""
    plain = list(map(_storable, arrays))
    with files.replacing(path) as file:
        if is_single_array(path):
            np.save(file, plain[0], allow_pickle=False)
        else:
            np.savez(file, **{f"out{i}": array for i, array in enumerate(plain)})  # type: ignore[arg-type]


def is_single_array(path: Path) -> bool:
    """Whether the name is that of a file for one array."""
    return path.suffix.lower() == ".npy"


def _by_name(program: Program, given: Sequence[Given]) -> list[HostArray] | None:
    """An ONNX program's inputs in its own order, if the names are meant to be theirs."""
    wanted, named = [spec.path for spec in program.inputs], {g.name: g.array for g in given}
    is_meant = any(
        name in wanted or (is_member and not re.fullmatch(r"(arr_|out)\d+", name))
        for name, _, is_member in given
    )
    if not program.signature.takes_names or not is_meant or len(named) < len(given):
        return None
    return arguments.in_order(program.name, wanted, named)


def _storable(array: HostArray) -> HostArray:
    if array.dtype.kind == "T":
        return np.array(array.tolist(), str).reshape(array.shape)
    return array if array.dtype.isbuiltin == 1 else array.view(f"V{array.dtype.itemsize}")


def _read(path: Path) -> list[Given]:
    try:
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"PK"):
                return [Given(path.stem, _read_array(file), False)]
            with zipfile.ZipFile(file) as archive:
                return [
                    Given(name.removesuffix(".npy"), _read_array(archive.open(name)), True)
                    for name in archive.namelist()
                ]
    except PermissionError:
        raise
    except Exception as error:  # NumPy's and zipfile's readers have no closed set of errors
        raise InvalidArgumentError(
            f"{path} is not a whole .npy or .npz file of numbers; write it with numpy.save"
        ) from error


def _read_array(file: IO[bytes]) -> HostArray:
    # NumPy saves a float8_e5m2 under a name that it cannot read.
    if b"'descr': '<f1'" in file.read(32) and not file.seek(0):
        file = io.BytesIO(file.read().replace(b"'<f1'", b"'|V1'", 1))
    file.seek(0)
    array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
