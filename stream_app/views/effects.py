"""The effects table: which pairs it has, and the figures of each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.status import Effect, Status

# With more arms than this, only the pairs against the control are shown. JSON has them all.
MAX_ARMS_FOR_ALL_PAIRS = 6

Finding = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class EffectRow:
    effect: Effect
    finding: Finding
    estimate: str
    interval: str
    lift: str


def finding(effect: Effect, metric: Metric) -> Finding:
    """What the interval proves about `arm` next to `versus`."""
    rose, fell = (effect.lower or 0) > 0, (effect.upper or 0) < 0
    if not (rose or fell):
        return "unclear"
    return "better" if rose == (metric.better == "higher") else "worse"


def against_control(config: ExperimentConfig, status: Status) -> list[tuple[Metric, list[Effect]]]:
    """Each metric, the optimised one first, with every other arm's effect over the control."""
    return _by_metric(config.metrics, (each for each in status.effects if each.versus == config.arms[0]))


def effects_table(
    arms: Sequence[str], metrics: Sequence[Metric], effects: Sequence[Effect]
) -> list[tuple[Metric, list[EffectRow]]]:
    shown = (each for each in effects if each.versus == arms[0] or len(arms) <= MAX_ARMS_FOR_ALL_PAIRS)
    return [(metric, effect_rows(metric, own)) for metric, own in _by_metric(metrics, shown)]


def effect_rows(metric: Metric, effects: Sequence[Effect]) -> list[EffectRow]:
    limited = [(effect.estimate, effect.lower, effect.upper) for effect in effects]
    figures = wording.estimates(limited, wording.effect_factor(metric), signed=True)
    return [
        EffectRow(effect, finding(effect, metric), estimate, interval, wording.lift(effect.lift))
        for effect, (estimate, interval) in zip(effects, figures, strict=True)
    ]


def _by_metric(metrics: Sequence[Metric], effects: Iterable[Effect]) -> list[tuple[Metric, list[Effect]]]:
    grouped: dict[str, list[Effect]] = {metric.name: [] for metric in metrics}
    for effect in effects:
        grouped[effect.metric].append(effect)
    return list(zip(metrics, grouped.values(), strict=True))
