"""The parts of onnx.proto that are read here. The onnx package takes far longer to import."""

from pathlib import Path
from typing import Any

import numpy as np

from ifrt_py.system import protobuf
from ifrt_py.system.once import once

# The dtype of each `TensorProto.DataType` whose name is not NumPy's own in capitals.
_DTYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    "FLOAT8E8M0": "float8_e8m0fnu",
    "FLOAT4E2M1": "float4_e2m1fn",
}


@once
def protos() -> Any:
    """The classes, such as `protos().ModelProto`, with the fields that tools/schemas.py names."""
    return protobuf.classes(Path(__file__).with_name("schema.binpb"))


def text(field: str | bytes) -> str:
    """A field of text, which protobuf gives as bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def dtype_of(element_type: int) -> np.dtype[Any]:
    """The dtype of a `TensorProto.DataType`. Raises `ValueError` if there is none."""
    own = protos().TensorProto.DataType.Name(element_type)
    if (name := _DTYPES.get(own, own.lower())) == "string":
        return np.dtypes.StringDType()
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # which teaches NumPy the names of its types

    if not hasattr(ml_dtypes, name):
        raise ValueError(f"there is no dtype for {own}")
    return np.dtype(name)
