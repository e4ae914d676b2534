"""What the command line says about OpenAI's routes. Importing this loads no model's code."""

import os
from collections.abc import Sequence
from pathlib import Path

import attrs

BATCH_SIZES = (1, 2, 4, 8, 16)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ifrt-py"


@attrs.frozen
class Checkpoints:
    """`chat` and `embeddings` are each a name on the hub, a folder, or None.

    Attributes:
        slots: How many chats run at once.
        context: The most tokens of one chat.
        lengths: Those to compile for embeddings, or None for up to the most that the model reads.
        cache: The folder that keeps what was compiled.
        pack: A narrower arithmetic for the weights' products, or None.
        prefix_cache: The MiB for the states of ended chats, or 0.
        kv_type: That of a chat's keys and values, or None to go by the weights.
    """

    chat: str | None
    embeddings: str | None
    slots: int
    context: int
    batch_sizes: Sequence[int]
    lengths: Sequence[int] | None
    cache: Path
    pack: str | None = None
    prefix_cache: int = 0
    kv_type: str | None = None

    def __bool__(self) -> bool:
        return self.chat is not None or self.embeddings is not None
