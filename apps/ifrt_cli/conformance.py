"""`ifrt conformance`."""

from collections.abc import Sequence

import click

from ifrt_cli.display import Progress, echo_json, json_option
from ifrt_py import testing


@click.command("conformance")
@click.argument("backend")
@click.option("--quick", is_flag=True, help="Take a few cases, and fewer random examples.")
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Choose tests: runtime, ops, models, delivery, add, 'log*', '*/int8', add/float32/scalar.",
)
@click.option("--verbose", "-v", is_flag=True, help="Also list the ops that passed in every dtype.")
@json_option
@click.pass_context
def command(
    context: click.Context,
    backend: str,
    quick: bool,
    only: Sequence[str],
    verbose: bool,
    as_json: bool,
) -> None:
    """Run the conformance suite on a backend.

    The status is 1 if a test fails, or if one passes that the backend declares as a gap.
    """
    seen: list[bool] = []
    with Progress(f"testing {backend}") as progress:

        def show(outcomes: Sequence[testing.Outcome], total: int) -> None:
            seen.extend(outcome.ok for outcome in outcomes)
            last = outcomes[-1].test.name
            progress.doing = (
                f"{len(seen)} of {total} tests, {seen.count(False)} failed, after {last}"
            )

        report = testing.run(backend, quick=quick, only=only, progress=show)
    if as_json:
        echo_json(report.to_json())
    else:
        click.echo(report.text(every_op=verbose))
    context.exit(0 if report.ok else 1)
