"""The query in docs/audit.md, run as it is printed."""

import re
from contextlib import chdir
from pathlib import Path

import duckdb

DOC = Path(__file__).parents[2] / "docs/audit.md"


def table_totals(archive, cells):
    """Units, closed units and the total for each (experiment, arm, metric) in `cells`."""
    (query,) = re.findall(r"```sql\n(.*?)```", DOC.read_text(), re.DOTALL)
    with chdir(archive), duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        rows = database.execute(query).fetchall()
    counts = {(experiment, arm): (units, closed) for experiment, arm, units, closed, _, _ in rows}
    totals = {(experiment, arm, metric): total for experiment, arm, _, _, metric, total in rows if metric}
    return {cell: (*counts.get(cell[:2], (0, 0)), totals.get(cell, 0)) for cell in {*cells, *totals}}


def status_totals(statuses):
    return {
        (status.experiment, arm.arm, metric): (arm.units, arm.closed, total)
        for status in statuses
        for arm in status.arms
        for metric, total in arm.totals.items()
    }
