"""armstream export"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.figures import say_what_is_gone
from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.replay import conclude, live_logs, showing_progress, tune_process
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.audit.selection import Selection


@with_option_groups
def export(
    target: Target,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the archive.", metavar="PATH")],
    experiments: Annotated[
        list[str] | None,
        typer.Option("--experiment", help="Only this one's tables, and no logs. Repeatable.", metavar="NAME"),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", help="Only units drawn from this date or time on, in UTC.", metavar="DATE"),
    ] = None,
    end: Annotated[
        str | None,
        typer.Option("--to", help="Only those drawn through this date, or before this time.", metavar="DATE"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the logs, decisions, outcomes and per-unit results to an archive that outlives the deployment."""
    tune_process()
    from stream_app.audit.export import export as write_archive

    selection = _selection(target, experiments or [], start, end)
    with (
        live_logs(target) as logs,
        showing_progress("Copying the logs") as copying,
        showing_progress("Replaying") as replaying,
    ):
        report = write_archive(logs, out, copying, replaying, selection)
    if not selection:
        done = f"Wrote {out}" + ("" if report.ok else ", with the logs and no tables")
    elif report.ok:
        done = f"Wrote {out}, with no logs and the tables of {selection}"
    else:
        done = "Wrote nothing; an export with no filter keeps the logs as evidence"
    typer.echo(done, err=True)
    say_what_is_gone(logs.extent, selection)
    conclude(report, as_json)


def _selection(target: Target, experiments: list[str], start: str | None, end: str | None) -> "Selection":
    from stream_app.audit.selection import Selection
    from stream_app.cli.times import time_ms

    from_ms = None if start is None else time_ms("--from", start)
    to_ms = None if end is None else time_ms("--to", end, through_the_day=True)
    if from_ms is not None and to_ms is not None and from_ms >= to_ms:
        raise ArmstreamError(f"--from {start!r} is not before --to {end!r}, so nothing lies between them")
    if experiments:
        with target.open() as deployment:
            table = deployment.table()
        # A deleted experiment's rows are still in the logs.
        for name in sorted(set(experiments) - table.stored_experiments().keys()):
            table.find(name)
    return Selection(tuple(sorted(set(experiments))), from_ms, to_ms)
