"""Checkpoints beside their references. `make test-transformers` installs those and runs these."""

import json
import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest

import small_checkpoints as small
from ifrt_py import serving
from ifrt_server.models import chat_checkpoint, embeddings_checkpoint
from ifrt_server.openai.embedder import compile_buckets

PYTHON = os.environ.get("IFRT_TRANSFORMERS_PYTHON")

pytestmark = pytest.mark.skipif(not PYTHON, reason="make test-transformers runs this")

CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ünïcödé 你好 🙂"}],
    [
        {"role": "user", "content": "Write a function that reverses a list."},
        {"role": "assistant", "content": "In which language?"},
        {"role": "user", "content": "Python.\n\n  Use a loop.\n\n1. Test it with  2 lists."},
    ],
    [{"role": "user", "content": "Sum this up: " + "The night train was late again. " * 40}],
]
TEXTS = ["Hello.", "  Ünïcödé 你好 🙂\n", "A [SEP] <mask> B", "The night train was late. " * 120]


def ask(*questions):
    oracle = [PYTHON, Path(__file__).with_name("transformers_oracle.py")]
    return json.loads(subprocess.check_output(oracle, input=json.dumps(questions), text=True))


def test_the_answers_that_the_quick_tests_expect_are_those_of_the_libraries(tmp_path):
    kinds = [
        ("prompt", small.llama, small.PROMPTS, small.CHAT),
        ("logits", small.llama, small.DECODERS, small.TOKENS),
        ("vectors", small.bert, small.ENCODERS, small.TEXTS),
    ]
    questions = {
        name: (kind, small.write(tmp_path / f"{kind}{index}", make(**variant)), given)
        for kind, make, variants, given in kinds
        for index, (name, variant) in enumerate(variants.items())
    }
    found = dict(zip(questions, ask(*questions.values()), strict=True))
    found |= {name: np.round(found[name], 6).tolist() for name in small.DECODERS | small.ENCODERS}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in found.items())
    (new := tmp_path / "answers.json").write_text(f"{{\n{lines}\n}}\n")
    kept, remedy = (
        json.loads(small.ANSWERS.read_text()),
        f"to accept them: cp {new} {small.ANSWERS}",
    )
    assert list(kept) == list(found), remedy
    for name, answer in found.items():
        if name in small.PROMPTS:
            assert kept[name] == answer, remedy
        else:
            np.testing.assert_allclose(kept[name], answer, atol=1e-5, err_msg=remedy)


def test_prompts_and_greedy_tokens_are_those_of_transformers(client):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts, replies = zip(*ask(("replies", name, CHATS, 64))[0], strict=True)
    loaded = chat_checkpoint.load(name)
    assert tuple(map(loaded.tokenizer.encode, CHATS)) == prompts
    stop = loaded.generation.stop
    parts = loaded.weights, loaded.model.prefill, loaded.model.step, loaded.model.cache
    with serving.Engine(client, *parts, sizes={"slots": [1, 4], "context": [128, 512]}) as engine:
        streams = [engine.generate(prompt, 64, stop=stop) for prompt in prompts]
    for stream, reply in zip(streams, replies, strict=True):
        assert list(stream) == [token for token in reply if token not in stop] != []


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_vectors_are_those_of_sentence_transformers(client, name):
    loaded = embeddings_checkpoint.load(name)
    sizes = {"batch": [len(TEXTS)], "length": [loaded.tokenizer.max_tokens]}
    buckets = compile_buckets(client, loaded.model, loaded.params, sizes)
    (expected,) = ask(("vectors", name, TEXTS))
    np.testing.assert_allclose(buckets(loaded.tokenizer(TEXTS)), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", small.ENCODERS)
def test_each_small_encoder_is_shown_to_batch_and_then_gives_the_same(client, tmp_path, name):
    loaded = embeddings_checkpoint.load(small.write(tmp_path, small.bert(**small.ENCODERS[name])))
    sizes = {"batch": [1, 4], "length": [4, loaded.tokenizer.max_tokens]}
    buckets = compile_buckets(client, loaded.model, loaded.params, sizes)
    with warnings.catch_warnings(action="error"):
        serving.Queue(buckets, batching=serving.Batching()).close()
    expected = json.loads(small.ANSWERS.read_text())[name]
    np.testing.assert_allclose(buckets(loaded.tokenizer(small.TEXTS)), expected, atol=1e-5)
