"""Hugging Face's architectures, small and with random weights. `make test-torch` runs these."""

import pytest

import ifrt_py as ifrt
from torch_modules import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
SWIN = {"patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
TEXT = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "length"}}
PAIR = TEXT | {"decoder_input_ids": {0: "batch", 1: "target"}}
IMAGE, NO_CACHE = {"pixel_values": {0: "batch"}}, {"use_cache": False}
MODELS = {
    "bert": (SMALL | {"intermediate_size": 32}, TEXT, {}),
    "gpt2": (SMALL | {"bos_token_id": 0, "eos_token_id": 0}, TEXT, NO_CACHE),
    "llama": (SMALL | {"intermediate_size": 32, "num_key_value_heads": 1}, TEXT, NO_CACHE),
    "t5": ({"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}, PAIR, NO_CACHE),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGE, {}),
    "vit": (SMALL | {"intermediate_size": 32, "image_size": 32, "patch_size": 8}, IMAGE, {}),
    "swin": (SWIN | {"image_size": 32}, IMAGE, {}),
}


def model(name):
    config = transformers.AutoConfig.for_model(name, **MODELS[name][0])
    return transformers.AutoModel.from_config(config).eval()


def inputs(names, rows, length, masked=0):
    every = {
        "input_ids": torch.randint(50, (rows, length)),
        "attention_mask": (torch.arange(length) < length - masked).long().repeat(rows, 1),
        "decoder_input_ids": torch.randint(50, (rows, length // 2 + 1)),
        "pixel_values": torch.randn(rows, 3, 32, 32),
    }
    return {name: every[name] for name in names}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_own_answers_at_other_sizes(client, name):
    net, (_, shapes, flags) = model(name), MODELS[name]
    program = ifrt.Program.from_torch(net, **inputs(shapes, 2, 5), dynamic_shapes=shapes, **flags)
    executable = client.compile(program)
    for sizes in (1, 1), (3, 9, 2):
        given = inputs(shapes, *sizes)
        assert_close(executable(**given)["last_hidden_state"], net(**given, **flags)[0])


@pytest.mark.parametrize(("name", "side"), [("bert", "right"), ("llama", "left")])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_examples_with_padding_lead_to_no_row_that_is_all_padding(client, name, side):
    net, flags, given = model(name), MODELS[name][2], inputs(TEXT, 3, 6)
    mask = torch.arange(6) < torch.tensor([[6], [1], [2]])
    given["attention_mask"] = (mask if side == "right" else mask.flip(1)).long()
    program = ifrt.Program.from_torch(net, **given, dynamic_shapes=TEXT, **flags)
    assert_close(client.compile(program)(**given)["last_hidden_state"], net(**given, **flags)[0])


def test_the_error_about_a_cache_gives_both_cures():
    net, given = model("gpt2"), inputs(TEXT, 2, 5)
    with pytest.raises(ifrt.CompileError, match=r"pass use_cache=False .* config\.use_cache"):
        ifrt.Program.from_torch(net, **given)
    net.config.use_cache = False
    assert len(ifrt.Program.from_torch(net, **given).outputs) == 1
