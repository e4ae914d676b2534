"""`ifrt record`, on programs that know nothing of it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import urllib.request
import venv
from pathlib import Path

import pytest
from click.testing import CliRunner

import ifrt_profiling
from ifrt_cli import main

pytestmark = pytest.mark.slow

RECORD = [sys.executable, "-P", "-m", "ifrt_cli", "record"]
WORK = """
    import jax, numpy as np

    def work(count):
        square = jax.jit(lambda x: x @ x)
        for _ in range(count):
            square(np.ones((8, 8), np.float32)).block_until_ready()
"""


@pytest.fixture
def record(tmp_path):
    def start(code, *args, **settings):
        (tmp_path / "work.py").write_text(textwrap.dedent(WORK))
        (tmp_path / "app.py").write_text(textwrap.dedent(code))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*RECORD, *args], cwd=tmp_path, text=True, **pipes, **settings)

    return start


def reported(errors):
    """The records in each file that the last line says to open."""
    command = shlex.split(errors.splitlines()[-1].partition("run: ")[2])
    assert (command[:2], command[-1]) == (["ifrt", "report"], "--html"), errors
    loaded = list(map(ifrt_profiling.load, command[2:-1]))
    assert not any(each.dropped for each in loaded)
    return sorted(len(each.records()) for each in loaded)


def test_arguments_input_output_and_status_are_the_programs_own(record, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("MARK = 'its own'")
    code = """
        import os, sys, sitecustomize
        print(sys.argv[1:], input(), sitecustomize.MARK, {"jax", "numpy"} & set(sys.modules))
        os.environ["JAX_NUM_CPU_DEVICES"] = "3"
        from work import jax, work
        work(4)
        print(jax.device_count())
        sys.exit(7)
    """
    command = ["--ledger", "my ledger.jsonl", "--", sys.executable, "-m", "app", "--ledger", "-h"]
    process = record(code, *command, env={**os.environ, "PYTHONPATH": str(site)})
    output, errors = process.communicate("typed\n", timeout=120)
    assert (process.returncode, output) == (7, "['--ledger', '-h'] typed its own set()\n3\n")
    assert (reported(errors), errors.count("\n")) == ([4], 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_as_usual_and_loses_nothing(record, number):
    code = f"""
        import os, signal, work
        work.work(50)
        os.kill(os.getpid(), {int(number)})
        signal.pause()
    """
    process = record(code, sys.executable, "app.py")
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, reported(errors)) == (-number, [50])


def test_each_process_has_one_ledger_for_all_its_clients(record):
    code = """
        import multiprocessing, ifrt_py as ifrt, work

        if __name__ == "__main__":
            workers = [
                multiprocessing.get_context(method).Process(target=work.work, args=(count,))
                for method, count in (("fork", 2), ("spawn", 3))
            ]
            [worker.start() for worker in workers], [worker.join() for worker in workers]
            work.work(1)
            exe = ifrt.get_client("reference").compile(ifrt.Program.from_jax(abs, 1))
            [exe(1) for _ in range(4)]
    """
    process = record(code, "--", sys.executable, "app.py")
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, reported(errors), errors.count("ifrt:")) == (0, [2, 3, 5], 1)


def test_requests_that_use_no_client_are_recorded_also_after_a_fork(record, tmp_path):
    code = """
        import os, sys, ifrt_py as ifrt
        print(os.listdir(".").count("ledger.jsonl"), flush=True)
        with ifrt.request("parent", tenant="acme"):
            pass
        if os.fork() == 0:
            with ifrt.request("child", tenant="globex"):
                pass
            sys.exit()
        os.wait(), print("jax" in sys.modules)
    """
    output, errors = record(code, sys.executable, "app.py").communicate(timeout=120)
    assert (output.split(), reported(errors), errors.count("\n")) == (["0", "False"], [0, 0], 1)
    loaded = ifrt_profiling.load(*tmp_path.glob("ledger*"))
    assert [each.custom_options["tenant"] for each in loaded.requests()] == ["acme", "globex"]
    assert not loaded.gaps


def test_explain_with_no_key_says_why_an_unmarked_call_compiled(record, tmp_path):
    code = """
        import jax, numpy as np, time

        @jax.jit
        def embed(tokens):
            if len(tokens) == 9:
                time.sleep(first)  # so that it is the slower of the two
            return tokens + 1

        began = time.monotonic()
        embed(np.arange(8, dtype=np.int32)).block_until_ready()
        first = time.monotonic() - began
        embed(np.arange(9, dtype=np.int32)).block_until_ready()
    """
    record(code, sys.executable, "app.py").communicate(timeout=120)
    said = CliRunner().invoke(main, ["explain", str(tmp_path / "ledger.jsonl")]).stdout
    assert "embed was compiled because tokens was int32[9], not int32[8]" in said


def test_a_console_script_serves_until_sigterm(record):
    code = """
        import work
        from ifrt_profiling.asgi import RequestMiddleware

        @RequestMiddleware
        async def app(scope, receive, send):
            work.work(2)
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
    """
    uvicorn = Path(sys.executable).with_name("uvicorn")
    process = record(code, uvicorn, "app:app", "--port", "0", "--lifespan", "off")
    url = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))[0]
    urllib.request.urlopen(urllib.request.Request(url, headers={"X-Request-ID": "req-42"})).close()
    process.terminate()
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, reported(errors)) == (-signal.SIGTERM, [2])
    assert ifrt_profiling.load(errors.split()[-2]).request("req-42").executions == 2


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["app.py"], 2, "write: ifrt record -- python app.py"),
        (["--ledger", "app.py", sys.executable], 1, "is not a ledger"),
        (["--ledger", "absent/l", sys.executable], 1, "cannot write"),
        ([sys.executable, "app.py"], 0, "nothing was recorded"),
    ],
)
def test_a_mistake_gets_one_line(record, args, status, message):
    process = record("pass  # no JAX", *args)
    (line,) = process.communicate(timeout=120)[1].splitlines()
    assert (process.returncode, message in line) == (status, True)


def test_sigterm_ends_a_long_execution_and_the_file_says_so(record, tmp_path):
    code = """
        import jax, os, work
        work.work(3)
        endless = lambda x: jax.lax.while_loop(lambda v: v[0, 0] > 0, lambda v: v @ x, x @ x)
        jax.jit(endless)(work.np.eye(64, dtype="f4"))
        os.kill(os.getpid(), 15)
    """
    process = record(code, sys.executable, "app.py")
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, reported(errors)) == (-signal.SIGTERM, [3])
    assert ifrt_profiling.load(tmp_path / "ledger.jsonl").gaps.unclosed == 1


WITHOUT_JAX = """
    import sys, ifrt_py as ifrt, numpy as np, onnx.parser
    text = '<ir_version: 8, opset_import: ["" : 17]> f (float[1] x) => (float[1] y) { y = Neg(x) }'
    program = ifrt.Program.from_onnx(onnx.parser.parse_model(text))
    exe = (client := ifrt.get_client("onnxruntime")).compile(program)

    def work(count):
        [exe(np.ones(1, np.float32)).block_until_ready() for _ in range(count)]
"""


@pytest.mark.parametrize("options", [[], ["-I"]])
def test_a_launchers_own_start_up_hook_runs_and_hides_nothing(record, tmp_path, options):
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text("print('its own')")
    launcher = (
        "import os, sys; os.environ['PYTHONPATH'] = 'hook'; os.execv(sys.argv[1], sys.argv[1:])"
    )
    program = [sys.executable, *options, "app.py"]
    process = record(WITHOUT_JAX + "\n    work(2)", sys.executable, "-c", launcher, *program)
    output, errors = process.communicate(timeout=120)
    assert (output, reported(errors), errors.count("\n")) == ("its own\n" * (not options), [2], 1)


def test_the_programs_own_modules_are_neither_run_early_nor_hidden(record, tmp_path):
    for name in "click", "queue", "statistics":  # the recording imports their namesakes
        (tmp_path / f"{name}.py").write_text("print(__name__)")
    code = """
        import work
        work.work(2), print("worked")
        import click, queue, statistics
    """
    output, errors = record(code, sys.executable, "app.py").communicate(timeout=120)
    assert (output.split(), reported(errors)) == (["worked", "click", "queue", "statistics"], [2])


def test_two_commands_in_one_folder_are_both_recorded(record, tmp_path):
    code = WITHOUT_JAX + "\n    work(int(sys.argv[1])), print(flush=True), input()"
    processes = []
    for count in "12":
        processes.append(record(code, sys.executable, "app.py", count))
        processes[-1].stdout.readline()
    errors = [process.communicate("\n", timeout=120)[1] for process in processes]
    assert reported(errors[1])[-1] == 2
    files = tmp_path / "ledger.jsonl", tmp_path / f"ledger.{processes[1].pid}.jsonl"
    assert [len(ifrt_profiling.load(file).records()) for file in files] == [1, 2]


def test_the_programs_own_ledger_gets_the_file_that_it_asks_for(record):
    code = """
    import ifrt_profiling
    with ifrt_profiling.Ledger(client, path="ledger.jsonl"):
        work(2)
    work(1)
    """
    process = record(WITHOUT_JAX + code, sys.executable, "app.py")
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, reported(errors)) == (0, [2, 3])


def test_a_python_that_lacks_the_hook_is_named_and_runs(record, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    process = record("print('ran')", tmp_path / "bare/bin/python", "app.py")
    output, errors = process.communicate(timeout=120)
    assert (output, "bare/bin/python itself is not recorded" in errors) == ("ran\n", True)


def test_jax_starts_when_the_program_starts_it(record):
    code = """
        import jax, work
        jax.config.update("jax_num_cpu_devices", 3)
        work.work(1), print(jax.device_count())
    """
    process = record(code, sys.executable, "app.py", env={**os.environ, "IFRT_BACKEND": "cpu"})
    output, errors = process.communicate(timeout=120)
    assert (output, reported(errors)) == ("3\n", [1])
