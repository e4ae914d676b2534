"""Finds a checkpoint's files: in a folder of the user's, or on the Hugging Face hub."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import ifrt_py as ifrt
from ifrt_server.models.config import Config, damaged

MAX_TEXT_BYTES = 2**28

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Files:
    """Each file is downloaded once, and all are of one revision.

    Args:
        name: A folder, or else a repository on the hub.
        option: The flag that takes a folder, for the remedy in an error.
    """

    def __init__(self, name: str | Path, option: str) -> None:
        self.name, self._option = str(name), option
        self.is_local = Path(name).is_dir()
        self._revision: str | None = None
        is_path = isinstance(name, Path) or Path(name).exists()
        if not self.is_local and (is_path or not _REPOSITORY.fullmatch(self.name)):
            raise ifrt.NotFoundError(
                f"{self.name!r} is not a folder; give {option} a checkpoint's folder, "
                "or its name on the Hugging Face hub"
            )

    def find(self, file: str) -> Path | None:
        """None only if the checkpoint is known to lack it. A guess could change the answers."""
        if (inside := PurePosixPath(file)).is_absolute() or ".." in inside.parts:
            raise damaged(self.name, file, "it is outside the checkpoint")
        if self.is_local:
            path = Path(self.name, inside)
            return path if path.is_file() or path.is_symlink() else None
        if (found := self._fetch(str(inside))) is not None:
            self._revision = found.parents[len(inside.parts) - 1].name
        return found

    def path(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise self.lacks(file, f"give {self._option} a whole checkpoint")
        return found

    def lacks(self, file: str, remedy: str) -> ifrt.Error:
        where = "" if self.is_local else " on the Hugging Face hub"
        if not self.is_local and self._revision is None:  # nothing of it has been found
            remedy = f"check the name, or {remedy}"
        return ifrt.NotFoundError(f"{self.name}{where} lacks {file}; {remedy}")

    def text(self, file: str) -> str:
        path = self.path(file)
        try:
            if path.stat().st_size > MAX_TEXT_BYTES:
                raise ValueError(f"it has over {MAX_TEXT_BYTES >> 20} MiB")
            return path.read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise damaged(self.name, file, error) from None

    def json(self, file: str, kind: type) -> Any:
        text = self.text(file).removeprefix("\ufeff")
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise damaged(self.name, file, error) from None
        if not isinstance(content, kind):
            raise damaged(self.name, file, f"it should hold a {kind.__name__}")
        return content

    def config(self, file: str, *, is_optional: bool = False) -> Config:
        """An optional file that is not there has no fields."""
        is_absent = is_optional and self.find(file) is None
        return Config(self.name, file, {} if is_absent else self.json(file, dict))

    def _fetch(self, file: str) -> Path | None:
        try:
            import huggingface_hub as hub
            from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
        except ImportError as error:
            raise ifrt.UnavailableError(
                f'{error}; a download needs: pip install ".[examples]" in a checkout'
            ) from error
        try:
            cached = hub.try_to_load_from_cache(self.name, file, revision=self._revision)
            if cached is not None:  # a path, or a mark that there is no such file
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(self.name, file, revision=self._revision))
        except Exception as error:
            cause = error.__cause__ or error
            # A mirror may not say what it is that it lacks.
            status = getattr(getattr(cause, "response", None), "status_code", None)
            others = RepositoryNotFoundError, RevisionNotFoundError
            if status == 404 and not isinstance(error, others) and not isinstance(cause, others):
                return None
            first_line = str(cause).partition("\n")[0]
            raise ifrt.UnavailableError(
                f"cannot download {file} of {self.name} from the Hugging Face hub ({first_line}); "
                f"check the name and the network, or pass {self._option} DIR with a local copy"
            ) from error
