"""The running sums of one experiment, from which every estimate and every policy is computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import tabulated_boundary

# An arm's prediction is its own mean, shrunk towards the pooled mean by this many units.
_SHRINK_UNITS = 10.0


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


class Evidence:
    """Sums over closed units. Rewards are divided by their range's width, so any two differ by at most 1.

    For arms i and j, a unit drawn under pi has the weight w = pi(i) pi(j) / (pi(i) + pi(j)), and arm i's
    part of its prediction error is z = w [arm = i] (reward - m(i)) / pi(i).
    """

    FIELDS = (
        "counts",
        "sums",
        "squares",
        "expected",
        "count_variance",
        "inverse_weighted",
        "pair_weight",
        "pair_total",
        "pair_variance",
        "pair_slack",
    )

    def __init__(self, arms: int, scales: Sequence[Scale], runs: tuple[int, ...] = ()) -> None:
        self.arms = arms
        self.scales = tuple(scales)
        self.spans = np.array([[scale.span] for scale in scales], dtype=np.float64)
        self._lows = np.array([[scale.low] for scale in scales]) / self.spans
        # Most units of most metrics are worth nothing, so zero is the best first guess.
        self._first_guess = np.clip(0.0, self._lows, self._lows + 1)
        metrics = len(scales)
        self.counts = np.zeros((*runs, arms))
        self.sums = np.zeros((*runs, metrics, arms))
        self.squares = np.zeros((*runs, metrics, arms))
        self.expected = np.zeros((*runs, arms))  # pi
        self.count_variance = np.zeros((*runs, arms))  # pi (1 - pi)
        self.inverse_weighted = np.zeros((*runs, arms))  # reward / pi, of the first metric
        self.pair_weight = np.zeros((*runs, arms, arms))  # w
        self.pair_total = np.zeros((*runs, metrics, arms, arms))  # z + w m(i)
        self.pair_variance = np.zeros((*runs, metrics, arms, arms))  # z^2
        # (1 - c) z^2 of both arms, where c is the furthest that z could have gone against i and for j.
        self.pair_slack = np.zeros((*runs, metrics, arms, arms))

    def fold(self, propensities: Floats, counts: Floats, sums: Floats, squares: Floats) -> None:
        # Predictions must not have seen the tally: the intervals' theorem rests on that.
        predicted = self._predictions()
        sums = sums / self.spans
        squares = squares / self.spans / self.spans
        errors = sums - counts[..., None, :] * predicted
        squared_errors = np.maximum(squares - predicted * (sums + errors), 0.0)
        expected = counts.sum(axis=-1, keepdims=True) * propensities
        other = propensities[..., None, :]
        share = other / (propensities[..., None] + other)  # w / pi(i)

        self.pair_weight += share * expected[..., None]
        share = share[..., None, :, :]
        self.pair_total += share * (errors + expected[..., None, :] * predicted)[..., None]
        variance = share * share * squared_errors[..., None]
        self.pair_variance += variance
        fall = share * (predicted - self._lows)[..., None]
        self.pair_slack += variance * (1 - fall) + (variance * (1 - share + fall)).mT
        self.counts += counts
        self.sums += sums
        self.squares += squares
        self.expected += expected
        self.count_variance += expected * (1 - propensities)
        self.inverse_weighted += sums[..., 0, :] / propensities

    def _predictions(self) -> Floats:
        pooled = (self.sums.sum(axis=-1, keepdims=True) + self._first_guess) / (self.units[..., None] + 1)
        shrunk: Floats = (self.sums + _SHRINK_UNITS * pooled) / (self.counts[..., None, :] + _SHRINK_UNITS)
        return shrunk

    @property
    def units(self) -> Floats:
        """Closed units, with an axis of length 1 in the arms' place."""
        total: Floats = self.counts.sum(axis=-1, keepdims=True)
        return total

    def margins(self, level: float, metrics: int | slice = slice(None)) -> Floats:
        """[i, j]: what the weighted sum for i minus j ever overshoots by with probability at most `level`."""
        variance = self.pair_variance[..., metrics, :, :]
        return tabulated_boundary(variance + variance.mT, level, slack=self.pair_slack[..., metrics, :, :])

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
