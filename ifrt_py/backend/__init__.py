"""The contract that a backend implements. docs/backends.md builds one."""

from ifrt_py.backend.base import Backend
from ifrt_py.backend.buffer_array import BufferArray
from ifrt_py.backend.conformance import Conformance, Gap
from ifrt_py.backend.executable import BaseExecutable, Shortcut
from ifrt_py.backend.host import host_processor
from ifrt_py.backend.launch import Completion, Launch, RequestFacts
from ifrt_py.backend.option import Option
from ifrt_py.backend.packing import Pack, Packing
from ifrt_py.backend.synchronous import Executable
from ifrt_py.backend.timing import Probe, Timing
from ifrt_py.backend.tracer import Tracer
from ifrt_py.core.device import SimpleDevice, device_label
from ifrt_py.core.payload import Payload
from ifrt_py.core.signature import Signature

__all__ = [
    "Backend",
    "BaseExecutable",
    "BufferArray",
    "Completion",
    "Conformance",
    "Executable",
    "Gap",
    "Launch",
    "Option",
    "Pack",
    "Packing",
    "Payload",
    "Probe",
    "RequestFacts",
    "Shortcut",
    "Signature",
    "SimpleDevice",
    "Timing",
    "Tracer",
    "device_label",
    "host_processor",
]
