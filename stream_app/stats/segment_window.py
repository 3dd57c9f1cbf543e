"""A window whose tallies have a segment axis, last among their leading ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stream_app.model.config import ExperimentConfig, MetricGroup
from stream_app.stats import ratios
from stream_app.stats.arrays import Floats, ratio
from stream_app.stats.capacity import Capacity
from stream_app.stats.evidence import Errors, Evidence, SegmentEvidence
from stream_app.stats.extras import Extras
from stream_app.stats.mix import Mix, untilted
from stream_app.stats.pairs import SLACK, VARIANCE, WEIGHT
from stream_app.stats.summary import Interval, Summary, baselines, effects, lifts_over, summarise
from stream_app.stats.window import Folded, Window, shares_of


def segment_confidence(config: ExperimentConfig) -> float:
    """Each segment's, so that all hold together."""
    return 1 - (1 - config.confidence) / config.segment_count


class SegmentWindow(Window):
    """Each segment weighs its units for itself. For the whole population, all of an epoch's weigh alike."""

    REMEMBERED = (*Window.REMEMBERED, "by_segment", "mix", "ratios_by_segment")

    def __init__(
        self, config: ExperimentConfig, group: MetricGroup, evidence: Evidence, room: Capacity
    ) -> None:
        super().__init__(config, group, evidence, room)
        leading, self._confidence = self.cohorts.leading, segment_confidence(config)
        self.by_segment = self.predictor = SegmentEvidence(evidence.arms, evidence.scales, leading)
        self.by_segment.first_arms = evidence.first_arms
        self.mix = Mix(evidence.arms, leading)
        self.ratios_by_segment = self._ratios_of(config, self.by_segment, 1)

    def add(
        self, errors: Errors, more: Extras, whole: Floats, floors: Floats | None, drawn_ms: int
    ) -> list[Folded]:
        own_shares = shares_of(whole, floors)
        own = Folded(*map(errors.pair_sums, own_shares))
        self.by_segment.add(errors, own.weighted)

        least = whole.min(axis=-2, keepdims=True)
        common = shares_of(least, None if floors is None else floors.min(axis=-2, keepdims=True))
        shares = [each * ratio(least, whole)[..., None] for each in common]
        parts = Folded(*(_of_the_population(errors, each) for each in shares))
        overall = Folded(*(each.sum(axis=-5) for each in parts))
        self.evidence.add_up(self.by_segment, overall.weighted)
        self.mix.add(parts.weighted[WEIGHT][..., 0, :, :], errors.counts.sum(axis=-1))

        units = self.cohorts.units_in(errors.counts)
        self.follow(overall.efficient, units, drawn_ms)
        for name in self.ratios.keys() & more.keys():
            totals, moments = more[name][..., 0, : ratios.OF_OF, :], (more[name], errors.propensities)
            self.ratios_by_segment[name].add(
                totals, ratios.pair_sums(own_shares[1], *moments), units, drawn_ms
            )
            sums = ratios.pair_sums(shares[1], *moments).sum(axis=-4)
            self.ratios[name].add(totals.sum(axis=-3), sums, units, drawn_ms)
        return [overall, own]

    def effects(self, confidence: float) -> Interval:
        return self._by_shares(effects(self.evidence, confidence), effects, -1, 1)

    def summary(self, confidence: float, paper: tuple[Floats, Floats] | None = None) -> Summary:
        summary = summarise(self.evidence, confidence, paper)
        if not self.mix.tilts().any():
            return summary
        effect, lows = self.effects(confidence), self.evidence.lows[..., None]
        baseline = self._by_shares(baselines(self.evidence, confidence), baselines, lows, lows + 1)
        lift, lift_lower, lift_upper = lifts_over(self.evidence, effect, baseline)
        return replace(summary, **effect._asdict(), lift=lift, lift_lower=lift_lower, lift_upper=lift_upper)

    def segment_summary(self) -> Summary:
        return summarise(self.by_segment, self._confidence, None)

    def _by_shares(
        self,
        overall: Interval,
        of: Callable[[Evidence, float], Interval],
        low: Floats | float,
        high: Floats | float,
    ) -> Interval:
        """`low` and `high` are what is possible, in widths of the metric's range."""
        tilts, spans = self.mix.tilts(), self.evidence.spans[..., None]
        if not tilts.any():
            return overall
        return untilted(overall, of(self.by_segment, self._confidence), tilts, low * spans, high * spans)


def _of_the_population(errors: Errors, shares: Floats) -> Floats:
    """Each segment's part of the pair sums. Which segments come is chance too, so a unit's predicted
    difference counts as an error; docs/methods.md has the reasons."""
    sums, shares = errors.pair_sums(shares), shares[..., None, :, :]
    predicted, units = errors.predicted, errors.counts.sum(axis=-1)[..., None, None, None]
    step = shares * errors.propensities[..., None, :, None] * (predicted[..., None] - predicted[..., None, :])
    sums[SLACK] -= (sums[VARIANCE] + sums[VARIANCE].mT) * np.maximum(-step, 0)
    sums[VARIANCE] += np.maximum(2 * step * shares * errors.errors[..., None], 0) + units * step**2 / 2
    return sums
