"""Small tools that this project's backends and profiler share, so that each is written once.

None of them touches a client's state. They may change in any release.
"""

from ifrt_py.core import checks, custom_calls, native
from ifrt_py.core.arguments import copy_failure, from_scalar
from ifrt_py.core.device import has_one_stream
from ifrt_py.core.memory import append_memory_stats
from ifrt_py.core.tables import printable, table_text
from ifrt_py.system import files, protobuf, reentry
from ifrt_py.system.files import OWNER_ONLY, FilePath
from ifrt_py.system.heap import release_free_memory
from ifrt_py.system.once import once
from ifrt_py.system.threads import OwnThread

__all__ = [
    "OWNER_ONLY",
    "FilePath",
    "OwnThread",
    "append_memory_stats",
    "checks",
    "copy_failure",
    "custom_calls",
    "files",
    "from_scalar",
    "has_one_stream",
    "native",
    "once",
    "printable",
    "protobuf",
    "reentry",
    "release_free_memory",
    "table_text",
]
