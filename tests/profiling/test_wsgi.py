"""The WSGI middleware, checked against the standard by `wsgiref`."""

import io
from wsgiref import util, validate

import pytest

import ifrt_py as ifrt
from ifrt_profiling import Ledger
from ifrt_profiling.wsgi import RequestMiddleware
from ifrt_py.extend import AMBIENT, REQUEST

TEXT = [("Content-Type", "text/plain")]


class Call:
    """What a server does, one step at a time."""

    def __init__(self, app, tenant=lambda headers: headers.get("x-tenant"), **headers):
        environ = {"QUERY_STRING": "", "wsgi.file_wrapper": util.FileWrapper, **headers}
        util.setup_testing_defaults(environ)
        self.middleware = RequestMiddleware(app, tenant=tenant)
        self.body = validate.validator(self.middleware)(environ, self._start)

    def _start(self, status, headers, error=None):
        self.status, self.headers = status, dict(headers)
        return io.BytesIO().write

    def read(self):
        try:
            return b"".join(self.body)
        finally:
            self.body.close()


def streaming(environ, start_response):
    start_response("200 OK", TEXT)
    try:
        for name in ("profiling_key", "tenant"):
            yield str(AMBIENT.get().get(name)).encode()
    finally:
        environ.get("test.closed", []).append(REQUEST.get() is not None)


@pytest.fixture
def ledger():
    with Ledger() as ledger:
        yield ledger


def test_two_streams_on_one_thread_stay_apart_and_inherit_nothing(ledger):
    with ifrt.request("the server's", tenant="nobody"):
        first = Call(streaming, HTTP_X_REQUEST_ID="é".encode().decode("latin-1"))
        second = Call(streaming, HTTP_X_REQUEST_ID="b", HTTP_X_TENANT="acme")
        assert [next(first.body), next(second.body)] == ["é".encode(), b"b"]
        assert AMBIENT.get() == {"profiling_key": "the server's", "tenant": "nobody"}
        assert [first.read(), second.read()] == [b"None", b"acme"]
    assert first.headers["x-request-id"].encode("latin-1").decode() == "é"
    assert second.headers["server-timing"].startswith("total;dur=")
    assert [ledger.request(key).outcome for key in "éb"] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("status", "outcome"),
    [("302 Found", "ok"), ("404 No", "refused"), ("500 Oh", "failed"), ("504 Late", "deadline")],
)
def test_the_outcome_follows_the_status(ledger, status, outcome):
    call = Call(lambda environ, start: (start(status, TEXT), [b"text"])[1])
    assert call.read() == b"text"
    assert ledger.request(call.headers["x-request-id"]).outcome == outcome


def test_a_reply_that_the_server_stops_reading_is_cancelled_unless_it_was_whole(ledger):
    def sized(environ, start_response):
        start_response("200 OK", [*TEXT, ("Content-Length", "4")])
        yield b"text"

    closed = []
    for key, app in (("cut", streaming), ("whole", sized)):
        call = Call(app, HTTP_X_REQUEST_ID=key, **{"test.closed": closed})
        next(call.body), call.body.close()
    assert [each.outcome for each in ledger.requests()] == ["cancelled", "ok"] and closed == [True]


def test_an_exception_reaches_the_server_and_is_the_outcome(ledger):
    def midway(environ, start_response):
        start_response("200 OK", TEXT)
        yield b"some"
        raise KeyError("midway")

    for call in (
        lambda: Call(midway).read(),
        lambda: Call(lambda environ, start: {}["at once"]),
        lambda: Call(streaming, tenant=lambda headers: headers["x-tenant"]),
    ):
        with pytest.raises(KeyError):
            call()
    assert [(each.outcome, each.error) for each in ledger.requests()] == [
        ("failed", f"KeyError: '{text}'") for text in ("midway", "at once", "x-tenant")
    ]
    assert REQUEST.get() is None


@pytest.mark.parametrize("body", [[b"a list"], util.FileWrapper(io.BytesIO(b"a file"))])
def test_the_server_gets_a_list_or_its_own_file_as_it_is(body):
    middleware = RequestMiddleware(lambda environ, start: (start("200 OK", TEXT), body)[1])
    assert middleware({"wsgi.file_wrapper": util.FileWrapper}, lambda *args: None) is body


def test_middleware_inside_middleware_only_adds_its_tenant(ledger):
    inner = RequestMiddleware(streaming, tenant=lambda headers: "inner")
    assert Call(inner, HTTP_X_REQUEST_ID="k").read() == b"kinner"
    assert [each.custom_options["tenant"] for each in ledger.requests()] == ["inner"]
