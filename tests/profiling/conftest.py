import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_cli import main

X = np.ones((64, 64), np.float32)


def looping(x, rounds):
    with jax.named_scope("入口"):
        x = jnp.tanh(x @ x)
    with jax.named_scope("loop"):
        return jax.lax.fori_loop(0, rounds, step, x)


@jax.named_scope("step")
def step(_, x):
    return jnp.sin(x @ x)


class Model:
    """Runs one product for each round, so a request's ops show whose they are."""

    def __init__(self, client):
        self.exe = client.compile(ifrt.Program.from_jax(looping, X, 1))

    def __call__(self, key, rounds=1, launch_id=0, **more):
        custom = more if key is None else {"profiling_key": key, **more}
        options = ifrt.ExecuteOptions(launch_id=launch_id, custom_options=custom)
        return self.exe.execute([X, rounds], options)

    @staticmethod
    def rounds(ops):
        return sum("step" in op.source and op.source.endswith("dot_general") for op in ops)


@pytest.fixture
def model(client):
    return Model(client)


@pytest.fixture
def awkward_keys():
    return [
        "007",
        "7",
        "a,b=c#d",
        "請求",
        "</script><img src=x onerror=alert(1)>",
        "=1+1",
        "a\nb\x1b[2J",
        '"q" $x',
    ]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(viewport={"width": 1300, "height": 1000}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request", lambda request: request.is_navigation_request() or problems.append(request.url)
    )
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of a file or of some entries, and gives what the command printed."""

    def show(source, *args):
        if not isinstance(source, str | Path):
            ifrt_profiling.Trace(source).save(source := tmp_path / "trace.json")
        html = tmp_path / "report.html"
        result = CliRunner().invoke(main, ["report", str(source), "--html", str(html), *args])
        assert result.exit_code == 0, result.output
        page.goto(html.as_uri())
        page.wait_for_selector("#figures dd")
        return result.stdout

    return show
