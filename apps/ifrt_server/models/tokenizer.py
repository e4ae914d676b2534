"""Makes the tokenizer that transformers' `AutoTokenizer` makes of the same files."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

import ifrt_py as ifrt
from ifrt_server.models.config import Config, damaged
from ifrt_server.models.hub import Files
from ifrt_server.models.tokenizer_classes import AS_THE_FILE_SAYS, CLASSES, Json, TokenizerClass

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In this order they get ids, if they have none.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_NEUTRAL = {"auto_map": None, "split_special_tokens": False, "fix_mistral_regex": False}


class Loaded(NamedTuple):
    """Attributes:
    tokenizer: A `tokenizers.CompiledTokenizer` that neither pads nor truncates.
    settings: Those of tokenizer_config.json.
    special_tokens: By names such as `bos_token`.
    truncation_side: The end of a long text that is cut off.
    """

    tokenizer: Any
    settings: Config
    special_tokens: Mapping[str, str]
    truncation_side: str
    is_bpe: bool


def load(files: Files, config: Config, folder: str = "", *, lowercase: bool = False) -> Loaded:
    """`config` is the model's config.json. With `lowercase`, that comes before all else."""
    if files.find(f"{folder}tokenizer.json") is None:
        raise files.lacks(
            f"{folder}tokenizer.json",
            "to write it, load the tokenizer with transformers and call save_pretrained",
        )
    settings = files.config(f"{folder}tokenizer_config.json", is_optional=True)
    settings.require(_NEUTRAL | {"fast_tokenizer_files": None})
    try:
        return _load(files, folder, config, settings, lowercase)
    except ifrt.Error:
        raise
    except Exception as error:  # tokenizers raises plain exceptions
        raise damaged(files.name, "the tokenizer's files", repr(error)) from error


def _load(files: Files, folder: str, config: Config, settings: Config, lowercase: bool) -> Loaded:
    import tokenizers

    content: Json = files.json(f"{folder}tokenizer.json", dict)
    kind = _class_of(config, settings, content)
    given = {**(kind.tokens if kind else {}), **settings.fields}
    if "added_tokens_decoder" not in given:  # an older layout, with a file for each kind of token
        given |= files.config(f"{folder}special_tokens_map.json", is_optional=True).fields
    if content.get("padding"):
        given.setdefault("pad_token", content["padding"]["pad_token"])
    named, unnamed = _special_tokens(given)
    texts = {name: token["content"] for name, token in named.items()}
    added = _added_tokens(files, folder, given, content, [*named.values(), *unnamed])

    side = (content.get("truncation") or {}).get("direction", "right").lower()
    content |= {"padding": None, "truncation": None}
    if kind is not None:
        content |= kind.parts(content["model"], settings, texts) | {"added_tokens": []}
    if lowercase:
        steps = [{"type": "Lowercase"}, *filter(None, [content.get("normalizer")])]
        content["normalizer"] = {"type": "Sequence", "normalizers": steps}
    known = {token["content"] for token in (*content["added_tokens"], *added)}
    added += [token for token in (*named.values(), *unnamed) if token["content"] not in known]

    plan = tokenizers.Tokenizer.from_str(msgspec.json.encode(content).decode())
    plan.add_tokens(
        [tokenizers.AddedToken(t["content"], **{f: t[f] for f in _FLAGS if f in t}) for t in added]
    )
    side = settings.choice("truncation_side", ("left", "right"), side)
    return Loaded(plan.compile(), settings, texts, side, "merges" in content["model"])


def _class_of(config: Config, settings: Config, content: Json) -> TokenizerClass | None:
    """None if tokenizer.json is taken as it is."""
    source = settings if settings.fields.get("tokenizer_class") else config
    model_type = config.get("model_type", str)
    default = "BertTokenizer" if model_type == "bert" else "TokenizersBackend"
    name = source.get("tokenizer_class", str, default).removesuffix("Fast")
    parts = str([part for key, part in content.items() if key not in ("model", "added_tokens")])
    # In these two cases, transformers does not believe the name.
    if model_type == "mistral" or (name == "LlamaTokenizer" and "'ByteLevel'" in parts):
        return None
    if name in AS_THE_FILE_SAYS:
        return None
    if name not in CLASSES:
        known = ", ".join([*CLASSES, "PreTrainedTokenizerFast"])
        raise source.refusal("tokenizer_class", f"the server knows only {known}")
    kind = CLASSES[name]
    if (content["model"].get("type", kind.model), content.get("version")) != (kind.model, "1.0"):
        reason = f"{name} needs a tokenizer.json of version 1.0 with a {kind.model} model"
        raise source.refusal("tokenizer_class", reason, "set it to PreTrainedTokenizerFast")
    return kind


def _special_tokens(given: Json) -> tuple[dict[str, Json], list[Json]]:
    """Those that have a name, and the others."""

    def as_token(value: str | Json) -> Json:
        return ({"content": value} if isinstance(value, str) else value) | {"special": True}

    extra = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
    named = {name: given.get(name) for name in (*_ROLES, *given) if name.endswith("_token")}
    if isinstance(extra, dict):
        named, extra = named | extra, []
    tokens = {n: as_token(v) for n, v in named.items() if v and isinstance(v, str | dict)}
    return tokens, list(map(as_token, extra))


def _added_tokens(
    files: Files, folder: str, given: Json, content: Json, special: list[Json]
) -> list[Json]:
    """Those that the files give an id, in the order of those."""
    marks = {token["content"] for token in special}
    if "added_tokens_decoder" in given:
        by_id = {int(number): token for number, token in given["added_tokens_decoder"].items()}
    else:
        older = files.config(f"{folder}added_tokens.json", is_optional=True).fields
        by_id = {n: {"content": text, "special": text in marks} for text, n in older.items()}
        by_id |= {token["id"]: token for token in content["added_tokens"]}
    return [by_id[number] for number in sorted(by_id)]
