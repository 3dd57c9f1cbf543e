"""Tells of the definitions in a worker's `--config` file that it does not apply."""

import logging

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply
from stream_app.engine.policy_table import PolicyTable
from stream_app.model import wording

log = logging.getLogger(__name__)


def warn_of_older_definitions(command: Apply, table: PolicyTable) -> None:
    kept = commands.without_superseded(command, table)
    for kind, changes, applied in (
        ("experiment", commands.changes_of(command, table), {each.name for each in kept.experiments}),
        ("source", commands.source_changes_of(command, table), {each.name for each in kept.sources}),
    ):
        if older := [repr(name) for name, lines in changes.items() if lines and name not in applied]:
            log.warning(
                "--config passes over %s that a later change or a deletion has replaced: %s. "
                "Update the file; or, to go back on purpose, give it to `armstream experiment apply`",
                wording.count(len(older), kind),
                wording.names(older),
            )
