"""The `ifrt` command. Each subcommand is a module, imported only when it is needed."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import ifrt_py
from ifrt_py.core.errors import not_found

# Each command's name, and the module in this package whose `command` it is.
COMMANDS = {
    "compare": "compare",
    "compile": "compile",
    "conformance": "conformance",
    "devices": "devices",
    "diff": "diff",
    "explain": "explain",
    "inspect": "inspect",
    "new-backend": "new_backend",
    "options": "options",
    "record": "record",
    "report": "report",
    "run": "run",
    "serve": "serve",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (module := COMMANDS.get(cmd_name.lower())) is None:
            raise not_found("command", cmd_name, COMMANDS)
        command: click.Command = importlib.import_module(f"{__name__}.{module}").command
        return command

    def main(self, args: Sequence[str] | None = None, *more: Any, **settings: Any) -> NoReturn:
        """Runs a command, and turns whatever its user can cause into one line and a status."""
        try:
            status = super().main(args, *more, **{**settings, "standalone_mode": False})
        except click.UsageError as error:
            where = error.ctx.command_path if error.ctx else "ifrt"
            _fail(f"{error.format_message()} (see '{where} --help')", error.exit_code)
        except click.ClickException as error:
            _fail(error.format_message(), error.exit_code)
        except (ifrt_py.Error, OSError) as error:
            _fail(str(error), 1)
        except MemoryError:
            _fail("there is not enough memory", 1)
        except click.Abort:
            _fail("interrupted", 130)
        sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"ifrt: error: {' '.join(map(str.strip, message.splitlines()))}", err=True)
    sys.exit(status)


@click.group(
    "ifrt",
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(ifrt_py.__version__, prog_name="ifrt")
@click.pass_context
def main(context: click.Context) -> None:
    """Run and compare programs on any backend, see where time went, and build new backends."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
