"""Turns texts into the `tokens` of `Bert.embed`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

import ifrt_py as ifrt


class EmbeddingsTokenizer:
    """`tokenizer` is a `tokenizers.CompiledTokenizer`.

    Attributes:
        max_tokens: How many of a text's tokens the model reads.
        prompt: What goes before each text.
    """

    def __init__(
        self, tokenizer: Any, max_tokens: int, side: Any, prompt: str, vocabulary: int
    ) -> None:
        import tokenizers

        self.max_tokens, self.prompt = max_tokens, prompt
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._truncation = tokenizers.Truncation(max_tokens, direction=side)
        self._kept = slice(max_tokens) if side == "right" else slice(-max_tokens, None)

    def __call__(
        self, sentences: Sequence[str | list[int]], length: int | None = None
    ) -> dict[str, npt.NDArray[np.int32]]:
        """One row for each sentence or list of ids, padded to `length` or else to the longest."""
        rows = list(map(self._ids, sentences))
        longest = max(map(len, rows))
        if length is not None and longest > length:
            raise ifrt.InvalidArgumentError(f"a sentence has {longest} tokens, more than {length}")
        ids, mask = np.zeros((2, len(rows), length or longest), np.int32)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        return {"ids": ids, "mask": mask}

    def _ids(self, given: str | list[int]) -> list[int]:
        """A list is taken as the tokenizer's own output, with its prompt and special tokens."""
        if isinstance(given, str):
            given = self._tokenizer.encode(self.prompt + given, truncation=self._truncation).ids
        assert isinstance(given, list)
        if not given:
            raise ifrt.InvalidArgumentError("an input has no tokens; send some text")
        if max(given) >= self._vocabulary:  # the device would read another row, and say nothing
            raise ifrt.InvalidArgumentError(
                f"an input has the token {max(given)}, and the model's are less than "
                f"{self._vocabulary}; send text, or use the model's own tokenizer"
            )
        return given[self._kept]
