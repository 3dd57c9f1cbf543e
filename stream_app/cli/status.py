"""armstream status"""

from typing import Annotated

import typer

from stream_app.cli.figures import RunNumber, read_figures
from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import console, print_json
from stream_app.cli.replay import FromArchive
from stream_app.errors import ArmstreamError


@with_option_groups
def status(
    target: Target,
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="One experiment; all of them if left out.")] = None,
    run: RunNumber = None,
    archive: FromArchive = None,
    as_json: AsJson = False,
) -> None:
    """Show the verdict, traffic, outcomes so far, and effects with their intervals."""
    from stream_app.engine.learn.runs import design_of
    from stream_app.views.commands import history_of
    from stream_app.views.terminal import status_view

    if run is not None and name is None:
        raise ArmstreamError("--run needs an experiment's name")
    figures = read_figures(target, context, archive)
    table = figures.table
    chosen = list(map(table.find, sorted(table.experiments) if name is None else [name]))
    statuses = (figures.status(row, run) for row in chosen)
    if as_json:
        print_json(list(statuses) if name is None else next(statuses))
    elif chosen:
        receipts = history_of(table, name) if name else []
        console().print(
            *(
                status_view(design_of(row, run), each, None, receipts)
                for row, each in zip(chosen, statuses, strict=True)
            )
        )
    else:
        typer.echo("There are no experiments.")
    if not chosen:
        for pile in figures.piles:
            typer.echo(f"Warning: {pile.warning().text}", err=as_json)
