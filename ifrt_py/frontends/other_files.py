"""Names the files that people mistake for programs."""

import codecs
import re

from ifrt_py.core.errors import CompileError, InvalidArgumentError

_FROM_JAX = "build the model in JAX and pass it to Program.from_jax"
_FROM_TORCH = "load the module in PyTorch, and pass it to Program.from_torch"
INSTEAD = "it should be StableHLO, HLO, a jax.export, ONNX, or a saved program or executable"
OPEN_WITH_LOAD = "open other kinds of program with Program.load"

# How other files begin, what they are, and what to do.
_OTHER_KINDS = (
    (rb"\Z", "empty", "write it again"),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the file with git lfs pull"),
    (rb"\x93NUMPY", "a NumPy array", "give it as an input, beside a program"),
    (rb"PK\x03\x04.*(data\.pkl|archive_format)", "a PyTorch archive", _FROM_TORCH),
    (rb"PK\x03\x04.*?\.npy", "a .npz file of arrays", "give it as an input, beside a program"),
    (rb"PK\x03\x04", "a zip archive", "unpack it"),
    (rb".{257}ustar", "a tar archive", "unpack it"),
    (rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d", "compressed, but not with gzip", "unpack it"),
    (rb"\x80[\x02-\x05]", "a pickle, which is never opened", "write it with program.save()"),
    (rb".{4}\0{4}\{", "a safetensors file, which holds only weights", _FROM_JAX),
    (rb"GGUF", "a GGUF file, which holds only weights", _FROM_JAX),
    (rb"\x89HDF", "an HDF5 file", _FROM_JAX),
    (rb".{4}TFL3", "a TensorFlow Lite model", "export the model to StableHLO or ONNX"),
    (rb"\x08\x01\x12", "a TensorFlow SavedModel", "export the model to StableHLO or ONNX"),
    (rb"\x89IFRT", "a saved program or executable", OPEN_WITH_LOAD),
    (rb"ML\xefR", "MLIR bytecode", OPEN_WITH_LOAD),
    (rb'\{\s*"(ifrt_ledger|displayTimeUnit)', "a ledger or a trace", "read it with ifrt report"),
    (rb"\s*(\{\s*\"|\[\s*[{\"\d])", "JSON", INSTEAD),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "download the raw file"),
    (rb"(import|from) [\w.]+", "Python source", "pass its function to Program.from_jax"),
    (rb"; ModuleID", "LLVM IR", "take the dump whose name ends in before_optimizations.txt"),
    (rb"(?!\xff\xfe|\xfe\xff).*?[\x00-\x08]", "a binary file of an unknown kind", INSTEAD),
)


class NotAProgramError(CompileError, InvalidArgumentError):  # type: ignore[misc]
    """A file is none of the kinds that hold a program.

    The docs promise both parents: one for a program that cannot be read, and the other for a file
    that is something else.
    """


def identify(head: bytes) -> tuple[str, str] | None:
    """What a file that begins with `head` is, and what to do about it. None for other text."""
    for pattern, kind, remedy in _OTHER_KINDS:
        if re.match(pattern, head.removeprefix(codecs.BOM_UTF8), re.DOTALL):
            return kind, remedy
    return None
