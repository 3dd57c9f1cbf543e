"""Tells apart the runs of an experiment that was restarted or deleted."""

from collections.abc import Mapping
from contextlib import suppress

from stream_app.audit.findings import UNUSABLE
from stream_app.audit.logs import Logs
from stream_app.audit.selection import BEFORE_RUN
from stream_app.audit.starting import first_rows
from stream_app.engine.learn.learning import Learn
from stream_app.engine.learn.runs import number_of
from stream_app.engine.log.framing import Kind, kind_of
from stream_app.engine.log.records import read_tally_record
from stream_app.engine.log.rows import is_tombstone
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.config import ExperimentConfig

# By name: the first run that is not set aside.
CurrentRuns = Mapping[str, int]


def run_of(config: ExperimentConfig) -> int:
    """Exposures that were on their way when an experiment was deleted belong to its last run."""
    return number_of(config) - is_tombstone(config)


def name_in_tables(config: ExperimentConfig, current: CurrentRuns) -> str:
    """Only the current run has the plain name, so grouping by experiment never mixes runs."""
    run = run_of(config)
    return f"{config.name}{BEFORE_RUN}{run}" if run < current.get(config.name, 1) else config.name


def current_runs(logs: Logs) -> CurrentRuns:
    """As the logs leave them. Only learn can say which commands were accepted."""
    rows = first_rows(logs)
    table = PolicyTable(rows)
    with suppress(*UNUSABLE):  # a replay reports it
        if any(row.is_deleted for row in table.stored_experiments().values()) or any(
            kind_of(entry.data) in (Kind.RESTART, Kind.DELETE) for entry in logs.read("tally")
        ):
            learn = Learn(table)
            for entry in logs.read("tally"):
                rows |= learn.apply(entry.position, read_tally_record(entry.data, entry.position)).rows
            table = PolicyTable(rows)
    return {name: number_of(row.config) for name, row in table.stored_experiments().items()}
