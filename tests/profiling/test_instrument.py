"""`instrument` on web frameworks and thread pools. Other files have it on each library."""

import asyncio
import contextvars
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import flask
import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_profiling import Ledger, asgi, wsgi
from ifrt_profiling.instrumenters.imports import ImportWatcher
from ifrt_py.extend import AMBIENT

HEADERS = {"X-Request-ID": "k", "X-Org": "acme"}


def options():
    return dict(AMBIENT.get())


@pytest.fixture
def ledger():
    with ifrt_profiling.instrument(tenant_header=" X-Org"), Ledger() as ledger:
        yield ledger


def fastapi_app():
    app, router, inner = FastAPI(), APIRouter(), FastAPI()
    for each in (app, router, inner):
        each.get("/items/{number}")(options)
    app.get("/files/{name:path}")(options)
    app.include_router(router, prefix="/shops/{shop}")
    app.mount("/v2", inner)

    @app.middleware("http")
    async def in_another_task(request, call_next):
        return await call_next(request)

    return app


def starlette_app():
    route = Route("/items/{number:int}", lambda request: JSONResponse(options()))
    return Starlette(routes=[route, Mount("/users/{user:int}", routes=[route])])


@pytest.mark.parametrize(
    ("make", "path", "route"),
    [
        (fastapi_app, "/items/7", "/items/{number}"),
        (fastapi_app, "/files/a/b/c", "/files/{name}"),
        (fastapi_app, "/shops/items/items/7", "/shops/{shop}/items/{number}"),
        (fastapi_app, "/v2/items/7", "/v2/items/{number}"),
        (starlette_app, "/items/007", "/items/{number}"),
        (starlette_app, "/users/7/items/7", "/users/{user}/items/{number}"),
        (starlette_app, "/users/007/items/7", "/.../items/{number}"),
    ],
)
def test_an_asgi_request_has_its_key_its_tenant_and_its_routes_template(ledger, make, path, route):
    reply = TestClient(make()).get(path, headers=HEADERS)
    expected = {"profiling_key": "k", "tenant": "acme", "route": route}
    assert (reply.json(), reply.headers["x-request-id"]) == (expected, "k")
    assert [each.custom_options for each in ledger.requests()] == [expected]


def flask_app():
    app = flask.Flask(__name__)
    app.get("/items/<int:number>")(lambda number: options())
    return app


def test_a_flask_request_has_them_too_and_an_unknown_path_has_no_route(ledger):
    client = flask_app().test_client()
    expected = {"profiling_key": "k", "tenant": "acme", "route": "/items/<int:number>"}
    assert client.get("/items/7", headers=HEADERS).json == expected
    assert client.get("/secret", buffered=True).status_code == 404
    found, unknown = ledger.requests()
    assert (found.custom_options, unknown.outcome) == (expected, "refused")
    assert list(unknown.custom_options) == ["profiling_key"]


def test_django_has_them_over_wsgi_and_asgi(python):
    printed = python("""
        import json, ifrt_profiling
        ifrt_profiling.instrument(tenant_header="x-org")
        from django.conf import settings
        from django.core import asgi, wsgi
        from django.http import JsonResponse
        from django.urls import path
        from starlette.testclient import TestClient
        from werkzeug.test import Client
        from ifrt_py.extend import AMBIENT

        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
        urlpatterns = [path("items/<int:n>", lambda request, n: JsonResponse(dict(AMBIENT.get())))]
        with ifrt_profiling.Ledger() as ledger:
            apps = wsgi.get_wsgi_application(), asgi.get_asgi_application()
            for client in Client(apps[0]), TestClient(apps[1]):
                print(client.get("/items/7", headers={"X-Request-ID": "k", "X-Org": "acme"}).text)
        for each in ledger.requests():
            print(json.dumps(each.custom_options if each.outcome == "ok" else each.error))
    """)
    expected = {"profiling_key": "k", "tenant": "acme", "route": "/items/<int:n>"}
    assert list(map(json.loads, printed.splitlines())) == [expected] * 4


@pytest.mark.filterwarnings("ignore:.*middleware.wsgi")
def test_an_application_with_middleware_of_its_own_still_has_one_request(ledger):
    from starlette.middleware.wsgi import WSGIMiddleware

    def own(headers):
        return "own"

    added, flasks, mounting = fastapi_app(), flask_app(), FastAPI()
    added.add_middleware(asgi.RequestMiddleware, tenant=own)
    flasks.wsgi_app = wsgi.RequestMiddleware(flasks.wsgi_app, tenant=own)
    mounting.mount("/", WSGIMiddleware(flasks))
    apps = added, asgi.RequestMiddleware(fastapi_app(), tenant=own), mounting
    for client in (flasks.test_client(), *map(TestClient, apps)):
        reply = client.get("/items/7", headers={"X-Org": "acme"})
        assert json.loads(reply.text)["profiling_key"] == reply.headers["x-request-id"]
    assert [each.custom_options["tenant"] for each in ledger.requests()] == ["own"] * 4


def test_a_request_follows_its_work_into_a_pool_and_no_further(ledger):
    programs_own = contextvars.ContextVar("own", default="unset")

    def seen():
        return options(), programs_own.get()

    async def serve(pool):
        programs_own.set("set")
        with ifrt.request("k"):
            loop = asyncio.get_running_loop()
            return [await loop.run_in_executor(pool, seen), *pool.map(lambda _: seen(), [1])]

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(serve(pool)) == [({"profiling_key": "k"}, "unset")] * 2
        assert pool.submit(seen).result() == ({}, "unset")
        with ifrt.request("keywords"):
            assert pool.submit(dict, work=1, request=2).result() == {"work": 1, "request": 2}


def test_a_worker_task_that_a_request_started_does_not_keep_that_request(ledger):
    app, jobs, workers = FastAPI(), asyncio.Queue(), []

    async def work():
        while True:
            (await jobs.get()).set_result(options().get("tenant"))

    @app.get("/")
    async def handler(background: BackgroundTasks):
        workers[:] = workers or [asyncio.create_task(work())]
        jobs.put_nowait(answer := asyncio.get_running_loop().create_future())
        background.add_task(lambda: afterwards.append(options()["tenant"]))
        return await answer

    afterwards = []
    with TestClient(app) as client:
        billed = [client.get("/", headers={"X-Org": each}).json() for each in "abc"]
    assert (billed, afterwards) == (["a", None, None], list("abc"))


def test_a_pool_of_processes_works_for_each_request_and_not_for_the_one_that_made_it(python):
    printed = python(
        """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        import ifrt_profiling, ifrt_py as ifrt
        from ifrt_py.extend import AMBIENT, REQUEST

        def seen():
            return AMBIENT.get().get("tenant"), REQUEST.get() and REQUEST.get().request_id

        with ifrt_profiling.instrument(), ProcessPoolExecutor(1) as pool:
            for tenant in "ab":
                with ifrt.request("k", tenant=tenant):
                    print(pool.submit(seen).result() == seen())
                    others = multiprocessing.Pool(1)
                with others:
                    print(pool.submit(seen).result() == others.apply(seen) == (None, None))
    """,
        fresh=True,
    )
    assert printed.split() == ["True"] * 4


def test_a_mounted_flask_application_keeps_its_prefix(ledger):
    reply = flask_app().test_client().get("/items/7", base_url="http://localhost/v2")
    assert reply.json["route"] == "/v2/items/<int:number>"


def test_close_puts_everything_back():
    classes = [Starlette, Route, flask.Flask, ThreadPoolExecutor]
    before, hooks = [dict(vars(each)) for each in classes], sys.meta_path[:]
    with ifrt_profiling.instrument(tenant_header="x-org"):
        with pytest.raises(ifrt.FailedPreconditionError, match="x-org"):
            ifrt_profiling.instrument(tenant_header="x-other")
        assert "x-request-id" in TestClient(starlette_app()).get("/").headers
    assert "x-request-id" not in TestClient(starlette_app()).get("/").headers
    assert ([dict(vars(each)) for each in classes], sys.meta_path) == (before, hooks)


@pytest.mark.parametrize("name", ["", "X-Tenant: acme", "x tenant", 7, "Authorization"])
def test_a_header_that_cannot_name_tenants_is_refused(name):
    with pytest.raises(ifrt.InvalidArgumentError, match="such as X-Tenant"):
        ifrt_profiling.instrument(tenant_header=name)


def test_a_library_that_it_does_not_understand_still_imports(python, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("RunOptions = 'not what it was'")
    code = """
        import logging, sys, ifrt_profiling
        logging.basicConfig(stream=sys.stdout)
        ifrt_profiling.instrument()
        import onnxruntime
        print(onnxruntime.RunOptions)
    """
    warning, own = python(code, fresh=True).splitlines()
    assert "onnxruntime is not recorded: AttributeError" in warning and own == "not what it was"


def test_a_module_that_is_being_imported_is_taken_in_once_it_is_whole(tmp_path, monkeypatch):
    (tmp_path / "half_made.py").write_text("import sys\nsys.begin()\nLAST = 1\n")
    (tmp_path / "later_module.py").touch()
    seen = []
    watcher = ImportWatcher({"half_made": "LAST"}, seen.append)
    sys.meta_path.remove(watcher)
    monkeypatch.syspath_prepend(tmp_path)
    begin = lambda: (sys.meta_path.insert(0, watcher), watcher.catch_up())  # noqa: E731
    monkeypatch.setattr(sys, "begin", begin, raising=False)
    try:
        __import__("half_made")
        assert seen == []
        __import__("later_module")
    finally:
        watcher.close()
    assert seen == ["half_made"]
