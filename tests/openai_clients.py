"""The ways in which tests call OpenAI's routes on a process of `ifrt serve`."""

import contextlib
import http.client
import json
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from gates import PATIENCE


def user(text):
    return [{"role": "user", "content": text}]


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


class Caller:
    """`served` is what the fixture `serve` gives."""

    def __init__(self, served, token="unused"):
        self.served, self._address = served, served.addresses["http"]
        url = f"http://{self._address}/v1"
        self.client = openai.OpenAI(base_url=url, api_key=token, max_retries=0)

    def chat(self, text, headers=None, **settings):
        settings = {"model": "any", "messages": user(text)} | settings
        return self.client.chat.completions.create(**settings, extra_headers=headers)

    def embed(self, texts, headers=None, **settings):
        create = self.client.embeddings.with_raw_response.create
        return create(model="any", input=texts, extra_headers=headers, **settings)

    def send(self, method, path, body=None, headers=()):
        """Gives the connection, for a `with` block, without waiting for the reply."""
        connection = http.client.HTTPConnection(self._address, timeout=60)
        headers = {"Authorization": f"Bearer {self.client.api_key}", **dict(headers)}
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        return contextlib.closing(connection)

    def post(self, path, body):
        with self.send("POST", path, body) as connection:
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def metric(self, name, **labels):
        with self.send("GET", "/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_for(self, name, holds=bool, **labels):
        """Another process has no events to wait on."""
        deadline = time.monotonic() + PATIENCE
        while not holds(self.metric(name, **labels)):
            assert time.monotonic() < deadline, name
