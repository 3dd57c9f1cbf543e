"""Statuses that are recomputed only when their experiment has moved on, and how to read their effects."""

from typing import Literal

from stream_app.engine.config import ExperimentConfig, Metric
from stream_app.engine.standing import Standing
from stream_app.engine.status import Effect, Status, status_of

Finding = Literal["better", "worse", "unclear"]


class StatusCache:
    def __init__(self) -> None:
        self._cached: dict[str, tuple[int, Status]] = {}

    def of(self, standing: Standing) -> Status:
        cached = self._cached.get(standing.config.name)
        if cached is None or cached[0] != standing.position:
            cached = self._cached[standing.config.name] = standing.position, status_of(standing)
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
