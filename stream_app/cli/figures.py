"""Where `status` and `report` take their figures from."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from stream_app.cli.options import Target
from stream_app.cli.replay import refuse_two_targets
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.audit.logs import Extent
    from stream_app.audit.selection import Selection
    from stream_app.engine.log.rows import ExperimentRow
    from stream_app.engine.policy_table import PolicyTable
    from stream_app.model.status import Status
    from stream_app.runtime.deployment import Deployment
    from stream_app.views.piles import Pile

RunNumber = Annotated[
    int | None, typer.Option("--run", help="An earlier run, from before a restart.", metavar="N")
]


class Figures(NamedTuple):
    table: "PolicyTable"
    as_of_ms: int
    piles: list["Pile"]

    def status(self, row: "ExperimentRow", run: int | None) -> "Status":
        from stream_app.engine.learn.runs import earlier_status, is_earlier
        from stream_app.engine.learn.status import status_of
        from stream_app.views.piles import with_piles

        return earlier_status(row, run) if is_earlier(row, run) else with_piles(status_of(row), self.piles)


def read_figures(target: Target, context: typer.Context, archive: Path | None) -> Figures:
    from stream_app.runtime.clock import wall_ms

    if archive is None:
        with target.open(uses_topics=False) as deployment:
            return Figures(deployment.table(), wall_ms(), _piles(deployment))
    from stream_app.audit.archive import MANIFEST, read_experiments

    refuse_two_targets(context)
    manifest, table = read_experiments(archive)
    if manifest.selection and manifest.selection.has_dates:
        typer.echo(
            f"These figures are of the whole experiment, though the tables hold {manifest.selection}.",
            err=True,
        )
        say_what_is_gone(manifest.extent, manifest.selection)
    if not manifest.digest:
        typer.echo("This archive's export found a difference, so these figures are unchecked.", err=True)
    return Figures(table, manifest.exported_ms or (archive / MANIFEST).stat().st_mtime_ns // 1_000_000, [])


def _piles(deployment: "Deployment") -> list["Pile"]:
    """Whoever may read results need not be allowed to read dead letters."""
    try:
        return deployment.piles()
    except ArmstreamError as error:
        typer.echo(f"Cannot tell whether dead letters are piling up: {error}", err=True)
        return []


def say_what_is_gone(extent: "Extent", selection: "Selection") -> None:
    from stream_app.model.wording import date_and_time

    if extent.savepoint and (selection.from_ms or 0) < extent.savepoint.at_ms:
        typer.echo(
            f"Events before {date_and_time(extent.savepoint.at_ms)} are gone, so the tables lack those "
            "decisions and the windows that had closed by then. Their sums are not the experiment's totals.",
            err=True,
        )
