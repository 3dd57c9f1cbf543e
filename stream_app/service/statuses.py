"""Statuses that are recomputed only when their experiment has moved on, and how to read their effects."""

from typing import Literal

from stream_app.engine.learn.status import status_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.status import Effect, Status

Finding = Literal["better", "worse", "unclear"]


class StatusCache:
    def __init__(self) -> None:
        self._cached: dict[str, tuple[int, Status]] = {}

    def of(self, row: ExperimentRow) -> Status:
        cached = self._cached.get(row.config.name)
        if cached is None or cached[0] != row.position:
            cached = self._cached[row.config.name] = row.position, status_of(row)
        return cached[1]


def finding(effect: Effect, metric: Metric) -> Finding:
    """What the interval proves about `arm` next to `versus`."""
    rose, fell = (effect.lower or 0) > 0, (effect.upper or 0) < 0
    if not (rose or fell):
        return "unclear"
    return "better" if rose == (metric.better == "higher") else "worse"


def against_control(config: ExperimentConfig, status: Status) -> list[tuple[Metric, list[Effect]]]:
    """Each metric, the optimised one first, with every other arm's effect over the control."""
    effects: dict[str, list[Effect]] = {metric.name: [] for metric in config.metrics}
    for effect in status.effects:
        if effect.versus == config.arms[0]:
            effects[effect.metric].append(effect)
    return list(zip(config.metrics, effects.values(), strict=True))
