"""A model from the hub, whose replies take long enough to hang up on."""

import signal

import openai
import pytest

import ifrt_profiling
from openai_clients import Caller, text_of, user

pytestmark = [pytest.mark.model, pytest.mark.slow, pytest.mark.long]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Write a long story about a lighthouse."


def test_a_session_from_the_first_answer_to_sigterm(serve):
    settings = "--http 0 --slots 2 --context 128 --max-waiting 0 --tenant-header X-Tenant"
    served = serve("--chat", MODEL, *settings.split(), "--cache", "cache", "--ledger", "ledger")
    server = Caller(served)

    def chat(text, key, **settings):
        headers = {"X-Request-ID": key, "X-Tenant": "acme"}
        return server.chat(text, headers, temperature=0, **settings)

    assert [model.id for model in server.client.models.list()] == [MODEL]
    whole = chat("What is the capital of France?", "whole")
    assert whole.choices[0].message.content == "The capital of France is Paris."
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (37, 7)
    stopped = chat("What is the capital of France?", "stopped", stop="l of F", stream=True)
    assert text_of(stopped) == "The capita"
    again = chat("What is the capital of France?", "again")
    other = server.chat("What is the capital of France?", {"X-Tenant": "globex"}, temperature=0)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (again, other)] == [32, 0]
    assert again.choices[0].message == other.choices[0].message == whole.choices[0].message

    body, headers = {"messages": user(STORY), "temperature": 0}, {"X-Request-ID": "left plain"}
    streamed = chat(STORY, "left stream", stream=True)
    with streamed, server.send("POST", "/v1/chat/completions", body, headers):
        server.wait_for("ifrt_server_in_flight", lambda count: count == 2)
        with pytest.raises(openai.RateLimitError):
            chat("Hello", "full")
    server.wait_for("ifrt_server_in_flight", lambda count: count == 0)

    last = chat(STORY, "drained", stream=True, max_tokens=40)
    served.process.send_signal(signal.SIGTERM)
    assert list(last)[-1].choices[0].finish_reason == "length"
    assert served.process.wait(60) == 0

    books = ifrt_profiling.load(served.folder / "ledger")
    expected = dict.fromkeys(["whole", "stopped", "drained"], "ok") | {"full": "refused"}
    expected |= {"left stream": "cancelled", "left plain": "cancelled"}
    assert {key: books.request(key).outcome for key in expected} == expected
    drained = books.request("drained")
    assert (drained.generation.tokens, drained.custom_options["tenant"]) == (40, "acme")
    assert all(books.request(key).generation.tokens < 80 for key in ("left stream", "left plain"))
