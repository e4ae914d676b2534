"""The weights that an ONNX model keeps in files beside it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ifrt_py.core.errors import DataLossError, InvalidArgumentError, NotFoundError
from ifrt_py.frontends.onnx.schema import text
from ifrt_py.frontends.onnx.weights import OWN_FILE
from ifrt_py.system import files


class Place(NamedTuple):
    """A range of bytes in an external data file."""

    location: str
    offset: int
    length: int


class Tensor(NamedTuple):
    """A tensor in the file `location`, which must have at least `end` bytes."""

    name: str
    location: str
    end: int


def tensors_of(model: Any) -> list[Tensor]:
    """The external tensors of a `ModelProto`, in subgraphs and attributes too."""
    tensors = [*_in_graph(model.graph)]
    for function in model.functions:
        tensors += [*_in_nodes(function.node), *_in_attributes(function.attribute_proto)]
    found = []
    for tensor in tensors:
        if (place := place_of(tensor)) and place.location != OWN_FILE:
            found.append(Tensor(text(tensor.name), place.location, place.offset + place.length))
    return found


def place_of(tensor: Any) -> Place | None:
    """Where the data of a `TensorProto` is, if it is external."""
    if tensor.data_location != tensor.EXTERNAL:
        return None
    entries = {entry.key: text(entry.value) for entry in tensor.external_data}
    offset, length = (int(entries.get(key, 0)) for key in ("offset", "length"))
    return Place(entries.get("location", ""), offset, length)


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


def _in_graph(graph: Any) -> Iterator[Any]:
    yield from _in_nodes(graph.node)
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def _in_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield from _in_attributes(node.attribute)


def _in_attributes(attributes: Iterable[Any]) -> Iterator[Any]:
    """By the fields that are set, as a reader need not heed an attribute's declared type."""
    for attribute in attributes:
        for field, value in attribute.ListFields():
            parts = value if field.name.endswith("s") else [value]
            if field.name in ("t", "tensors"):
                yield from parts
            elif field.name in ("g", "graphs"):
                yield from (tensor for graph in parts for tensor in _in_graph(graph))
            elif field.name in ("sparse_tensor", "sparse_tensors"):
                yield from (tensor for each in parts for tensor in (each.values, each.indices))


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
