"""armstream status"""

from typing import Annotated

import typer

from stream_app.cli.figures import table_and_time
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
    from stream_app.views.terminal import status_view

    table, _ = table_and_time(target, context, archive)
    chosen = list(map(table.find, sorted(table.experiments) if name is None else [name]))
    if as_json:
        statuses = list(map(status_of, chosen))
        print_json(statuses if name is None else statuses[0])
    elif chosen:
        console().print(*(status_view(row.config, status_of(row)) for row in chosen))
    else:
        typer.echo("There are no experiments.")
