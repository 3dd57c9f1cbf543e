"""The query in docs/audit.md, run as it is printed or changed as it says."""

import re
from contextlib import chdir
from pathlib import Path

import duckdb

from stream_app.model.segments import label_of

DOC = Path(__file__).parents[2] / "docs/audit.md"


def table_totals(archive, cells, by_segment=False):
    """Units, closed units and the total for each (experiment, any segment, arm, metric) in `cells`."""
    (query,) = re.findall(r"```sql\n(.*?)```", DOC.read_text(), re.DOTALL)
    if by_segment:
        query = query.replace("experiment, arm", "experiment, segment, arm")
    with chdir(archive), duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        rows = database.execute(query).fetchall()
    counts = {tuple(group): (units, closed) for *group, units, closed, _, _ in rows}
    totals = {(*group, metric): total for *group, _, _, metric, total in rows if metric}
    return {cell: (*counts.get(cell[:-1], (0, 0)), totals.get(cell, 0)) for cell in {*cells, *totals}}


def status_totals(statuses):
    return {
        (status.experiment, arm.arm, metric): (arm.units, arm.closed, total)
        for status in statuses
        for arm in status.arms
        for metric, total in arm.totals.items()
    }


def segment_totals(statuses):
    """Of the arms that have units."""
    return {
        (status.experiment, label_of(own.segment), arm.arm, metric): (arm.units, arm.closed, total)
        for status in statuses
        for own in status.segments
        for arm in own.arms
        for metric, total in arm.totals.items()
        if arm.units
    }
