"""armstream backup and armstream restore"""

import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson, Creation, Target, with_option_groups
from stream_app.cli.output import print_json
from stream_app.cli.replay import showing_progress, tune_process
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.upkeep.backup_file import Contents


@with_option_groups
def backup(
    target: Target,
    out: Annotated[Path, typer.Option(help="A new file for the backup.", metavar="PATH")],
    shards: Annotated[
        int | None,
        typer.Option(help="Split it into so many shards. It then reads all of the logs.", min=1, max=1024),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the state to a file: every unit's arm, open windows and results. Workers may go on."""
    tune_process()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so the partial file is removed
    from stream_app.upkeep.backing_up import back_up

    with target.open() as deployment, showing_progress("Backing up") as progress:
        contents = back_up(deployment, out, shards, progress)
        _describe("Wrote", out, contents, shards or deployment.shards, as_json)


@with_option_groups
def restore(
    target: Target,
    creation: Creation,
    path: Annotated[Path, typer.Argument(help="A file that `armstream backup` wrote.", metavar="PATH")],
    as_json: AsJson = False,
) -> None:
    """Make a new deployment of a backup, on either runtime. Start its workers afterwards."""
    tune_process()
    from stream_app.runtime.clock import wall_ms
    from stream_app.upkeep.backup_file import reading
    from stream_app.upkeep.restoring import restore as restore_backup

    with reading(path) as found:
        if creation.shards not in (None, found.shards):
            raise ArmstreamError(
                f"--shards is {creation.shards}, and the backup has {found.shards}; it holds no ids to "
                "move its units by, so leave --shards out, or give it to `armstream backup`"
            )
        with (
            closing(target.destination(creation.replication_factor)) as destination,
            showing_progress("Restoring") as progress,
        ):
            restore_backup(found, destination, wall_ms(), progress)
    _describe("Restored", path, found.contents, found.shards, as_json)
    if count := found.contents.unconfirmed_decisions:
        typer.echo(
            f"Up to {count:,} of its last decisions may never have been published. "
            "Their units keep their arms, and are told at their next exposure.",
            err=True,
        )


def _describe(verb: str, path: Path, contents: "Contents", shards: int, as_json: bool) -> None:
    from stream_app.model.wording import date_and_time

    if as_json:
        names = "taken_ms", "read_until_ms", "units", "unconfirmed_decisions"
        print_json({"shards": shards} | {name: getattr(contents, name) for name in names})
    else:
        held = f"{contents.units:,} unit{'s' * (contents.units != 1)} in {shards} shard{'s' * (shards != 1)}"
        typer.echo(f"{verb} {path}: {held}, as of {date_and_time(contents.taken_ms)}")
