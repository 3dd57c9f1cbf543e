"""armstream replay, and what the audit's commands share."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import print_json
from stream_app.errors import ArmstreamError
from stream_app.runtime.memory import tune_for_batches

if TYPE_CHECKING:
    from stream_app.audit.findings import Report
    from stream_app.audit.logs import Logs, Progress

TERMINAL_INTERVAL_S = 0.2
LOG_INTERVAL_S = 5.0

FromArchive = Annotated[Path | None, typer.Option(help="Read an archive, not a deployment.", metavar="PATH")]


@with_option_groups
def replay(
    target: Target,
    context: typer.Context,
    archive: Annotated[
        Path | None, typer.Argument(help="An archive; the deployment if left out.", metavar="[PATH]")
    ] = None,
    expect: Annotated[
        str | None, typer.Option(help="Check that the logs still start as they did then.", metavar="DIGEST")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Recompute everything that was published, and exit 1 at the first difference."""
    tune_process()
    from stream_app.audit.archive_replay import replay_archive
    from stream_app.audit.digest import Digest
    from stream_app.audit.replay import replay as replay_logs

    expected = None if expect is None else Digest.parse(expect)
    with showing_progress("Replaying") as progress:
        if archive:
            refuse_two_targets(context)
            report = replay_archive(archive, expected, progress)
        else:
            with live_logs(target) as logs:
                report = replay_logs(logs, expected, progress)
    conclude(report, as_json)


def tune_process() -> None:
    """Comes before Arrow is imported, which is when it reads its variable."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    tune_for_batches()


@contextmanager
def live_logs(target: Target) -> Iterator["Logs"]:
    from stream_app.audit.opening import logs_of

    with (
        target.open() as deployment,
        showing_progress("Reading the decisions") as sorting,
        logs_of(deployment, sorting) as logs,
    ):
        yield logs


def refuse_two_targets(context: typer.Context) -> None:
    """An archive overrides a deployment that the environment names, but not one that was typed."""
    for name in ("broker", "data_dir"):
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            raise ArmstreamError(f"give an archive or --{name.replace('_', '-')}, not both")


def conclude(report: "Report", as_json: bool) -> None:
    from stream_app.audit.prose import report_lines

    if as_json:
        print_json(report)
    else:
        typer.echo("\n".join(report_lines(report)))
    raise typer.Exit(0 if report.ok else 1)


@contextmanager
def showing_progress(doing: str) -> Iterator["Progress"]:
    """On standard error: one line that changes on a terminal, and otherwise a line now and then."""
    on_terminal = sys.stderr.isatty()
    interval_s = TERMINAL_INTERVAL_S if on_terminal else LOG_INTERVAL_S
    due_s = time.monotonic() + interval_s
    clear = "\r\x1b[K" if on_terminal else ""

    def show(done: int, total: int) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + interval_s
            typer.echo(f"{clear}{doing}: {done / total:.0%}", nl=not on_terminal, err=True)

    try:
        yield show
    finally:
        typer.echo(clear, nl=False, err=True)
