"""The weights that an ONNX model keeps in files beside it."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ifrt_py.core.errors import DataLossError, InvalidArgumentError, NotFoundError
from ifrt_py.system import files
from ifrt_py.system.protobuf import Message

# For each kind of message in onnx.proto, the fields through which a tensor can be reached.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_NAME, _ENTRIES, _IS_EXTERNAL = 8, 13, 14


class Tensor(NamedTuple):
    """A tensor in the file `location`, which must have at least `end` bytes."""

    name: str
    location: str
    end: int


def tensors_of(model: bytes) -> list[Tensor]:
    """Those that are external, in subgraphs and attributes too."""
    return list(_tensors(Message(model), "model"))


def read(tensors: Sequence[Tensor], model_path: files.FilePath | None) -> dict[str, bytes]:
    """The contents of their files, by location."""
    stored: dict[str, bytes] = {}
    for tensor in tensors:
        if model_path is None:
            raise InvalidArgumentError(
                f"the model keeps {tensor.name!r} in the file {tensor.location!r}, and bytes have "
                "no folder; pass the model's path"
            )
        if tensor.location not in stored:
            with files.explained(path := _path(tensor, Path(model_path)), "read"):
                stored[tensor.location] = path.read_bytes()
        if (size := len(stored[tensor.location])) < tensor.end:
            raise DataLossError(
                f"{model_path}: its external data {tensor.location!r} is cut short: it has "
                f"{size:,} bytes, and {tensor.name!r} ends at {tensor.end:,}; copy it again"
            )
    return stored


def stays_inside(location: str) -> bool:
    """Whether a location names a file in or under the model's folder."""
    path = PurePosixPath(location)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in location)


def _tensors(message: Message, kind: str) -> Iterator[Tensor]:
    if kind == "tensor":
        if message.one(_IS_EXTERNAL):
            entries = {entry.text(1): entry.text(2) for entry in message.children(_ENTRIES)}
            end = int(entries.get("offset", 0)) + int(entries.get("length", 0))
            yield Tensor(message.text(_NAME), entries.get("location", ""), end)
        return
    for number, part in _PARTS[kind].items():
        for data in message.all(number):
            # Most of a model's fields are nodes, and few of those need taking apart.
            if part != "node" or b"location" in data.tobytes():
                yield from _tensors(Message(data), part)


def _path(tensor: Tensor, model: Path) -> Path:
    if stays_inside(tensor.location):
        path = (model.parent / tensor.location).resolve()
        if path.is_relative_to(model.parent.resolve()) or path.parent in _linked(model, path):
            if path.is_file():
                return path
            raise NotFoundError(
                f"{model} lacks its external data: there is no file {tensor.location!r} beside "
                "it; copy that file too"
            )
    raise InvalidArgumentError(
        f"{model} keeps {tensor.name!r} in {tensor.location!r}, which is outside the model's "
        "folder and is not read; save the model with its data beside it"
    )


def _linked(model: Path, data: Path) -> Iterator[Path]:
    """The other folders in which the file `data` may really be, if a link leads to it."""
    yield model.resolve().parent
    # Hugging Face's cache keeps a file in its repository's blobs, or in those that all share.
    for folder in model.parent.resolve().parents:
        if folder.name == "snapshots":
            yield folder.parent / "blobs"
            yield folder.parent.parent / "blobs" / data.name[:2]
