"""Writes ifrt_onnxruntime/c_api_table.py: `python tools/onnxruntime_table.py onnxruntime_c_api.h`.

The header is in ONNX Runtime's releases for C, and not in its wheel. Any version from 1.25 will do,
as functions are only ever added at the end of the table.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TABLE = Path(__file__).parent.parent / "backends/ifrt_onnxruntime/c_api_table.py"

WANTED = """
    AddExternalInitializersFromFilesInMemory AddRunConfigEntry AddSessionConfigEntry
    CreateCpuMemoryInfo CreateEnv CreateRunOptions CreateSession CreateSessionFromArray
    CreateSessionOptions CreateTensorAsOrtValue CreateTensorWithDataAsOrtValue CreateValue
    DisableCpuMemArena GetAllocatorWithDefaultOptions GetAvailableProviders GetErrorMessage
    GetResizedStringTensorElementBuffer GetRunConfigEntry GetStringTensorContent
    GetStringTensorDataLength GetTensorElementTypeAndShapeDataReference GetTensorMutableData
    GetValue GetValueCount GetValueType HasValue ReleaseAvailableProviders ReleaseRunOptions
    ReleaseSession ReleaseSessionOptions ReleaseStatus ReleaseValue Run RunOptionsEnableProfiling
    RunOptionsGetRunTag RunOptionsSetRunLogSeverityLevel RunOptionsSetRunTag RunOptionsSetTerminate
    SessionOptionsAppendExecutionProvider SetIntraOpNumThreads SetOptimizedModelFilePath
    SetSessionGraphOptimizationLevel SetSessionLogSeverityLevel
"""
PREAMBLE = '''"""Some functions of `struct OrtApi`. tools/onnxruntime_table.py wrote this."""

from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple


class Status:
    """Stands for an `OrtStatus*` as a result, which is null if the call succeeded."""


class Function(NamedTuple):
    """A function's place in the table, and its types."""

    place: int
    result: Any
    arguments: tuple[Any, ...]


'''


def declarations(header: str) -> Iterator[tuple[str, str, list[str]]]:
    """The name, the result and the parameters of each member of `struct OrtApi`, in order."""
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    body = code.partition("struct OrtApi {")[2].partition("\n};")[0]
    for member in " ".join(body.split()).split(";")[:-1]:
        # Annotations, such as _In_reads_(count), say nothing about types.
        member = re.sub(r"\b_[A-Z]\w*_\b(\([^)]*\))?", "", member).strip()
        if found := re.match(r"ORT_CLASS_RELEASE\((\w+)\)", member):
            yield f"Release{found[1]}", "void", ["void*"]
        elif found := re.match(r"ORT_API2_STATUS\((.*)\)", member):
            name, *parameters = found[1].split(",")
            yield name.strip(), "OrtStatus*", parameters
        elif found := re.match(r"ORT_API_T\((.*)\)", member):
            result, name, *parameters = found[1].split(",")
            yield name.strip(), result, parameters
        elif found := re.match(r"(.*?)\(ORT_API_CALL\* (\w+)\)\((.*)\)", member):
            yield found[2], found[1], found[3].split(",")
        else:
            raise ValueError(f"cannot read the declaration {member!r}")


def ctype(declaration: str) -> str:
    """The name in `ctypes` of a parameter's or a result's type."""
    if re.match(r"\s*const (char|ORTCHAR_T)\*(?!\*| const)", declaration):
        return "c_char_p"
    if "*" in declaration:
        return "c_void_p"
    kind = declaration.replace("enum ", "").split()[0]
    if kind.startswith(("Ort", "ONNX", "GraphOptimizationLevel")):  # an enum
        return "c_int"
    return {"void": "None", "size_t": "c_size_t", "int": "c_int"}[kind]


def table(header: str) -> str:
    """The module's source."""
    found = {name: (place, *types) for place, (name, *types) in enumerate(declarations(header))}
    rows = []
    for name in sorted(WANTED.split(), key=lambda name: found[name][0]):
        place, result, parameters = found[name]
        arguments = ", ".join(map(ctype, parameters)) + "," * (len(parameters) == 1)
        returned = "Status" if result == "OrtStatus*" else ctype(result)
        rows.append(f'"{name}": Function({place}, {returned}, ({arguments})),\n')
    return f"{PREAMBLE}FUNCTIONS = {{\n{''.join(rows)}}}\n"


if __name__ == "__main__":
    TABLE.write_text(table(Path(sys.argv[1]).read_text()))
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", TABLE], check=True)
