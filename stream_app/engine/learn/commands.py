"""Which commands are allowed. learn and the command line both ask here."""

from collections.abc import Mapping

from stream_app.engine.log.records import Apply, Change, Command
from stream_app.engine.log.rows import ExperimentRow
from stream_app.errors import ArmstreamError
from stream_app.model.config import MAX_EXPERIMENTS, ExperimentConfig, frozen_field_changed, suggestion
from stream_app.model.reasons import FINAL_STATES


def find(experiments: Mapping[str, ExperimentRow], name: str) -> ExperimentRow:
    if name not in experiments:
        raise ArmstreamError(f"there is no experiment {name!r}{suggestion(name, experiments)}")
    return experiments[name]


def config_refusal(row: ExperimentRow, config: ExperimentConfig) -> str | None:
    field = frozen_field_changed(row.config, config)
    return field and (
        f"experiment {config.name!r} exists, so its {field} cannot change; give the new design a new name"
    )


def change_refusal(row: ExperimentRow, change: Change) -> str | None:
    name, arms = row.config.name, row.config.arms
    if change.state == "shipped" and change.arm not in arms:
        return f"experiment {name!r} has no arm {change.arm!r}; its arms are {', '.join(map(repr, arms))}"
    shipped = arms[row.shipped_arm] if row.state == "shipped" else None
    if row.state in FINAL_STATES and (change.state, change.arm) != (row.state, shipped):
        return f"experiment {name!r} is {row.state}, which is final"
    return None


def check(command: Command, experiments: Mapping[str, ExperimentRow]) -> None:
    """Raise if any part of the command is refused."""
    if isinstance(command, Apply):
        if len(experiments.keys() | {config.name for config in command.experiments}) > MAX_EXPERIMENTS:
            raise ArmstreamError(f"a deployment holds at most {MAX_EXPERIMENTS} experiments")
        refusals = [
            config_refusal(experiments[c.name], c) for c in command.experiments if c.name in experiments
        ]
    else:
        refusals = [change_refusal(find(experiments, command.experiment), command)]
    if any(refusals):
        raise ArmstreamError("\n".join(filter(None, refusals)))
