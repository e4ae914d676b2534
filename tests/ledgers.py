"""Small ledgers with exact times, and the commands that read them."""

import shlex

from click.testing import CliRunner

from ifrt_cli import main
from ifrt_profiling.store import ledger_lines, schema

MS = 10**6
EPOCH = 1_800_000_000 * 10**9  # 2027-01-15 08:00:00


def call(number, key, start, queue, run, executable="f", request=None, **options):
    """A record, with its times in milliseconds from the epoch above."""
    options = options if key is None else {"profiling_key": key, **options}
    times = EPOCH + round(start * MS), 0, round(queue * MS), round(run * MS)
    return schema.Record(
        number, number, executable, options, *times, request_id=request, devices=("cpu:0",)
    )


def block(number, key, start, latency, outcome="ok", error=None, parent=None, **options):
    times = EPOCH + round(start * MS), round(latency * MS)
    options = {"profiling_key": key, **options}
    return schema.End(number, options, *times, outcome, error, parent_id=parent)


def written(path, events):
    path.write_bytes(b"".join(map(ledger_lines.line_of, events)))
    return path


def ifrt(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def run_as_shown(command):
    """The output of a command that a page or a message gives."""
    program, *arguments = shlex.split(command)
    result = ifrt(*arguments)
    assert (program, result.exit_code) == ("ifrt", 0), result.output
    return result.stdout
