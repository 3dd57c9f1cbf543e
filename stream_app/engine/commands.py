"""Which commands are allowed. learn and the command line both ask here."""

from collections.abc import Mapping

from stream_app.engine.config import MAX_EXPERIMENTS, ExperimentConfig, frozen_field_changed, suggestion
from stream_app.engine.records import FINAL_STATES, Apply, Change, Command
from stream_app.engine.standing import Standing
from stream_app.errors import ArmstreamError


def find(standings: Mapping[str, Standing], name: str) -> Standing:
    if name not in standings:
        raise ArmstreamError(f"there is no experiment {name!r}{suggestion(name, standings)}")
    return standings[name]


def config_refusal(standing: Standing, config: ExperimentConfig) -> str | None:
    field = frozen_field_changed(standing.config, config)
    return field and (
        f"experiment {config.name!r} exists, so its {field} cannot change; give the new design a new name"
    )


def change_refusal(standing: Standing, change: Change) -> str | None:
    name, arms = standing.config.name, standing.config.arms
    if change.state == "shipped" and change.arm not in arms:
        return f"experiment {name!r} has no arm {change.arm!r}; its arms are {', '.join(map(repr, arms))}"
    shipped = arms[standing.shipped_arm] if standing.state == "shipped" else None
    if standing.state in FINAL_STATES and (change.state, change.arm) != (standing.state, shipped):
        return f"experiment {name!r} is {standing.state}, which is final"
    return None


def check(command: Command, standings: Mapping[str, Standing]) -> None:
    """Raise if any part of the command is refused."""
    if isinstance(command, Apply):
        if len(standings.keys() | {config.name for config in command.experiments}) > MAX_EXPERIMENTS:
            raise ArmstreamError(f"a deployment holds at most {MAX_EXPERIMENTS} experiments")
        refusals = [config_refusal(standings[c.name], c) for c in command.experiments if c.name in standings]
    else:
        refusals = [change_refusal(find(standings, command.experiment), command)]
    if any(refusals):
        raise ArmstreamError("\n".join(filter(None, refusals)))
