"""Finds a pretrained model's files, for the examples and the benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from ifrt_server.models.hub import Files


def model_folder(repository: str, files: Sequence[str]) -> Path:
    """A download of those files of `repository`, made once."""
    paths = list(map(Files(repository, "--model").path, files))
    return paths[0].parents[len(Path(files[0]).parts) - 1]
