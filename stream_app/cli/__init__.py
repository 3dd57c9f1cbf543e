"""The `armstream` command. Each command imports its heavy parts when it runs, so `--help` stays quick."""

import io
import sys
from typing import Annotated

import typer

from stream_app.cli import (
    analyze,
    backup,
    dead_letters,
    demo,
    experiment,
    explain,
    export,
    forget,
    plan,
    replay,
    report,
    simulate,
    sources,
    status,
    worker,
)
from stream_app.errors import ArmstreamError
from stream_app.runtime.memory import tune_for_starting

app = typer.Typer(
    help="Adaptive experiments on a stream, with intervals that stay valid while you watch.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(worker.worker)
app.command()(status.status)
app.command()(report.report)
app.command()(simulate.simulate)
app.command()(plan.plan)
app.command()(export.export)
app.command()(replay.replay)
app.command()(explain.explain)
app.command()(forget.forget)
app.command()(analyze.analyze)
app.command()(dead_letters.dead_letters)
app.command()(backup.backup)
app.command()(backup.restore)
app.add_typer(experiment.app, name="experiment")
app.add_typer(sources.app, name="sources")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"armstream {version('armstream')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    tune_for_starting()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the terminal cannot show
    try:
        app(prog_name="armstream")
    except ArmstreamError as error:
        print(f"armstream: {error}", file=sys.stderr)
        sys.exit(2)
