"""`--chat` and `--embeddings` in a real process, with OpenAI's own client and tiny checkpoints."""

import http.server
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import openai
import pytest
from click.testing import CliRunner
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import ifrt_cli
import ifrt_profiling
import small_checkpoints as small
from ifrt_server.models import embeddings_checkpoint
from openai_clients import Caller, text_of, user

pytestmark = pytest.mark.slow

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
TEXTS = ["Hello", "the oven is hot", "é 你好", "old " * 40, "a", "new"]
HEAVY = ["old " * 100] * 16
WORDS = small.numbered("? ask </s> one two three loop fail broken toss".split())  # noqa: SIM905
# The logits that follow each word. All others are far below.
SCRIPT = {
    "ask": {"one": 0},
    "one": {"two": 0},
    "two": {"three": 0},
    "three": {"</s>": 0},
    "loop": {"loop": 3, "one": 0.75},
    "fail": {"broken": 0},
    "toss": {"one": 0.2, "two": 0.1, "three": 0},
}


def scripted(tensors):
    """Layers that add nothing, so that only the latest word counts."""
    words = np.eye(len(WORDS), small.WIDTH, dtype="f4")
    words[WORDS["broken"]] = np.nan
    head = np.full_like(words, -100)
    for word, logits in SCRIPT.items():
        head[[WORDS[each] for each in logits], WORDS[word]] = list(logits.values())
    tensors = {name: each * 0 for name, each in tensors.items()}
    tensors["model.norm.weight"] += small.WIDTH**-0.5
    return {
        "model.safetensors": tensors | {"model.embed_tokens.weight": words, "lm_head.weight": head}
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    words = {"type": "WordLevel", "unk_token": "?", "vocab": WORDS}
    files = {
        "tokenizer.json": small.tokenizer(words, ["</s>"], pre_tokenizer={"type": "Whitespace"}),
        "generation_config.json": {"eos_token_id": WORDS["</s>"], "do_sample": False, "top_k": 2},
    }
    config = {"vocab_size": len(WORDS), "max_position_embeddings": 20, "num_hidden_layers": 1}
    small.write(folder / "talker", small.llama(config, files=files, weights=scripted))
    # So wide that long texts keep it busy.
    wide = {"intermediate_size": 2**12, "max_position_embeddings": 200}
    small.write(folder / "encoder", small.bert(wide))
    return folder


@pytest.fixture(scope="module")
def start(serve, models):
    settings = "--http 0 --batch-sizes 4 --lengths 16,128 --max-waiting 7 --ledger ledger.jsonl"
    paths = "--embeddings", models / "encoder", "--cache", models / "cache"

    def start(*more):
        with mock.patch.dict(os.environ, XLA_FLAGS="--xla_backend_optimization_level=0"):  # quicker
            return serve(*settings.split(), *paths, *more)

    return start


@pytest.fixture(scope="module")
def server(start, models):
    return Caller(start("scale.onnx", "--chat", models / "talker", "--slots", "2"))


def said(reply):
    return reply.choices[0].message.content, reply.choices[0].finish_reason


def test_a_chat_comes_whole_or_as_a_stream(server):
    whole = server.chat("? ask")
    assert (said(whole), whole.model) == (("one two three", "stop"), "talker")
    usage = whole.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (2, 3, 5)
    chunks = list(server.chat("? ask", stream=True, stream_options={"include_usage": True}))
    assert (text_of(chunks), chunks[-1].usage) == ("one two three", usage)
    first, last = chunks[0].choices[0], chunks[-2].choices[0]
    assert (first.delta.role, last.finish_reason) == ("assistant", "stop")
    for limit in "max_tokens", "max_completion_tokens":
        assert said(server.chat("ask", **{limit: 2})) == ("one two", "length")
    assert text_of(server.chat("ask", stop="o th", stream=True)) == "one tw"


def test_the_checkpoint_says_how_to_sample_where_the_request_does_not(server):
    def tossed(**settings):
        return [said(server.chat("toss", max_tokens=1, seed=n, **settings))[0] for n in range(12)]

    assert set(tossed()) == {"one"} == set(tossed(temperature=1, top_p=0.1))
    assert set(sampled := tossed(temperature=1)) == {"one", "two"}
    assert sampled == tossed(temperature=1)


def test_penalties_are_openais_and_reach_no_other_request(server):
    cases = [
        ({}, "loop " * 7),
        ({"frequency_penalty": 1}, "loop loop loop one two three"),
        ({"presence_penalty": 2}, "loop " * 7),
        ({"presence_penalty": 2, "frequency_penalty": 0.5}, "loop one two three"),
    ] * 4
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda case: server.chat("loop loop", max_tokens=7, **case[0]), cases)
        assert [said(reply)[0] for reply in replies] == [text.strip() for _, text in cases]


def test_a_replys_id_finds_its_request_with_its_user_and_its_outcome(server):
    expected = {
        server.chat("ask", user="ann").id: ("ann", "ok"),
        list(server.chat("ask", user="ann", stream=True, stop="two"))[-1].id: ("ann", "ok"),
        server.chat("ask", {"X-Request-ID": "k" * 600}).id: (None, "ok"),
        server.embed("Hello", user="bob").parse().id: ("bob", "ok"),
    }
    broken = server.chat("fail", user="ann", stream=True)
    expected[next(broken).id] = ("ann", "failed")
    with pytest.raises(openai.APIError, match="NaN"):
        next(broken)
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat("ask", user="last", temperature=3)
    expected[refusal.value.request_id] = ("last", "refused")

    def is_written(_):
        return refusal.value.request_id in (server.served.folder / "ledger.jsonl").read_text()

    server.wait_for("ifrt_requests_total", is_written)
    server.wait_for("ifrt_requests_total", tenant="bob", outcome="ok")
    books = ifrt_profiling.load(server.served.folder / "ledger.jsonl")
    found = {key: books.request(key) for key in expected}
    assert {k: (r.custom_options.get("tenant"), r.outcome) for k, r in found.items()} == expected


def test_one_process_serves_both_and_a_model_file(server):
    assert [model.id for model in server.client.models.list()] == ["talker", "encoder"]
    assert server.client.models.retrieve("encoder").id == "encoder"
    with pytest.raises(openai.NotFoundError, match="only talker and encoder"):
        server.client.models.retrieve("other")
    x = {"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}
    _, reply = server.post("/v2/models/scale/infer", {"inputs": [x]})
    assert reply["outputs"][0]["data"] == [2, 4, 6]
    # No note says that requests run alone, and nothing else is logged.
    assert re.fullmatch(r"(\d of \d shapes ready\n)+", server.served.errors)


def test_the_openai_client_gets_the_models_embeddings(server, models):
    loaded = embeddings_checkpoint.load(models / "encoder")
    tokens = loaded.tokenizer(TEXTS)
    quickly = {"xla_backend_optimization_level": 0}
    expected = jax.jit(loaded.model.embed, compiler_options=quickly)(loaded.params, tokens)
    for settings in ({}, {"encoding_format": "float"}):
        reply = server.embed(TEXTS, **settings).parse()
        assert [item.index for item in reply.data] == list(range(len(TEXTS)))
        np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
        assert reply.usage.prompt_tokens == tokens["mask"].sum()
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        each = [reply.parse().data[0].embedding for reply in pool.map(server.embed, TEXTS)]
    np.testing.assert_allclose(each, expected, atol=1e-5)
    server.wait_for("ifrt_executions_total", lambda count: count > 9, executable="embed")


def test_it_takes_tokens_a_null_format_and_more_inputs_than_the_queue_holds(server):
    ids, expected = [2, 5, 3], server.embed("Hello").parse().data[0].embedding
    for given, count in ((ids, 1), ([ids, ids], 2), (["Hello"] * 100, 100)):
        _, reply = server.post(EMBEDDINGS, {"input": given, "encoding_format": None})
        vectors = [item["embedding"] for item in reply["data"]]
        np.testing.assert_allclose(vectors, [expected] * count, atol=1e-5)


def test_a_reply_carries_its_request_id_and_its_times(server):
    key = '<b>"007", 100%</b>'
    headers = server.embed("Hello", {"X-Request-ID": key}).headers
    times = {n: float(ms) for n, ms in re.findall(r"(\w+);dur=([\d.]+)", headers["Server-Timing"])}
    assert headers["X-Request-ID"] == key == server.chat("ask", {"X-Request-ID": key}).id
    assert list(times) == ["tokenize", "queue", "model", "total"]
    assert 0 < times["model"] < times["total"]


@pytest.mark.parametrize("call", [Caller.chat, Caller.embed])
def test_a_missed_deadline_is_504_and_names_the_request(server, call):
    with pytest.raises(openai.InternalServerError, match="hurried") as caught:
        call(server, "ask", {"X-Timeout-Ms": "0", "X-Request-ID": "hurried"})
    assert caught.value.status_code == 504
    with pytest.raises(openai.BadRequestError, match="X-Timeout-Ms"):
        call(server, "ask", {"X-Timeout-Ms": "soon"})


def test_bad_input_is_refused_with_the_reason(server):
    ask = {"messages": user("ask")}
    for path, body, status, saying in [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b'{"a":' + b"[" * 100_000, 400, "not valid JSON"),
        (CHAT, b'{"a": "\xff"}', 400, "not valid JSON"),
        (CHAT, b"[]", 400, "Expected `object`"),
        (CHAT, b" " * (2**20 + 1), 413, "1048576"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, 400, "messages[0].role"),
        (CHAT, ask | {"max_tokens": 100}, 400, "limit is 16 tokens"),
        (CHAT, ask | {"n": 2}, 400, "cannot apply n;"),
        (CHAT, ask | {"tools": [{}]}, 400, "cannot apply tools"),
        (CHAT, ask | {"frequency_penalty": 3}, 400, "frequency_penalty"),
        (CHAT, ask | {"stop": list("abcde")}, 400, "stop"),
        (CHAT, ask | {"user": 7}, 400, "user"),
        ("/v1/other", b"", 404, CHAT),
        (EMBEDDINGS, b'{"input": "\\ud800"}', 400, "not valid JSON"),
        (EMBEDDINGS, {"model": "any"}, 400, "missing required field `input`"),
        (EMBEDDINGS, {"input": []}, 400, "length >= 1"),
        (EMBEDDINGS, {"input": ["a", ""]}, 400, "input[1]"),
        (EMBEDDINGS, {"input": [[2, 2**70]]}, 400, "less than 16"),
        (EMBEDDINGS, {"input": ["a", 5]}, 400, "numbers among texts"),
        (EMBEDDINGS, {"input": "a", "dimensions": 5}, 400, "16 dimensions"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, 400, "at most 2048"),
        (EMBEDDINGS, {"input": "a" * 9000}, 400, "8192"),
        (EMBEDDINGS, {"input": "old " * 200}, 400, "largest bucket has length 128"),
        (EMBEDDINGS, {"input": "a" * 2**20}, 413, "1048576"),
    ]:
        given, reply = server.post(path, body)
        assert (given, reply["error"]["type"]) == (status, "invalid_request_error"), reply
        assert saying in reply["error"]["message"]


def test_a_client_that_hangs_up_takes_its_work_out_of_the_queue(server):
    with server.send("POST", EMBEDDINGS, {"input": HEAVY * 100, "user": "gone"}):
        server.wait_for("ifrt_server_waiting", route=EMBEDDINGS)
    server.wait_for("ifrt_requests_total", tenant="gone", outcome="cancelled")
    assert server.metric("ifrt_server_waiting") == 0


def test_overload_is_429_and_the_rest_are_answered(server):
    def status(_):
        try:
            return server.embed(HEAVY[:8], user="flood").status_code
        except openai.RateLimitError as error:
            assert error.response.headers["Retry-After"] == "1"
            assert error.type == "rate_limit_error"
            return error.status_code

    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(status, range(16)))
    assert set(statuses) == {200, 429}
    refused = {"tenant": "flood", "outcome": "refused"}
    server.wait_for("ifrt_requests_total", lambda count: count == statuses.count(429), **refused)


@pytest.mark.parametrize(
    "line, saying",
    [
        ("--chat a/b --grpc 0", "add --http 8000"),
        ("--embeddings a/b --slots 2 --http 0", "--slots needs --chat MODEL"),
        ("--embeddings a/b --lengths 8,x --http 0", "as in 1,4,16"),
        ("--chat ./absent --http 0", "'./absent' is not a folder; give --chat"),
        ("--chat encoder --http 0", 'cannot serve encoder: config.json has model_type="bert"'),
        ("--embeddings encoder --http 0 --otlp-endpoint nowhere", "should be a URL"),
    ],
)
def test_a_wrong_command_is_refused_in_one_line(models, line, saying, monkeypatch):
    monkeypatch.chdir(models)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    done = CliRunner().invoke(ifrt_cli.main, ["serve", *line.split()])
    assert done.exit_code and saying in done.stderr and done.stderr.count("\n") == 1


@pytest.fixture
def collector():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                collector.spans += (span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        yield collector
        collector.shutdown()


def test_behind_a_proxy_from_the_token_to_sigterm_and_the_callers_trace(start, collector, tmp_path):
    (token := tmp_path / "token").write_text("t" * 16)
    endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
    served = start("--token-file", token, "--tenant-header", "X-Org", "--otlp-endpoint", endpoint)
    for call in (stranger := Caller(served)).client.models.list, lambda: stranger.embed("Hello"):
        with pytest.raises(openai.AuthenticationError):
            call()
    server = Caller(served, token.read_text())
    with pytest.raises(openai.NotFoundError, match="--chat MODEL"):
        server.chat("ask")
    unnamed = server.embed("Hello", user="other").parse().id

    trace_id, parent_id = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    headers = {"X-Request-ID": "req-42", "traceparent": f"00-{trace_id}-{parent_id}-01"}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.embed, HEAVY * 4, headers | {"X-Org": "acme"}, user="other")
        server.wait_for("ifrt_server_waiting")
        served.process.send_signal(signal.SIGTERM)
        assert len(reply.result().parse().data) == 64
        assert served.process.wait(60) == 0

    books = ifrt_profiling.load(served.folder / "ledger.jsonl")
    tenants = [books.request(key).custom_options.get("tenant") for key in ("req-42", unnamed)]
    assert tenants == ["acme", None]
    spans = [span for span in collector.spans if span.trace_id.hex() == trace_id]
    executions = [span for span in spans if span.name == "execute embed"]
    (request,) = (span for span in spans if span.parent_span_id.hex() == parent_id)
    assert (len(executions), request.name) == (16, "request")
    for span in executions:
        assert span.parent_span_id == request.span_id
        attributes = {item.key: item.value.string_value for item in span.attributes}
        assert attributes["ifrt.profiling_key"] == "req-42"
