"""Sets up cpp/plain_run.cc, which spares programs of plain tensors a dozen calls through ctypes."""

from typing import Any

import numpy as np

from ifrt_onnxruntime import values
from ifrt_onnxruntime.c_api import api
from ifrt_onnxruntime.session import Session
from ifrt_py import Program
from ifrt_py.extend.helpers import native


def of(session: Session, program: Program) -> Any:
    """A `PlainRun`, or None if `values.run` has to do the work."""
    extension, ort = native.extension("ifrt_onnxruntime"), api()
    if extension is None or not all(map(values.is_plain, (*program.inputs, *program.outputs))):
        return None
    inputs, outputs = (
        [(spec.path, values.element_type(spec.dtype), spec.dtype) for spec in specs]
        for specs in (program.inputs, program.outputs)
    )
    return extension.PlainRun(
        ort.addresses, ort.memory, session, inputs, outputs, np.empty, ort.check
    )
