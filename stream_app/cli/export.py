"""armstream export"""

from pathlib import Path
from typing import Annotated

import typer

from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.replay import conclude, live_logs, showing_progress, tune_process


@with_option_groups
def export(
    target: Target,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the archive.", metavar="PATH")],
    as_json: AsJson = False,
) -> None:
    """Write the logs, decisions and per-unit results to an archive that outlives the deployment."""
    tune_process()
    from stream_app.audit.export import export as write_archive

    with (
        live_logs(target) as logs,
        showing_progress("Copying the logs") as copying,
        showing_progress("Replaying") as replaying,
    ):
        report = write_archive(logs, out, copying, replaying)
    typer.echo(f"Wrote {out}" + ("" if report.ok else ", with the logs and no tables"), err=True)
    conclude(report, as_json)
