"""Tiny checkpoints in the layout of Hugging Face, and variants that each change the answers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ANSWERS = Path(__file__).parent / "server/models/answers.json"
"""What the real libraries give for each variant. `make test-transformers` checks the file."""

WIDTH = 16
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
SAY = "{{ messages[-1].content }}"
CHAT = [
    {"role": "system", "content": "b<é"},
    {"role": "user", "content": "ab a  12 b"},
]
TOKENS = [1, 5, 9, 4, 4, 17, 30, 2, 8, 11, 6, 7]
TEXTS = ["Hello", "the OVEN is hot é", "old new " * 12 + "hot"]


def write(folder, files):
    """A file that is None is left out."""
    for name, content in files.items():
        if content is None:
            continue
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors") and isinstance(content, dict):
            save_file(content, path, {"format": "pt"})
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text, encoding="utf-8")
    return str(folder)


def random(shapes):
    chance = np.random.RandomState(0)  # whose numbers never change
    return {name: chance.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}


def tokenizer(model, special=(), **parts):
    added = [{"id": model["vocab"][t], "content": t, "special": True, **FLAGS} for t in special]
    absent = ("truncation", "padding", "normalizer", "post_processor", "decoder", "pre_tokenizer")
    return {
        "version": "1.0",
        **dict.fromkeys(absent),
        "added_tokens": added,
        "model": model,
    } | parts


def numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def _pieces():
    """As Llama 2's file, in which a normalizer marks the spaces."""
    tokens = ["<unk>", "<s>", "</s>", *"▁ab12", "▁a", "▁ab", *(f"<0x{n:02X}>" for n in range(256))]
    model = {"type": "BPE", "vocab": numbered(tokens), "merges": ["▁ a", "▁a b"]}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    bos, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    model |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    return tokenizer(model, tokens[:3], normalizer=normalizer, post_processor=adds_bos)


def _bytes():
    """As SmolLM2's file, which splits off each digit."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = ["<unk>", "<s>", "</s>", *map(chr, [*printable, *range(256, 324)]), "ĠĠ", "12"]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    steps = [{"type": "Digits", "individual_digits": True}, level]
    model = {"type": "BPE", "vocab": numbered(tokens), "merges": ["Ġ Ġ", "1 2"]}
    splitting = {"type": "Sequence", "pretokenizers": steps}
    return tokenizer(model, tokens[:3], pre_tokenizer=splitting, decoder=level)


def llama(config=(), settings=(), tables=("model.embed_tokens",), files=(), weights=None):
    """The files of a Llama. `weights` takes its tensors, and gives the files that hold them."""
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 272,
        "max_position_embeddings": 64,
        "eos_token_id": 2,
        "tie_word_embeddings": True,
    } | dict(config)
    head = config.get("head_dim", WIDTH // 4)
    layer = {
        "self_attn.q_proj": (4 * head, WIDTH),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (2 * head, WIDTH)),
        "self_attn.o_proj": (WIDTH, 4 * head),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (24, WIDTH)),
        "mlp.down_proj": (WIDTH, 24),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
    }
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    shapes |= {"model.norm": (WIDTH,)} | dict.fromkeys(tables, (config["vocab_size"], WIDTH))
    tensors = random({f"{name}.weight": shape for name, shape in shapes.items()})
    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": SAY}
    return {
        "config.json": config,
        "tokenizer.json": _pieces(),
        "tokenizer_config.json": plain | dict(settings),
        **(weights(tensors) if weights else {"model.safetensors": tensors}),
        **dict(files),
    }


def _in_shards(tensors):
    import ml_dtypes

    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    shards = {
        file: {n: t.astype(ml_dtypes.bfloat16) for n, t in tensors.items() if places[n] == file}
        for file in places.values()
    }
    return shards | {"model.safetensors.index.json": {"metadata": {}, "weight_map": places}}


def _template(text, files=(), **settings):
    return {"settings": {"chat_template": text, **settings}, "files": files}


_TURNS = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
_TWO = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a" + SAY}]
_BYTES = {"tokenizer.json": _bytes()}
_LATER = {"id": 266, "content": "<x>", "special": False, **FLAGS}
_BOTH = ("model.embed_tokens", "lm_head")
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

PROMPTS = {
    "no BOS but the template's": _template(SAY, bos_token="<s>", add_bos_token=True),
    "tools is none": _template("{% if tools is not none or documents is not none %}b{% endif %}a"),
    "the jinja file wins": _template("b", {"chat_template.jinja": "a" + SAY}),
    "the default of several": _template(_TWO),
    "the generation tag": _template("{% generation %}" + SAY + "{% endgeneration %}"),
    "tojson": _template("{{ messages[0] | tojson }}"),
    "blocks are trimmed": _template("  {% for m in messages %}\na\n  {% break %}\n{% endfor %}\n"),
    "special_tokens_map": _template(_TURNS, {"special_tokens_map.json": {"bos_token": "<s>"}}),
    "special_tokens_map is stale": _template(
        _TURNS,
        {"special_tokens_map.json": {"bos_token": "</s>"}},
        bos_token={"__type": "AddedToken", "content": "<s>"},
        added_tokens_decoder={},
    ),
    "a token that only the settings have": _template(
        "a<x> b{{ image_token }}<z>",
        added_tokens_decoder={"266": {"content": "<x>", "rstrip": True, "special": True}},
        image_token="<y>",
        additional_special_tokens=["<z>"],
    ),
    "added_tokens.json": _template("a <x>b", {"added_tokens.json": {"<x>": 266}}),
    "LlamaTokenizer": _template(_TURNS, tokenizer_class="LlamaTokenizer"),
    "LlamaTokenizer, legacy": _template(_TURNS, tokenizer_class="LlamaTokenizerFast", legacy=True),
    "LlamaTokenizer, no prefix": _template(
        SAY, tokenizer_class="LlamaTokenizer", add_prefix_space=False
    ),
    "LlamaTokenizer, an added token": _template(
        "a<x>b",
        {"tokenizer.json": _pieces() | {"added_tokens": [*_pieces()["added_tokens"], _LATER]}},
        tokenizer_class="LlamaTokenizer",
    ),
    "LlamaTokenizer over bytes": _template(SAY, _BYTES, tokenizer_class="LlamaTokenizer"),
    "LlamaTokenizer for a Mistral": _template(_TURNS, tokenizer_class="LlamaTokenizer")
    | {"config": {"model_type": "mistral"}},
    "GPT2Tokenizer": _template(_TURNS, _BYTES, tokenizer_class="GPT2Tokenizer"),
    "GPT2Tokenizer, a prefix": _template(
        _TURNS, _BYTES, tokenizer_class="GPT2Tokenizer", add_prefix_space=True
    ),
}
DECODERS = {
    "tied": {},
    "tied, with a head of its own": {"tables": _BOTH},
    "tied, with only the head": {"tables": ["lm_head"]},
    "untied, in shards of bfloat16, with wide heads and llama3": {
        "config": {
            "tie_word_embeddings": False,
            "head_dim": 8,
            "rope_theta": 50.0,
            "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32},
        },
        "tables": _BOTH,
        "weights": _in_shards,
    },
    "a Mistral, with gelu, its own epsilon and slower rotations": {
        "config": {
            "model_type": "mistral",
            "hidden_act": "gelu",
            "rms_norm_eps": 0.1,
            "sliding_window": len(TOKENS),
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 20.0},
        }
    },
}

_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] hello the oven is hot old new e é query :".split()  # noqa: SIM905


def bert(config=(), settings=(), pooling=(), after=("Normalize",), files=(), rename=str, inside=""):
    """The files of a BERT for sentence-transformers, whose encoder's are in the folder `inside`."""
    config = {
        "model_type": "bert",
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": len(_WORDS),
        "max_position_embeddings": 20,
    } | dict(config)
    rows = {"word": len(_WORDS), "position": config["max_position_embeddings"], "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in rows.items()}
    layer, inner = "encoder.layer.0.", config["intermediate_size"]
    squares = ("self.query", "self.key", "self.value", "output.dense")
    parts = {f"{layer}attention.{name}": (WIDTH, WIDTH) for name in squares}
    parts |= {f"{layer}intermediate.dense": (inner, WIDTH), f"{layer}output.dense": (WIDTH, inner)}
    for name in ("embeddings", f"{layer}attention.output", f"{layer}output"):
        parts[f"{name}.LayerNorm"] = (WIDTH,)
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    model = {"type": "WordPiece", "vocab": numbered(_WORDS), "unk_token": "[UNK]"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    encoder = {
        "config.json": config,
        "model.safetensors": {rename(name): each for name, each in random(shapes).items()},
        "tokenizer.json": tokenizer(model, _WORDS[:5], pre_tokenizer={"type": "WhitespaceSplit"}),
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"} | dict(settings),
    }
    modules = [
        {
            "name": str(index),
            "path": f"{index}_{kind}" if index else inside,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(["Transformer", "Pooling", *after])
    ]
    return {
        **{str(Path(inside, name)): content for name, content in encoder.items()},
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH} | dict(pooling),
        **dict(files),
    }


def _older(name):
    name = name.replace("LayerNorm.weight", "LayerNorm.gamma")
    return "bert." + name.replace("LayerNorm.bias", "LayerNorm.beta")


def _dense(folder, inputs, outputs, **config):
    shapes = {"linear.weight": (outputs, inputs)}
    shapes |= {"linear.bias": (outputs,)} if config.get("bias", True) else {}
    return {
        f"{folder}/config.json": {"in_features": inputs, "out_features": outputs} | config,
        f"{folder}/model.safetensors": random(shapes),
    }


_FLAGGED = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token")
_IDENTITY = "torch.nn.modules.linear.Identity"

ENCODERS = {
    "mean": {},
    "cls, with other heads, relu and its own epsilon": {
        "config": {"num_attention_heads": 4, "hidden_act": "relu", "layer_norm_eps": 0.1},
        "pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    },
    "every other pooling, not normalized": {
        "pooling": {f"pooling_mode_{flag}": True for flag in _FLAGGED},
        "after": [],
    },
    "dense layers, and fewer dimensions": {
        "pooling": {"pooling_mode": ["mean", "cls"]},
        "after": ["Dense", "Normalize", "Dense"],
        "files": _dense("2_Dense", 2 * WIDTH, 8)
        | _dense("4_Dense", 8, 6, bias=False, activation_function=_IDENTITY)
        | {"config_sentence_transformers.json": {"truncate_dim": 4}},
    },
    "a prompt, capitals, and a text's last tokens": {
        "settings": {"do_lower_case": False, "model_max_length": 9, "truncation_side": "left"},
        "files": {
            "config_sentence_transformers.json": {
                "prompts": {"query": "query: "},
                "default_prompt_name": "query",
            }
        },
    },
    "an older layout, and its tokenizer as the file has it": {
        "config": {"hidden_act": "gelu_new"},
        "settings": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"},
        "rename": _older,
        "inside": "0_Transformer",
        "files": {
            "0_Transformer/sentence_bert_config.json": {"max_seq_length": 7, "do_lower_case": True}
        },
    },
}
