"""The running sums of one experiment, from which every estimate and every policy is computed."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig
from stream_app.stats.arrays import Floats, ratio
from stream_app.stats.memory import Remembered
from stream_app.stats.pairs import SLACK, TOTAL, VARIANCE, WEIGHT, efficient_shares, margins_of, pair_sums

# An arm's prediction is its own mean, shrunk towards the pooled mean by this many units.
_SHRINK_UNITS = 10.0
# Segments are many, so each one's own mean is trusted later.
_SEGMENT_SHRINK_UNITS = 30.0
_BY_ARM = ("counts", "sums", "squares", "expected", "count_variance", "inverse_weighted")


@dataclass(frozen=True)
class Scale:
    """The range of one unit's value of a metric, and which way is good."""

    low: float = 0
    high: float = 1
    higher_is_better: bool = True

    def __post_init__(self) -> None:
        if not (self.low < self.high and math.isfinite(self.high - self.low)):
            raise ArmstreamError(f"range is [{self.low}, {self.high}]; it must be finite, with low < high")

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def sign(self) -> float:
        return 1.0 if self.higher_is_better else -1.0


def scales_of(config: ExperimentConfig) -> list[Scale]:
    return [Scale(*metric.range, metric.better == "higher") for metric in config.metrics]


@dataclass(frozen=True)
class Errors:
    """A tally beside what earlier ones predicted. What is by metric is divided by its range's width."""

    propensities: Floats
    counts: Floats
    sums: Floats
    squares: Floats
    predicted: Floats
    errors: Floats
    squared_errors: Floats
    lows: Floats
    # How far one unit's prediction can be from `predicted`, if a covariate has moved it.
    below: Floats | float = 0.0
    above: Floats | float = 0.0

    @property
    def expected(self) -> Floats:
        expected: Floats = self.counts.sum(axis=-1, keepdims=True) * self.propensities
        return expected

    def pair_sums(self, shares: Floats) -> Floats:
        """[M, 4, K, K]"""
        by_metric = shares[..., None, :, :], self.expected[..., None, :]
        reach = self.below, self.above
        return pair_sums(*by_metric, self.errors, self.squared_errors, self.predicted, self.lows, reach)

    def inflated(self, metric: int) -> tuple[Floats, Floats]:
        """By arm: the total that all of the units would have scored in it, and the variance of that."""
        own, units = np.s_[..., metric, :], self.counts.sum(axis=-1, keepdims=True)
        totals = units * self.predicted[own] + ratio(self.errors[own], self.propensities)
        return totals, ratio(self.squared_errors[own], self.propensities**2)


class Evidence(Remembered):
    """Sums over closed units. Rewards are divided by their range's width, so any two differ by at most 1.

    pairs.py defines the sums by pair.
    """

    REMEMBERED = (*_BY_ARM, "pair_weight", "pair_total", "pair_variance", "pair_slack")

    def __init__(self, arms: int, scales: Sequence[Scale], runs: tuple[int, ...] = ()) -> None:
        self.arms = self.first_arms = arms  # those after the first ones were appended
        self.scales = tuple(scales)
        self.spans = np.array([[scale.span] for scale in scales], dtype=np.float64)
        self.lows = np.array([[scale.low] for scale in scales]) / self.spans
        # Most units of most metrics are worth nothing, so zero is the best first guess.
        self._first_guess = np.clip(0.0, self.lows, self.lows + 1)
        metrics = len(scales)
        self.counts = np.zeros((*runs, arms))
        self.sums = np.zeros((*runs, metrics, arms))
        self.squares = np.zeros((*runs, metrics, arms))
        self.expected = np.zeros((*runs, arms))  # pi
        self.count_variance = np.zeros((*runs, arms))  # pi (1 - pi)
        self.inverse_weighted = np.zeros((*runs, arms))  # reward / pi, of the first metric
        self.pair_weight = np.zeros((*runs, arms, arms))
        self.pair_total = np.zeros((*runs, metrics, arms, arms))
        self.pair_variance = np.zeros((*runs, metrics, arms, arms))
        self.pair_slack = np.zeros((*runs, metrics, arms, arms))

    def fold(self, propensities: Floats, counts: Floats, sums: Floats, squares: Floats) -> None:
        errors = self.errors_of(propensities, counts, sums, squares)
        self.add(errors, errors.pair_sums(efficient_shares(propensities)))

    def errors_of(self, propensities: Floats, counts: Floats, sums: Floats, squares: Floats) -> Errors:
        # Predictions must not have seen the tally: the intervals' theorem rests on that.
        predicted = self._predictions()
        sums = sums / self.spans
        squares = squares / self.spans / self.spans
        errors = sums - counts[..., None, :] * predicted
        squared_errors = np.maximum(squares - predicted * (sums + errors), 0.0)
        return Errors(propensities, counts, sums, squares, predicted, errors, squared_errors, self.lows)

    def add(self, tally: Errors, pairs: Floats) -> None:
        self._add_pairs(pairs)
        self.counts += tally.counts
        self.sums += tally.sums
        self.squares += tally.squares
        self.expected += tally.expected
        self.count_variance += tally.expected * (1 - tally.propensities)
        self.inverse_weighted += ratio(tally.sums[..., 0, :], tally.propensities)

    def add_up(self, by_segment: "SegmentEvidence", pairs: Floats) -> None:
        """After a tally has been added to the segments'."""
        self._add_pairs(pairs)
        for name in _BY_ARM:
            getattr(by_segment, name).sum(axis=self.counts.ndim - 1, out=getattr(self, name))

    def _add_pairs(self, pairs: Floats) -> None:
        self.pair_weight += pairs[WEIGHT][..., 0, :, :]
        self.pair_total += pairs[TOTAL]
        self.pair_variance += pairs[VARIANCE]
        self.pair_slack += pairs[SLACK]

    def pairs(self, metrics: int | slice = slice(None)) -> Floats:
        """In the shape that pairs.py takes."""
        weight = np.broadcast_to(self.pair_weight[..., None, :, :], self.pair_total.shape)
        sums = weight, self.pair_total, self.pair_variance, self.pair_slack
        return np.stack([each[..., metrics, :, :] for each in sums], axis=-3)

    def with_counts(self, counts: Floats) -> "Evidence":
        other = copy.copy(self)
        other.counts = counts
        return other

    def _predictions(self) -> Floats:
        return self._shrunk(self.sums, self.counts[..., None, :])

    def _shrunk(self, sums: Floats, counts: Floats) -> Floats:
        total, units = sums.sum(axis=-1, keepdims=True), counts.sum(axis=-1, keepdims=True)
        pooled = (total + self._first_guess) / (units + 1)
        shrunk: Floats = (sums + _SHRINK_UNITS * pooled) / (counts + _SHRINK_UNITS)
        return shrunk

    @property
    def units(self) -> Floats:
        """Closed units, with an axis of length 1 in the arms' place."""
        total: Floats = self.counts.sum(axis=-1, keepdims=True)
        return total

    def margins(self, level: float, metrics: int | slice = slice(None)) -> Floats:
        own = np.s_[..., metrics, :, :]
        return margins_of(self.pair_variance[own], self.pair_slack[own], level)

    def against_reference(self, pairs: Floats) -> Floats:
        """From [..., M, K, K], each arm against the one that was given the most traffic."""
        return np.take_along_axis(pairs, self.expected.argmax(axis=-1)[..., None, None, None], axis=-1)[
            ..., 0
        ]

    def means(self) -> Floats:
        """Each metric's sample mean by arm; 0 for an arm with no units."""
        return self.sums / np.maximum(self.counts, 1)[..., None, :]

    def variances(self) -> Floats:
        """Each metric's sample variance by arm; 0 for an arm with under two units."""
        spread = np.maximum(self.squares - self.sums * self.means(), 0.0)
        return spread / np.maximum(self.counts - 1, 1)[..., None, :]

    def rewards(self) -> Floats:
        """The first metric's sample means, signed so that higher is better."""
        return self.scales[0].sign * self.means()[..., 0, :]


class SegmentEvidence(Evidence):
    """The last of its leading axes is the segment."""

    def _predictions(self) -> Floats:
        """An arm's mean in a segment, shrunk towards its mean in all, plus how that segment differs."""
        sums, counts, shrink = self.sums, self.counts[..., None, :], _SEGMENT_SHRINK_UNITS
        usual = self._shrunk(sums.sum(axis=-3, keepdims=True), counts.sum(axis=-3, keepdims=True))
        level = (sums - counts * usual).sum(axis=-1, keepdims=True) / (self.units[..., None] + shrink)
        own: Floats = (sums + shrink * np.clip(usual + level, self.lows, self.lows + 1)) / (counts + shrink)
        return own
