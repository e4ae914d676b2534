"""Turns a conversation into tokens by the model's own template, and tokens into a reply."""

import re
from collections.abc import Sequence
from typing import Any

from ifrt_server.models import chat_template, tokenizer
from ifrt_server.models.config import Config
from ifrt_server.models.hub import Files

_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# In a private use area. While the template is filled in, they fence the marks in a message.
_OPEN, _CLOSE = "\U0010fffc", "\U0010fffd"


class ChatTokenizer:
    """`config` is the model's config.json."""

    def __init__(self, files: Files, config: Config) -> None:
        loaded = tokenizer.load(files, config)
        # That takes back spaces, which a stream has sent by then.
        if not loaded.is_bpe or loaded.settings.get(_CLEANS_BPE, bool, False):
            loaded.settings.require({"clean_up_tokenization_spaces": False})
        self._tokenizer = loaded.tokenizer
        self._render = chat_template.load(files, loaded.settings, loaded.special_tokens)
        added = self._tokenizer.added_tokens.values()
        marks = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._marks = re.compile("|".join(map(re.escape, marks)) or "(?!)")

    def encode(self, messages: chat_template.Messages) -> list[int]:
        """The prompt. A mark such as `<|im_end|>` inside a message stays text, and ends no turn."""
        fenced = [{name: self._fenced(text) for name, text in each.items()} for each in messages]
        text = self._render(fenced)
        return [
            token
            for index, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", text))
            for token in self._tokenizer.encode(
                part, add_special_tokens=False, encode_special_tokens=index % 2 == 1
            ).ids
        ]

    def reply(self, stop: Sequence[str] = ()) -> "Reply":
        return Reply(self._tokenizer.decode_stream(skip_special_tokens=True), stop)

    def _fenced(self, content: str) -> str:
        plain = re.sub(f"[{_OPEN}{_CLOSE}]", "\ufffd", content)
        return self._marks.sub(lambda mark: _OPEN + mark[0] + _CLOSE, plain)


class Reply:
    """The text of tokens as they come, up to the first of the `stop` strings."""

    def __init__(self, decoder: Any, stop: Sequence[str]) -> None:
        self._decoder, self._stop = decoder, stop
        self.held = ""  # what may yet turn out to be the start of a stop string
        self.has_stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        text = self.held + (self._decoder.step(token) or "")
        if ends := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(ends)]
        starts = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stop))
        certain = next(starts, len(text))
        self.held = text[certain:]
        return text[:certain]
