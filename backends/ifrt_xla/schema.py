"""The parts of XLA's protocol buffers that this backend edits."""

from pathlib import Path
from typing import Any

from ifrt_py.extend.helpers import once, protobuf


@once
def protos() -> Any:
    """The classes, such as `HloModuleProto`, with the fields that tools/schemas.py names."""
    return protobuf.classes(Path(__file__).with_name("schema.binpb"))
