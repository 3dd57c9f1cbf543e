"""Where `status` and `report` take their figures from."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from stream_app.cli.options import Target
from stream_app.cli.replay import refuse_two_targets

if TYPE_CHECKING:
    from stream_app.engine.policy_table import PolicyTable


def table_and_time(target: Target, context: typer.Context, archive: Path | None) -> tuple["PolicyTable", int]:
    """The experiments' rows, and when they were current."""
    from stream_app.runtime.clock import wall_ms

    if archive is None:
        with target.open(uses_topics=False) as deployment:
            return deployment.table(), wall_ms()
    from stream_app.audit.archive import MANIFEST, read_experiments

    refuse_two_targets(context)
    manifest, table = read_experiments(archive)
    if manifest.selection and manifest.selection.has_dates:
        typer.echo(
            f"These figures are of the whole experiment, though the tables hold {manifest.selection}.",
            err=True,
        )
    if not manifest.digest:
        typer.echo("This archive's export found a difference, so these figures are unchecked.", err=True)
    return table, manifest.exported_ms or (archive / MANIFEST).stat().st_mtime_ns // 1_000_000
