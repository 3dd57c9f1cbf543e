"""armstream status"""

from typing import Annotated

import typer

from stream_app.cli.figures import read_figures
from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import console, print_json
from stream_app.cli.replay import FromArchive


@with_option_groups
def status(
    target: Target,
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="One experiment; all of them if left out.")] = None,
    archive: FromArchive = None,
    as_json: AsJson = False,
) -> None:
    """Show the verdict, traffic, outcomes so far, and effects with their intervals."""
    from stream_app.engine.learn.status import status_of
    from stream_app.views.piles import with_piles
    from stream_app.views.terminal import status_view

    table, _, piles = read_figures(target, context, archive)
    chosen = list(map(table.find, sorted(table.experiments) if name is None else [name]))
    statuses = (with_piles(status_of(row), piles) for row in chosen)
    if as_json:
        print_json(list(statuses) if name is None else next(statuses))
    elif chosen:
        console().print(*map(status_view, (row.config for row in chosen), statuses))
    else:
        typer.echo("There are no experiments.")
    if not chosen:
        for pile in piles:
            typer.echo(f"Warning: {pile.warning().text}", err=as_json)
