"""What the segments say together: who disagrees with the whole, and what an arm each would gain."""

from collections.abc import Sequence

import numpy as np

from stream_app.engine.learn.results.facts import Facts
from stream_app.model.status import Dissent, SegmentGain
from stream_app.stats.race import NOBODY


def named_arm(facts: Facts) -> int:
    return max(int(facts.race.winner), int(facts.race.good_enough))


def dissent_from(arm: int, segments: Sequence[Facts]) -> list[Dissent]:
    """The segments in which another arm is proven to be better on the first metric."""
    found = []
    for own in segments:
        config, summary = own.row.config, own.summary
        least = (
            summary.lower[0, :, arm] if config.metrics[0].better == "higher" else -summary.upper[0, :, arm]
        )
        least = np.where(own.enabled, least, 0)
        better = int(own.race.winner)
        if better == NOBODY and least.max() > 0:
            better = int(least.argmax())
        if better not in (arm, NOBODY):
            found.append(Dissent(own.segment, config.arms[better]))
    return found


def best_arms(facts: Facts) -> list[int]:
    """By segment: what is proven of it; or else what it steers towards, or the whole population's leader."""
    row, leader = facts.row, facts.leader
    proven = {tuple(each.segment.values()): each.arm for each in dissent_from(leader, facts.segments)}
    best = []
    for id_, own in enumerate(facts.segments):
        likely = int(np.argmax(row.segment_tickets[id_])) if row.segment_tickets else leader
        better = proven.get(tuple(own.segment.values()))
        best.append(
            row.config.arms.index(better) if better else likely if named_arm(own) < 0 else named_arm(own)
        )
    return best


def gain_of(facts: Facts, best: list[int]) -> SegmentGain | None:
    """The segments' intervals hold together, so this one allows for the picking of the arms."""
    units = np.array([own.closed.units[0].sum() for own in facts.segments])
    if len({arm for arm, count in zip(best, units, strict=True) if count}) < 2:
        return None
    config = facts.row.config
    metric, arms = config.metrics[0], np.arange(len(config.arms))
    span, sign = metric.range[1] - metric.range[0], 1 if metric.better == "higher" else -1
    gains = np.zeros((3, len(arms)))  # over each arm
    for own, arm, share in zip(facts.segments, best, units / units.sum(), strict=True):
        estimate, *ends = (
            sign * x[0, arm] for x in (own.summary.estimate, own.summary.lower, own.summary.upper)
        )
        figures = np.array([np.nan_to_num(estimate), np.minimum(*ends), np.maximum(*ends)])
        gains += share * figures.clip(-span, span) * (arms != arm)
    gains[:, ~facts.enabled] = np.inf
    estimate, *ends = (sign * gains.min(axis=1)).tolist()
    return SegmentGain(config.arms[int(gains[0].argmin())], estimate, min(ends), max(ends))
