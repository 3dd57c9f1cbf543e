"""armstream explain"""

from contextlib import nullcontext
from typing import Annotated

import typer

from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import print_json
from stream_app.cli.replay import FromArchive, live_logs, refuse_two_targets, showing_progress


@with_option_groups
def explain(
    target: Target,
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The experiment.")],
    unit: Annotated[str, typer.Argument(help="The unit's id.")],
    run: Annotated[
        int | None,
        typer.Option(help="An earlier run, from before a restart. The first is 1.", metavar="N", min=1),
    ] = None,
    archive: FromArchive = None,
    as_json: AsJson = False,
) -> None:
    """Say why a unit got its arm, and which of its outcomes counted."""
    from stream_app.audit.archive import Archive
    from stream_app.audit.explain import explain as story_of
    from stream_app.audit.prose import story_lines

    if archive:
        refuse_two_targets(context)
    with (
        nullcontext(Archive.open(archive)) if archive else live_logs(target) as logs,
        showing_progress("Replaying the unit's shard") as progress,
    ):
        story = story_of(logs, name, unit, progress, run)
    if as_json:
        print_json(story)
    else:
        typer.echo("\n".join(story_lines(story)))
