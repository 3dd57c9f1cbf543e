"""What the segments say together: who disagrees with the whole, and what an arm each would gain."""

from collections.abc import Sequence

import numpy as np

from stream_app.engine.learn.results.facts import Facts
from stream_app.model.status import Dissent, SegmentGain
from stream_app.stats.arrays import Floats
from stream_app.stats.race import NOBODY


def named_arm(facts: Facts) -> int:
    return max(int(facts.race.winner), int(facts.race.good_enough))


def dissent_from(arm: int, segments: Sequence[Facts]) -> list[Dissent]:
    """The segments in which another arm is proven to be better on the first metric."""
    found = []
    for own in segments:
        least, better = np.where(own.enabled, _advantages(own)[1, :, arm], 0), int(own.race.winner)
        if better == NOBODY and least.max() > 0:
            better = int(least.argmax())
        if better not in (arm, NOBODY):
            found.append(Dissent(own.segment, own.row.config.arms[better]))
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
    gains, is_compared = np.zeros((3, len(arms))), np.zeros(len(arms), bool)  # over each arm
    for own, arm, share in zip(facts.segments, best, units / units.sum(), strict=True):
        figures = np.where(arms == arm, np.nan, _advantages(own)[:, arm])
        is_compared |= np.isfinite(figures[0])
        gains += share * np.nan_to_num(figures.clip(-span, span))
    gains[:, ~facts.enabled] = gains[0, ~is_compared] = np.inf
    if np.isinf(gains[0]).all():
        return None
    estimate, *ends = (sign * gains.min(axis=1)).tolist()
    return SegmentGain(config.arms[int(gains[0].argmin())], estimate, min(ends), max(ends))


def _advantages(own: Facts) -> Floats:
    """[3, i, j]: by how much i is better than j on the first metric, and at least, and at most.

    A race that has started again leaves out units that no longer say what the arms are like, so this does.
    """
    metric, summary = own.row.config.metrics[0], own.summary
    if own.has_restarted:
        estimate, least = (each * (metric.range[1] - metric.range[0]) for each in own.race.advantages())
        return np.array([estimate, least, -least.T])
    figures = np.array([summary.estimate[0], summary.lower[0], summary.upper[0]])
    return figures if metric.better == "higher" else -figures[[0, 2, 1]]
