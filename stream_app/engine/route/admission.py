"""Checks well-formed events against the experiments that they name."""

from collections.abc import Mapping

import numpy as np

from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import Floats
from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, suggestion
from stream_app.model.events import Problem
from stream_app.model.placeholders import is_placeholder
from stream_app.model.reasons import FINAL_STATES, Fault

Experiments = Mapping[str, ExperimentRow]
Refusal = tuple[Fault, str, str]  # with its field and its cause


def exposure_refusals(
    names: Coded[str], arms: Coded[str | int | None], propensities: Floats | None, experiments: Experiments
) -> list[tuple[int, Refusal]]:
    """With their rows."""
    if arms.values == [None] and all(
        name in experiments and not experiments[name].config.is_external for name in names.values
    ):
        return []
    has_chance = Coded.constant(False, len(names.codes))
    if propensities is not None:
        has_chance = Coded([False, True], np.isfinite(propensities).astype(np.int64))
    kinds = names.paired(arms).paired(has_chance)
    return _rows(kinds.map(lambda kind: _refusal(experiments, *kind[0], kind[1])))


def outcome_refusals(names: Coded[str | None], experiments: Experiments) -> list[tuple[int, Refusal]]:
    return _rows(names.map(lambda name: _unknown(name) if name and name not in experiments else None))


def _rows(refusals: Coded[Refusal | None]) -> list[tuple[int, Refusal]]:
    return [(row, why) for row in refusals.rows_where(bool) if (why := refusals[row])]


def may_be_outdated(problem: Problem, *, of_a_source: bool) -> bool:
    """Whether a newer table might admit the event. A source has its own names for the fields."""
    is_of_its_arm = problem.reason == "invalid" and (of_a_source or problem.field in ("arm", "propensity"))
    return is_of_its_arm or problem.reason == "unknown_experiment"


def is_summed(experiments: Experiments, metric: str, only: str | None) -> bool:
    """Whether an experiment that has not ended adds up the metric's values."""
    rows = (
        row for name, row in experiments.items() if only in (None, name) and row.state not in FINAL_STATES
    )
    return any(each.name == metric and each.kind == "sum" for row in rows for each in row.config.metrics)


def arm_id(config: ExperimentConfig, arm: str | int) -> int | None:
    """Letter case matters only where it tells two arms apart."""
    if str(arm) in config.arms:
        return config.arms.index(str(arm))
    alike = [id_ for id_, name in enumerate(config.arms) if name.casefold() == str(arm).strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def _refusal(
    experiments: Experiments, name: str, arm: str | int | None, has_propensity: bool
) -> Refusal | None:
    if name not in experiments:
        return _unknown(name or "")  # one that could not be read is refused already
    why = _arm_refusal(experiments[name].config, arm, has_propensity)
    return why and ("invalid", *why)


def _arm_refusal(
    config: ExperimentConfig, arm: str | int | None, has_propensity: bool
) -> tuple[str, str] | None:
    name, arms = config.name, wording.names(list(map(repr, config.arms)))
    if not config.is_external:
        cause = (
            f"armstream draws the arms of {name!r}, so an exposure cannot bring its own; "
            'to analyse arms that another system chose, make an experiment with policy = "external"'
        )
        return None if arm is None else ("arm", cause)
    if arm is None:
        return "arm", f"{name!r} is external, so an exposure needs its arm, such as {config.arms[0]!r}"
    if arm_id(config, arm) is None:
        return "arm", f"{name!r} has no arm {arm!r}; its arms are {arms}{suggestion(str(arm), config.arms)}"
    if not (has_propensity or config.weights):
        return "propensity", (
            f"{name!r} has no weights, so an exposure needs the chance that its arm had, such as 0.5"
        )
    return None


def _unknown(name: str) -> Refusal:
    hint = ", which stands for a missing name; send the name" if is_placeholder(name) else ""
    return "unknown_experiment", "experiment", f"there is no experiment {name!r}{hint}"
