"""Answers for test_against_transformers.py. It runs in an environment of its own, as transformers
needs an older `tokenizers` than the server does. Input and output are JSON."""

import json
import sys

import torch
import transformers


def prompt(name, chat):
    """Its tokens, and the text that they decode to."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return [tokens, tokenizer.decode(tokens, skip_special_tokens=True)]


def logits(name, tokens):
    """The first few that follow the last token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model(torch.tensor([tokens])).logits[0, -1, :8].tolist()


def vectors(name, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").encode(texts).tolist()


def replies(name, chats, count):
    """The prompt and the greedy reply of each chat."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found = []
    for chat in chats:
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        (tokens,) = given["input_ids"].tolist()
        (whole,) = model.generate(**given, max_new_tokens=count, do_sample=False).tolist()
        found.append([tokens, whole[len(tokens) :]])
    return found


if __name__ == "__main__":
    json.dump([globals()[kind](*args) for kind, *args in json.load(sys.stdin)], sys.stdout)
