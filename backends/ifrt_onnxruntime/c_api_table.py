"""Some functions of `struct OrtApi`. tools/onnxruntime_table.py wrote this."""

from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple


class Status:
    """Stands for an `OrtStatus*` as a result, which is null if the call succeeded."""


class Function(NamedTuple):
    """A function's place in the table, and its types."""

    place: int
    result: Any
    arguments: tuple[Any, ...]


FUNCTIONS = {
    "GetErrorMessage": Function(2, c_char_p, (c_void_p,)),
    "CreateEnv": Function(3, Status, (c_int, c_char_p, c_void_p)),
    "CreateSession": Function(7, Status, (c_void_p, c_char_p, c_void_p, c_void_p)),
    "CreateSessionFromArray": Function(
        8, Status, (c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)
    ),
    "Run": Function(
        9, Status, (c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p)
    ),
    "CreateSessionOptions": Function(10, Status, (c_void_p,)),
    "SetOptimizedModelFilePath": Function(11, Status, (c_void_p, c_char_p)),
    "DisableCpuMemArena": Function(19, Status, (c_void_p,)),
    "SetSessionLogSeverityLevel": Function(22, Status, (c_void_p, c_int)),
    "SetSessionGraphOptimizationLevel": Function(23, Status, (c_void_p, c_int)),
    "SetIntraOpNumThreads": Function(24, Status, (c_void_p, c_int)),
    "CreateRunOptions": Function(39, Status, (c_void_p,)),
    "RunOptionsSetRunLogSeverityLevel": Function(41, Status, (c_void_p, c_int)),
    "RunOptionsSetRunTag": Function(42, Status, (c_void_p, c_char_p)),
    "RunOptionsGetRunTag": Function(45, Status, (c_void_p, c_void_p)),
    "RunOptionsSetTerminate": Function(46, Status, (c_void_p,)),
    "CreateTensorAsOrtValue": Function(48, Status, (c_void_p, c_void_p, c_size_t, c_int, c_void_p)),
    "CreateTensorWithDataAsOrtValue": Function(
        49, Status, (c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p)
    ),
    "GetTensorMutableData": Function(51, Status, (c_void_p, c_void_p)),
    "GetStringTensorDataLength": Function(53, Status, (c_void_p, c_void_p)),
    "GetStringTensorContent": Function(
        54, Status, (c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)
    ),
    "GetValueType": Function(67, Status, (c_void_p, c_void_p)),
    "CreateCpuMemoryInfo": Function(69, Status, (c_int, c_int, c_void_p)),
    "GetAllocatorWithDefaultOptions": Function(78, Status, (c_void_p,)),
    "GetValue": Function(80, Status, (c_void_p, c_int, c_void_p, c_void_p)),
    "GetValueCount": Function(81, Status, (c_void_p, c_void_p)),
    "CreateValue": Function(82, Status, (c_void_p, c_size_t, c_int, c_void_p)),
    "ReleaseStatus": Function(93, None, (c_void_p,)),
    "ReleaseSession": Function(95, None, (c_void_p,)),
    "ReleaseValue": Function(96, None, (c_void_p,)),
    "ReleaseRunOptions": Function(97, None, (c_void_p,)),
    "ReleaseSessionOptions": Function(100, None, (c_void_p,)),
    "GetAvailableProviders": Function(125, Status, (c_void_p, c_void_p)),
    "ReleaseAvailableProviders": Function(126, Status, (c_void_p, c_int)),
    "AddSessionConfigEntry": Function(130, Status, (c_void_p, c_char_p, c_char_p)),
    "AddRunConfigEntry": Function(165, Status, (c_void_p, c_char_p, c_char_p)),
    "HasValue": Function(192, Status, (c_void_p, c_void_p)),
    "SessionOptionsAppendExecutionProvider": Function(
        216, Status, (c_void_p, c_char_p, c_void_p, c_void_p, c_size_t)
    ),
    "GetResizedStringTensorElementBuffer": Function(
        252, Status, (c_void_p, c_size_t, c_size_t, c_void_p)
    ),
    "AddExternalInitializersFromFilesInMemory": Function(
        279, Status, (c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
    ),
    "GetRunConfigEntry": Function(373, c_char_p, (c_void_p, c_char_p)),
    "GetTensorElementTypeAndShapeDataReference": Function(
        414, Status, (c_void_p, c_void_p, c_void_p, c_void_p)
    ),
    "RunOptionsEnableProfiling": Function(415, Status, (c_void_p, c_char_p)),
}
