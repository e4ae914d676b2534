"""What each class of tokenizer in transformers makes of tokenizer.json.

Since transformers 5, a class such as `LlamaTokenizer` takes only the vocabulary from that file.
How it splits text is its own, or comes from tokenizer_config.json.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ifrt_server.models.config import Config

Json = dict[str, Any]


class TokenizerClass(NamedTuple):
    """Attributes:
    model: The kind of vocabulary that it needs.
    tokens: Its special tokens, where the settings name no others.
    parts: Takes the file's model, the settings and the special tokens, and gives what replaces
        the file's own parts.
    """

    model: str
    tokens: Mapping[str, str]
    parts: Callable[[Json, Config, Mapping[str, str]], Json]


def _llama(model: Json, settings: Config, tokens: Mapping[str, str]) -> Json:
    has_prefix = settings.get("add_prefix_space", bool, True)
    scheme = "always" if settings.get("legacy", bool, False) else "first"
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix,
    ]
    return {
        "model": _merges(model) | {"fuse_unk": True, "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme if has_prefix else "never",
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _gpt2(model: Json, settings: Config, tokens: Mapping[str, str]) -> Json:
    has_prefix = settings.get("add_prefix_space", bool, False)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": has_prefix}
    by_bytes |= {"trim_offsets": True, "use_regex": True}
    return {
        "model": _merges(model),
        "normalizer": None,
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
    }


def _bert(model: Json, settings: Config, tokens: Mapping[str, str]) -> Json:
    first, last = ([tokens[n], model["vocab"][tokens[n]]] for n in ("cls_token", "sep_token"))
    return {
        "model": {
            "type": "WordPiece",
            "vocab": model["vocab"],
            "unk_token": tokens["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", bool, True),
            "strip_accents": settings.get("strip_accents", bool, None),
            "lowercase": settings.get("do_lower_case", bool, True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": first, "sep": last},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _merges(model: Json) -> Json:
    return {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]}


AS_THE_FILE_SAYS = ("PreTrainedTokenizer", "TokenizersBackend")
CLASSES = {
    "LlamaTokenizer": TokenizerClass(
        "BPE", {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}, _llama
    ),
    "GPT2Tokenizer": TokenizerClass(
        "BPE", dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"), _gpt2
    ),
    "BertTokenizer": TokenizerClass(
        "WordPiece",
        {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
        _bert,
    ),
}
