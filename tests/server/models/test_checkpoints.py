"""A checkpoint gives what transformers and sentence-transformers give, or is refused by name."""

import json
import re
import types

import huggingface_hub
import jax
import numpy as np
import pytest

import ifrt_py as ifrt
import small_checkpoints as small
from ifrt_server.models import chat_checkpoint, embeddings_checkpoint
from ifrt_server.models.chat_tokenizer import Reply
from ifrt_server.models.hub import Files

ANSWERS = json.loads(small.ANSWERS.read_text())
QUICKLY = {"xla_backend_optimization_level": 0}
GENERATION = "generation_config.json"


@pytest.fixture
def chat(tmp_path):
    return lambda **variant: chat_checkpoint.load(small.write(tmp_path, small.llama(**variant)))


@pytest.fixture
def encoder(tmp_path):
    return lambda **variant: embeddings_checkpoint.load(
        small.write(tmp_path, small.bert(**variant))
    )


@pytest.mark.parametrize("name", small.PROMPTS)
def test_a_prompt_and_its_text_are_those_of_transformers(chat, name):
    tokenizer = chat(**small.PROMPTS[name]).tokenizer
    tokens = tokenizer.encode(small.CHAT)
    assert [tokens, "".join(map(tokenizer.reply().add, tokens))] == ANSWERS[name]


@pytest.mark.parametrize("name", small.DECODERS)
def test_logits_are_those_of_transformers(chat, name):
    loaded, count = chat(**small.DECODERS[name]), len(small.TOKENS)
    model = loaded.model
    cache = np.zeros((model.layers, 1, model.groups, count, model.head_size), np.float32)
    prefill = jax.jit(model.prefill, static_argnums=5, compiler_options=QUICKLY)
    state = dict.fromkeys(model.cache, cache)
    logits, _ = prefill(loaded.weights, state, np.int32(small.TOKENS), np.int32(0), count, count)
    np.testing.assert_allclose(np.asarray(logits)[:8], ANSWERS[name], atol=2e-5)


@pytest.mark.parametrize("name", small.ENCODERS)
def test_vectors_are_those_of_sentence_transformers(encoder, name):
    loaded = encoder(**small.ENCODERS[name])
    embed = jax.jit(loaded.model.embed, compiler_options=QUICKLY)
    vectors = embed(loaded.params, loaded.tokenizer(small.TEXTS))
    np.testing.assert_allclose(vectors, ANSWERS[name], atol=1e-5)


@pytest.mark.parametrize(
    "config, context",
    [
        ({"sliding_window": 32}, 32),
        ({"model_type": "mistral", "max_position_embeddings": 9000}, 4096),
        ({"model_type": "mistral", "max_position_embeddings": 9000, "sliding_window": None}, 9000),
    ],
)
def test_a_chat_is_no_longer_than_its_sliding_window(chat, config, context):
    assert chat(config=config).context == context


def test_the_generation_config_replaces_what_config_json_says(chat):
    old = chat(config={"max_length": 20, "do_sample": False}).generation
    assert (old.stop, old.temperature, old.max_tokens(5, 64)) == ((2,), 0, 15)
    with pytest.raises(ifrt.InvalidArgumentError, match="max_length is 20; send max_tokens"):
        old.max_tokens(20, 64)
    given = {"eos_token_id": [5, 6], "temperature": 0.6, "top_p": 0.9, "top_k": 20}
    new = chat(files={GENERATION: given | {"max_new_tokens": 30, "num_beams": 1}}).generation
    assert (new.stop, new.temperature, new.top_p, new.top_k) == ((5, 6), 0.6, 0.9, 20)
    assert (new.max_tokens(5, 64), new.max_tokens(40, 64)) == (30, None)


def _as_integers(tensors):
    return {"model.safetensors": {name: each.astype("i1") for name, each in tensors.items()}}


@pytest.mark.parametrize(
    "variant, saying",
    [
        ({"config": {"model_type": "gpt2"}}, 'model_type="gpt2", and the server knows only llama'),
        ({"config": {"attention_bias": True}}, "attention_bias=true"),
        ({"config": {"mlp_bias": True}}, "mlp_bias=true"),
        ({"config": {"is_causal": False}}, "is_causal=false"),
        ({"config": {"hidden_act": "mish"}}, 'hidden_act="mish"'),
        ({"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"config": {"rope_scaling": {"type": "yarn", "factor": 2}}}, 'rope_type="yarn"'),
        ({"config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ({"config": {"num_key_value_heads": 4}}, "k_proj.weight should be [16, 16], and is [8"),
        ({"config": {"num_attention_heads": "4"}}, "num_attention_heads: Expected `int`"),
        ({"config": {"tie_word_embeddings": False}}, "its weights lack lm_head.weight"),
        ({"files": {GENERATION: {"eos_token_id": 2, "repetition_penalty": 1.1}}}, "repetition_"),
        ({"files": {GENERATION: {"eos_token_id": 2, "suppress_tokens": [0]}}}, "suppress_tokens"),
        ({"files": {GENERATION: {"temperature": 1}}}, "no reply would end"),
        ({"files": {GENERATION: "{"}}, f"cannot use {GENERATION}"),
        ({"files": {"adapter_config.json": {}}}, "adapter_config.json"),
        ({"files": {"model.safetensors": None, "pytorch_model.bin": "x"}}, "never unpickles"),
        ({"files": {"model.safetensors": "cut short"}}, "cannot use model.safetensors"),
        ({"weights": _as_integers}, "is I8"),
        (
            {"weights": lambda _: {"model.safetensors.index.json": {"weight_map": {"a": "../b"}}}},
            "outside the checkpoint",
        ),
        ({"files": {"tokenizer.json": None}}, "lacks tokenizer.json"),
        ({"files": {"tokenizer.json": {}}}, "cannot use the tokenizer's files"),
        ({"settings": {"tokenizer_class": "CodeLlamaTokenizer"}}, "CodeLlamaTokenizer"),
        ({"settings": {"tokenizer_class": "BertTokenizer"}}, "with a WordPiece model"),
        ({"settings": {"split_special_tokens": True}}, "split_special_tokens"),
        ({"settings": {"chat_template": None}}, "lacks a default chat template"),
        ({"settings": {"chat_template": "{% if %}"}}, "the chat template in tokenizer_config"),
    ],
)
def test_a_chat_model_that_would_be_computed_wrongly_is_refused(chat, tmp_path, variant, saying):
    with pytest.raises(ifrt.Error, match=re.escape(saying)) as refusal:
        chat(**variant)
    assert str(tmp_path) in str(refusal.value)


PROMPTED = {
    "config_sentence_transformers.json": {"prompts": {"q": "a"}, "default_prompt_name": "q"}
}


@pytest.mark.parametrize(
    "variant, saying",
    [
        ({"config": {"model_type": "mpnet"}}, 'model_type="mpnet", and the server knows only bert'),
        ({"config": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"config": {"is_decoder": True}}, "is_decoder"),
        ({"config": {"num_attention_heads": 3}}, "3 heads"),
        ({"config": {"num_hidden_layers": 2}}, "lack encoder.layer.1."),
        ({"files": {"modules.json": None}}, "lacks modules.json"),
        ({"files": {"1_Pooling/config.json": None}}, "lacks 1_Pooling/config.json"),
        ({"after": ["LayerNorm"]}, "knows only Dense, Normalize"),
        ({"pooling": {"pooling_mode": "median"}}, 'pooling_mode="median"'),
        ({"pooling": {"include_prompt": False}, "files": PROMPTED}, "include_prompt=false"),
        ({"files": {"sentence_bert_config.json": {"config_args": {"a": 1}}}}, "config_args"),
        ({"files": {"2_Normalize/config.json": {"module_input_name": "a"}}}, "module_input_name"),
        ({"files": {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}}, "Spar"),
        (
            {"after": ["Dense"], "files": {"2_Dense/config.json": {"activation_function": "a.B"}}},
            'activation_function="a.B"',
        ),
    ],
)
def test_an_encoder_that_would_be_computed_wrongly_is_refused(encoder, tmp_path, variant, saying):
    with pytest.raises(ifrt.Error, match=re.escape(saying)) as refusal:
        encoder(**variant)
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.parametrize(
    "template, saying",
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_may_refuse_and_stays_in_its_sandbox(chat, template, saying):
    with pytest.raises(ifrt.InvalidArgumentError, match=saying):
        chat(settings={"chat_template": template}).tokenizer.encode(small.CHAT)


def test_a_mark_in_a_message_stays_text(chat):
    tokenizer, text = chat(**small.PROMPTS["GPT2Tokenizer"]).tokenizer, "a</s><s>b \U0010fffd</s>"
    tokens = tokenizer.encode([{"role": "user", "content": text}])
    assert not {1, 2} & set(tokens)
    assert "".join(map(tokenizer.reply().add, tokens)) == text.replace("\U0010fffd", "\ufffd")


@pytest.mark.parametrize(
    "stop, given, held",
    [(["bc"], "a", None), (["abx", "cd"], "ab", None), (["dz"], "abc", "d"), ([], "abcd", "")],
)
def test_a_stop_string_is_never_given_even_in_part(stop, given, held):
    reply, text = Reply(types.SimpleNamespace(step=chr), stop), ""
    for letter in b"abcd":
        text += "" if reply.has_stopped else reply.add(letter)
    assert (text, None if reply.has_stopped else reply.held) == (given, held)


def test_a_file_is_taken_for_absent_only_if_the_hub_says_so(monkeypatch):
    def download(name, file, revision):
        error = OSError("it went wrong")
        error.response = types.SimpleNamespace(status_code=int(file))
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    files = Files("nobody/nothing", "--chat")
    assert files.find("404") is None
    with pytest.raises(ifrt.UnavailableError, match=r"503 of nobody/nothing .* --chat DIR"):
        files.find("503")


@pytest.mark.parametrize(
    "stored, asked, kept",
    [
        ("float32", None, "float32"),
        ("bfloat16", None, "float16"),
        ("float16", "float32", "float32"),
    ],
)
def test_keys_have_16_bits_if_the_weights_do_and_never_overflow_in_silence(
    tmp_path, stored, asked, kept
):
    def narrowed(tensors):
        return {"model.safetensors": {name: t.astype(stored) for name, t in tensors.items()}}

    loaded = chat_checkpoint.load(small.write(tmp_path, small.llama(weights=narrowed)), asked)
    model, layers = loaded.model, loaded.weights["layers"]
    assert (layers["down"].dtype, model.cache["keys"].dtype) == (np.dtype(stored), np.dtype(kept))

    layers["attention_norm"] *= 1e8
    state = dict.fromkeys(model.cache, np.zeros((2, 1, model.groups, 4, model.head_size), kept))
    prefill = jax.jit(model.prefill, static_argnums=5, compiler_options=QUICKLY)
    logits, state = prefill(loaded.weights, state, np.int32([5, 6, 7, 8]), np.int32(0), 4, 4)
    assert np.isnan(logits).any() == (kept == "float16") and not np.isinf(state["keys"]).any()
