"""armstream status"""

from itertools import compress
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
    segment: Annotated[
        str | None, typer.Option(help="Only these segments, in full, such as platform=ios.", metavar="LABEL")
    ] = None,
    archive: FromArchive = None,
    as_json: AsJson = False,
) -> None:
    """Show the verdict, traffic, outcomes so far, and effects with their intervals."""
    from stream_app.engine.learn.runs import design_of
    from stream_app.model.config import naming
    from stream_app.model.segments import arms_by_segment
    from stream_app.views.commands import history_of
    from stream_app.views.terminal import segment_view, status_view

    if name is None and (run, segment) != (None, None):
        raise ArmstreamError(f"{'--segment' if run is None else '--run'} needs an experiment's name")
    figures = read_figures(target, context, archive)
    table = figures.table
    chosen = list(map(table.find, sorted(table.experiments) if name is None else [name]))
    statuses = (figures.status(row, run) for row in chosen)
    if segment is not None:
        config, whole = design_of(chosen[0], run), next(statuses)
        with naming(f"experiment {name!r}"):
            picked = list(compress(whole.segments, arms_by_segment(config.segments, "", {segment: "picked"})))
        if as_json:
            print_json(picked)
        else:
            console().print(*(segment_view(config, whole, each) for each in picked))
    elif as_json:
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
