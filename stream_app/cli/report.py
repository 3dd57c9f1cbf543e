"""armstream report"""

from pathlib import Path
from typing import Annotated

import typer

from stream_app.cli.figures import RunNumber, read_figures
from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import console, print_json
from stream_app.cli.replay import FromArchive
from stream_app.errors import ArmstreamError


@with_option_groups
def report(
    target: Target,
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The experiment.")],
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="FILE.html")],
    run: RunNumber = None,
    archive: FromArchive = None,
    as_json: AsJson = False,
) -> None:
    """Write an experiment's report as one HTML file that needs no network."""
    from stream_app.views.commands import history_of
    from stream_app.views.html.pages import report_page
    from stream_app.views.terminal import verdict_view

    figures = read_figures(target, context, archive)
    row = figures.table.find(name)
    status = figures.status(row, run)
    try:
        out.write_text(report_page(row, status, figures.as_of_ms, history_of(figures.table, name)), "utf-8")
    except OSError as error:
        raise ArmstreamError(f"cannot write {out}: {error.strerror}") from None
    if as_json:
        print_json(
            {"experiment": name, "out": str(out), "verdict": status.verdict, "warnings": status.warnings}
        )
    else:
        console().print(verdict_view(status))
        typer.echo(f"Wrote {out}")
