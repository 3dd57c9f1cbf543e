"""The effects table: which pairs it has, and the figures of each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.status import Effect, Recent, SegmentStatus, Status

# With more arms than this, only the pairs against the control are shown. JSON has them all.
MAX_ARMS_FOR_ALL_PAIRS = 6

Finding = Literal["better", "worse", "ahead", "behind", "was better", "was worse", "disabled", "not proven"]
Judged = Status | SegmentStatus
_NOTHING_RECENT = Recent(None, None, None)


@dataclass(frozen=True)
class Figures:
    estimate: str
    interval: str


@dataclass(frozen=True)
class EffectRow:
    effect: Effect
    finding: Finding
    all_time: Figures
    recent: Figures | None
    lift: str


def finding(effect: Effect | Recent, metric: Metric) -> Finding:
    """What the interval proves about `arm` next to `versus`."""
    rose, fell = (effect.lower or 0) > 0, (effect.upper or 0) < 0
    if not (rose or fell):
        return "not proven"
    return "better" if rose == (metric.better == "higher") else "worse"


def against_control(config: ExperimentConfig, status: Judged) -> list[tuple[Metric, list[Effect]]]:
    """Each metric, the optimised one first, with every other arm's effect over the control."""
    return _by_metric(config.reported, (each for each in status.effects if each.versus == config.arms[0]))


def effects_table(config: ExperimentConfig, status: Judged) -> list[tuple[Metric, list[EffectRow]]]:
    (first, contest), *watched = _by_metric(config.reported, shown_pairs(config.arms, status.effects))
    return [
        (first, effect_rows(first, contest, status)),
        *((metric, effect_rows(metric, effects)) for metric, effects in watched),
    ]


def shown_pairs(arms: Sequence[str], effects: Iterable[Effect]) -> list[Effect]:
    return [each for each in effects if each.versus == arms[0] or len(arms) <= MAX_ARMS_FOR_ALL_PAIRS]


def effect_rows(metric: Metric, effects: Sequence[Effect], judged: Judged | None = None) -> list[EffectRow]:
    """`judged` is the status whose verdict is about this metric."""
    recents = [effect.recent or _NOTHING_RECENT for effect in effects]
    return [
        EffectRow(
            effect,
            _finding_under(judged, effect, metric) if judged else finding(effect, metric),
            all_time,
            None if recent.estimate is None else of_late,
            wording.lift(effect.lift),
        )
        for effect, recent, all_time, of_late in zip(
            effects, recents, _figures(metric, effects), _figures(metric, recents), strict=True
        )
    ]


def _finding_under(status: Judged, effect: Effect, metric: Metric) -> Finding:
    """The verdict's test can prove a lead before the interval does, and a row must not contradict it."""
    by_interval, pair = finding(effect, metric), (effect.arm, effect.versus)
    leader = status.verdict.arm
    if leader not in pair:
        return by_interval
    if status.verdict.kind == "changed":
        # The all-time effect can go on favouring a winner long after it was withdrawn.
        in_favour = "better" if leader == effect.arm else "worse"
        if by_interval == in_favour != finding(effect.recent or _NOTHING_RECENT, metric):
            return "was better" if leader == effect.arm else "was worse"
    if not _is_proven_ahead(status, metric, pair):
        return by_interval
    if any(arm.disabled for arm in status.arms if arm.arm in pair):  # a leader need not have beaten those
        return "disabled" if by_interval == "not proven" else by_interval
    if leader == effect.arm:
        return "better" if by_interval == "better" else "ahead"
    return "worse" if by_interval == "worse" else "behind"


def _is_proven_ahead(status: Judged, metric: Metric, pair: tuple[str, str]) -> bool:
    """Whether the verdict claims that its arm leads the other one of the pair."""
    verdict, lead = status.verdict, status.verdict.lead
    if verdict.kind in ("ship", "ahead") or (isinstance(status, Status) and verdict.arm == status.winner):
        return True
    if lead is None:
        return False
    # A trade-off or a near-tie may have beaten some arms and not others.
    if lead.versus in pair:
        return lead.at_least > 0 if metric.better == "higher" else lead.at_least < 0
    return [arm.arm for arm in status.arms if arm.active] == [verdict.arm]


def _figures(metric: Metric, some: Sequence[Effect | Recent]) -> list[Figures]:
    limited = [(each.estimate, each.lower, each.upper) for each in some]
    return [
        Figures(*texts) for texts in wording.estimates(limited, wording.effect_factor(metric), signed=True)
    ]


def _by_metric(metrics: Sequence[Metric], effects: Iterable[Effect]) -> list[tuple[Metric, list[Effect]]]:
    grouped: dict[str, list[Effect]] = {metric.name: [] for metric in metrics}
    for effect in effects:
        grouped[effect.metric].append(effect)
    return list(zip(metrics, grouped.values(), strict=True))
