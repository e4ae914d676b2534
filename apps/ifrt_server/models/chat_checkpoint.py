"""Reads a Llama or a Mistral, as transformers' `AutoModelForCausalLM` does."""

from typing import Any

import attrs
import numpy as np

from ifrt_server.models import generation_config
from ifrt_server.models.activations import ACTIVATIONS
from ifrt_server.models.chat_tokenizer import ChatTokenizer
from ifrt_server.models.config import Config, Count, Positive
from ifrt_server.models.hub import Files
from ifrt_server.models.llama import Llama, Weights
from ifrt_server.models.tensors import Tensors, check_plain

# What transformers takes for a field that is not in the file. One that is null stays so.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
}
_NEUTRAL = {
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "attention_chunk_size": None,
}


@attrs.define
class Checkpoint:
    """A model with its text side.

    Attributes:
        context: The most tokens that it was trained for, or that fit its sliding window.
    """

    model: Llama
    weights: Weights
    tokenizer: ChatTokenizer
    generation: generation_config.GenerationConfig
    context: int


def load(name: str, cache_type: str | None = None) -> Checkpoint:
    """`name` is a folder, or else a repository on the hub. A refusal downloads no weights."""
    files = Files(name, "--chat")
    config = files.config("config.json")
    defaults = _DEFAULTS[config.choice("model_type", list(_DEFAULTS))]
    config = attrs.evolve(config, fields={**defaults, **config.fields})
    config.require(_NEUTRAL)
    check_plain(files, config)
    model, generation = _model(config), generation_config.load(files, config)
    # Up to its length, a sliding window hides nothing.
    context = config.get("max_position_embeddings", Count)
    context = min(context, config.get("sliding_window", Count, context))
    tokenizer = ChatTokenizer(files, config)
    weights = _weights(Tensors(files), config, model)
    # transformers keeps the weights' type. float16 rounds less than bfloat16, but ends at 65,504.
    usual = "float16" if weights["layers"]["down"].itemsize == 2 else "float32"
    model = attrs.evolve(model, cache_type=cache_type or usual)
    return Checkpoint(model, weights, tokenizer, generation, context)


def _model(config: Config) -> Llama:
    heads = config.get("num_attention_heads", Count, 32)
    groups = config.get("num_key_value_heads", Count, heads)
    size = config.get("head_dim", Count, config.get("hidden_size", Count, 4096) // heads)
    if heads % groups or size % 2 or not size:
        raise config.damaged(f"it has {heads} heads of size {size}, in {groups} groups")
    return Llama(
        config.get("num_hidden_layers", Count, 32),
        heads,
        groups,
        tuple(_frequencies(config, size).tolist()),
        config.get("rms_norm_eps", float, 1e-6),
        config.choice("hidden_act", list(ACTIVATIONS), "silu"),
    )


def _frequencies(config: Config, size: int) -> Any:
    given = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    rope = attrs.evolve(config, fields={"rope_type": given.get("type"), **given})
    rope.require({"partial_rotary_factor": 1, "full_attention": None, "sliding_attention": None})
    base = rope.get("rope_theta", Positive, config.get("rope_theta", Positive, 10_000.0))
    frequencies = base ** -(np.arange(0, size, 2) / size)
    kind = rope.choice("rope_type", ("default", "linear", "llama3"), "default")
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / rope.get("factor", Positive)
    field = "original_max_position_embeddings"
    trained = rope.get(field, Count, config.get("max_position_embeddings", Count))
    # Slow rotations are slowed further, fast ones are kept, and those between are blended.
    turns = frequencies * config.get(field, Count, trained) / (2 * np.pi)
    kept = np.interp(
        turns, [rope.get(f"{end}_freq_factor", float) for end in ("low", "high")], [0, 1]
    )
    return frequencies * (kept + (1 - kept) / rope.get("factor", Positive))


def _weights(tensors: Tensors, config: Config, model: Llama) -> Weights:
    width, inner = config.get("hidden_size", Count, 4096), config.get("intermediate_size", Count)
    queries, keys = model.heads * model.head_size, model.groups * model.head_size
    layer: dict[str, dict[str, tuple[int, ...]]] = {
        "attention_norm": {"input_layernorm": (width,)},
        "query_key_value": {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
        },
        "output": {"self_attn.o_proj": (width, queries)},
        "feed_forward_norm": {"post_attention_layernorm": (width,)},
        "gate": {"mlp.gate_proj": (inner, width)},
        "up": {"mlp.up_proj": (inner, width)},
        "down": {"mlp.down_proj": (width, inner)},
    }

    def stacked(parts: dict[str, tuple[int, ...]]) -> Any:
        found = [
            tensors.as_stored(f"model.layers.{index}.{name}.weight", *shape)
            for index in range(model.layers)
            for name, shape in parts.items()
        ]
        keeps_type = found[0].ndim == 2 and len({each.dtype for each in found}) == 1
        joined = np.concatenate(found, dtype=None if keeps_type else np.float32)
        return joined.reshape(model.layers, -1, *joined.shape[1:])

    return {
        **_tables(tensors, config, width),
        "final_norm": tensors.read("model.norm.weight", width),
        "layers": {ours: stacked(parts) for ours, parts in layer.items()},
    }


def _tables(tensors: Tensors, config: Config, width: int) -> Weights:
    """Tying only lets one table stand in for a missing other. Two that differ are both used."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if config.get("tie_word_embeddings", bool, False):
        names = [name for name in names if name in tensors] or names
    rows = config.get("vocab_size", Count, 32000)
    first, *others = (tensors.as_stored(name, rows, width) for name in names)
    if others and not np.array_equal(first, others[0]):
        return {"embeddings": first, "unembedding": others[0]}
    return {"embeddings": first}
