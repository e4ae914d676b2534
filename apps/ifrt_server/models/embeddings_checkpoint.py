"""Reads a BERT, as `SentenceTransformer` does."""

from pathlib import Path

import attrs

from ifrt_server.models import bert_weights, sentence_modules, tokenizer
from ifrt_server.models.activations import ACTIVATIONS
from ifrt_server.models.bert import Bert, Params
from ifrt_server.models.config import Config, Count, Positive, damaged
from ifrt_server.models.embeddings_tokenizer import EmbeddingsTokenizer
from ifrt_server.models.hub import Files
from ifrt_server.models.tensors import Tensors, check_plain

_NEUTRAL = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": None,
}


@attrs.define
class Checkpoint:
    """A model with its text side."""

    model: Bert
    params: Params
    tokenizer: EmbeddingsTokenizer


def load(name: str | Path, option: str = "--embeddings") -> Checkpoint:
    """`name` is a folder, or else a repository on the hub. `option` is the flag that gave it."""
    files = Files(name, option)
    encoder, pooler, *later = sentence_modules.listed(files)
    config = files.config(f"{encoder.folder}config.json")
    config.choice("model_type", ["bert"])
    config.require(_NEUTRAL)
    check_plain(files, config, encoder.folder)
    heads = config.get("num_attention_heads", Count, 12)
    if (width := config.get("hidden_size", Count, 768)) % heads:
        raise config.damaged(f"its hidden_size of {width} does not divide into {heads} heads")

    whole = files.config("config_sentence_transformers.json", is_optional=True)
    whole.require({"model_type": "SentenceTransformer"})
    texts = _tokenizer(files, encoder, config, _default_prompt(whole))
    pooling = sentence_modules.pooling(files, pooler, has_prompt=bool(texts.prompt))
    steps = sentence_modules.Steps(width * len(pooling))
    for module in later:
        steps.add(files, module)
    model = Bert(
        heads,
        config.get("layer_norm_eps", float, 1e-12),
        config.choice("hidden_act", list(ACTIVATIONS), "gelu"),
        pooling,
        tuple(steps.names),
        min(steps.width, whole.get("truncate_dim", Count, steps.width)),
    )
    params = bert_weights.read(Tensors(files, encoder.folder), config)
    return Checkpoint(model, params | ({"dense": steps.dense} if steps.dense else {}), texts)


def _default_prompt(whole: Config) -> str:
    if (name := whole.get("default_prompt_name", str, None)) is None:
        return ""
    prompts = {"query": "", "document": "", **whole.get("prompts", dict[str, str | None], {})}
    if name not in prompts:
        raise whole.damaged(f"its default_prompt_name {name!r} is not among its prompts")
    return prompts[name] or ""


def _tokenizer(
    files: Files, encoder: sentence_modules.Module, config: Config, prompt: str
) -> EmbeddingsTokenizer:
    settings = sentence_modules.encoder_settings(files, encoder)
    lowercase = settings.get("do_lower_case", bool, False)
    loaded = tokenizer.load(files, config, encoder.folder, lowercase=lowercase)
    if any(loaded.tokenizer.encode("a").type_ids):
        raise damaged(files.name, "tokenizer.json", "it gives one text a token type other than 0")
    positions = config.get("max_position_embeddings", Count, 512)
    by_tokenizer = loaded.settings.get("model_max_length", Positive, positions)
    most = int(min(positions, settings.get("max_seq_length", Count, by_tokenizer)))
    vocabulary = config.get("vocab_size", Count, 30522)
    return EmbeddingsTokenizer(loaded.tokenizer, most, loaded.truncation_side, prompt, vocabulary)
