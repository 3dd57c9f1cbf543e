"""An experiment's segments, each as one line, in the order in which they matter."""

from dataclasses import dataclass

from stream_app.engine.learn.results import sentences
from stream_app.model import wording
from stream_app.model.config import ExperimentConfig
from stream_app.model.segments import label_of
from stream_app.model.status import SegmentStatus, Status, VerdictKind
from stream_app.views.effects import EffectRow, against_control, effect_rows, finding

# What a segment's verdict makes of its best arm, if it names that one.
STANDINGS: dict[VerdictKind, str] = {
    "ship": "winner",
    "good_enough": "good enough",
    "ahead": "ahead",
    "trade_off": "trade-off",
    "changed": "withdrawn",
}


@dataclass(frozen=True)
class SegmentLine:
    own: SegmentStatus
    label: str
    units: int
    standing: str
    disagrees: bool
    shipped: str | None
    contest: EffectRow  # against the control, on the first metric: its best arm, or else the overall leader
    harms: list[str]


def units_of(segment: SegmentStatus) -> int:
    return sum(arm.units for arm in segment.arms)


def ranked(status: Status) -> list[SegmentStatus]:
    """Those with units: first the ones that disagree with the whole, and then the largest."""
    dissent = dissenting(status)
    entered = filter(units_of, status.segments)
    return sorted(entered, key=lambda each: (label_of(each.segment) not in dissent, -units_of(each)))


def dissenting(status: Status) -> dict[str, str]:
    """By label, the arm that is proven to be better there."""
    return {label_of(each.segment): each.arm for each in status.verdict.dissent}


def segment_lines(config: ExperimentConfig, status: Status) -> list[SegmentLine]:
    dissent = dissenting(status)
    return [_line(config, status, each, label_of(each.segment) in dissent) for each in ranked(status)]


def shipped_arms(status: Status) -> set[str]:
    """Those that are shipped, or being shipped, to anyone."""
    arms = [_shipped_to(each, status) for each in status.segments] or [status.shipped or status.shipping]
    return set(filter(None, arms))


def remarks(config: ExperimentConfig, status: Status) -> list[str]:
    found = []
    if status.segment_gain:
        found.append(sentences.gain(config, status.segment_gain))
        found.append(
            "Picking each segment's best arm flatters the estimate of the gain, but not its interval."
        )
    if empty := [label_of(each.segment) for each in status.segments if not units_of(each)]:
        found.append(f"No units so far: {wording.names(empty)}.")
    return found


def _line(config: ExperimentConfig, status: Status, own: SegmentStatus, disagrees: bool) -> SegmentLine:
    (first, effects), *watched = against_control(config, own)
    by_arm, sign = {each.arm: each for each in effects}, 1 if first.better == "higher" else -1
    leader = status.verdict.arm or (status.segment_gain.versus if status.segment_gain else "")
    effect = (
        by_arm.get(own.best_arm)
        or by_arm.get(leader)
        or max(effects, key=lambda each: (each.estimate is not None, sign * (each.estimate or 0)))
    )
    harmed: dict[str, list[str]] = {}
    for metric, some in watched:
        for each in some:
            if finding(each, metric) == "worse":
                harmed.setdefault(each.arm, []).append(metric.name)
    harms = [f"{arm} has harmed {wording.names(metrics)}" for arm, metrics in harmed.items()]
    standing = STANDINGS.get(own.verdict.kind) if own.verdict.arm == own.best_arm else None
    return SegmentLine(
        own,
        label_of(own.segment),
        units_of(own),
        standing or "no winner",
        disagrees,
        _shipped_to(own, status),
        effect_rows(first, [effect], own)[0],
        harms,
    )


def _shipped_to(segment: SegmentStatus, status: Status) -> str | None:
    if not status.shipping:
        return segment.shipped
    return next((arm.arm for arm in segment.arms if arm.propensity == 1), status.shipping)
