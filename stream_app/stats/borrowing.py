"""How far a segment steers by the units of the others. It proves nothing.

Segments' effects are taken to scatter about common ones. While that scatter could be chance, all units are
pooled. Past that, each segment borrows little from all, and more from those that look like it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from stream_app.stats.arrays import Floats, ratio
from stream_app.stats.pairs import TOTAL, VARIANCE, WEIGHT

# Scatter counts from so many standard deviations above chance: over all units, and on a recent stretch.
_DEVIATIONS, _RECENT_DEVIATIONS = 1.0, 4.0
# Before any data, the odds that two segments of a scattered population have the same effects.
_ODDS_OF_TWINS = 0.2
# A segment's level and noise are shrunk towards the population's by this weight a pair.
_SHRINK_WEIGHT = 25.0
_MOST_LEVEL = 4.0


class _Effects(NamedTuple):
    """[..., segment, pair], as shares of the segment's level: twice the base rate has twice the effect."""

    estimates: Floats
    precisions: Floats


class Borrowing:
    def __init__(self, since_each: Floats) -> None:
        """From pair sums [moment, ..., segment, 4, K, K], of which the first moment's are of all units."""
        self._arms = since_each.shape[-1]
        every = _effects_of(since_each)
        effects = _Effects(*(each[0] for each in every))
        scatter = self._scatter(effects, _DEVIATIONS)
        # A segment that has changed lately must not be drowned out by the others.
        lately = np.maximum(self._scatter(every, _RECENT_DEVIATIONS), scatter)
        others = _over_segments(effects.precisions) - effects.precisions
        self._from_all = 1 / (1 + lately * others)
        self._from_twins = self._twins(effects, scatter) if scatter.any() else None
        self._still_twins = ratio(scatter, lately)[..., None, None]

    def lend(self, sums: Floats) -> Floats:
        """Each segment's own pair sums, with its part of the others'. They are of the first few moments."""
        from_all = np.zeros((len(sums), *sums.shape[1:-3], 1, self._arms, self._arms))
        from_all[(..., 0, *np.triu_indices(self._arms, 1))] = self._from_all[: len(sums)]
        from_all += from_all.mT
        lent: Floats = sums + from_all * (sums.sum(axis=-4, keepdims=True) - sums)
        if self._from_twins is not None:
            of_twins = (self._from_twins @ sums.reshape(*sums.shape[:-3], -1)).reshape(sums.shape)
            lent += (1 - from_all) * self._still_twins[: len(sums)] * of_twins
        return lent

    def _scatter(self, effects: _Effects, deviations: float) -> Floats:
        """The variance of an effect between segments, after DerSimonian and Laird, for all pairs at once."""
        estimates, precisions = effects
        total = _over_segments(precisions)
        common = ratio(_over_segments(estimates * precisions), total)
        chi_square = self._over_pairs(_over_segments((estimates - common) ** 2 * precisions))
        freedom = self._over_pairs(np.maximum(_over_segments(precisions > 0) - 1, 0))
        reach = self._over_pairs(total - ratio(_over_segments(precisions**2), total))
        return ratio(np.maximum(chi_square - freedom - deviations * np.sqrt(2 * freedom), 0), reach)

    def _twins(self, effects: _Effects, scatter: Floats) -> Floats:
        """[..., segment, other]: the chance that the two have the same effects."""
        estimates, precisions = effects
        own, other = precisions[..., None, :], precisions[..., None, :, :]
        precision = ratio(own * other, own + other)
        spread = 2 * scatter[..., None] * precision
        misfit = (estimates[..., None, :] - estimates[..., None, :, :]) ** 2 * precision
        log_odds = self._over_pairs(np.log1p(spread) - misfit * spread / (1 + spread))[..., 0] / 2
        chances: Floats = expit(log_odds + np.log(_ODDS_OF_TWINS)) * (1 - np.eye(estimates.shape[-2]))
        return chances

    def _over_pairs(self, by_pair: Floats) -> Floats:
        """K arms have K (K - 1) / 2 pairs, and only K - 1 independent ones."""
        total: Floats = by_pair.sum(axis=-1, keepdims=True) * 2 / self._arms
        return total


def _effects_of(sums: Floats) -> _Effects:
    pairs = (..., *np.triu_indices(sums.shape[-1], 1))
    weights, first, second = (each[pairs] for each in (sums[WEIGHT], sums[TOTAL], sums[TOTAL].mT))
    weight, shrink = weights.sum(axis=-1, keepdims=True), _SHRINK_WEIGHT * weights.shape[-1]

    def mean_of(by_pair: Floats) -> tuple[Floats, Floats]:
        total = by_pair.sum(axis=-1, keepdims=True)
        usual = ratio(_over_segments(total), _over_segments(weight))
        return (total + shrink * usual) / (weight + shrink), usual

    own, usual = mean_of(first + second)
    level = np.where(usual > 0, ratio(own, usual), 1).clip(1 / _MOST_LEVEL, _MOST_LEVEL)
    noise, _ = mean_of((sums[VARIANCE] + sums[VARIANCE].mT)[pairs])
    return _Effects(ratio(first - second, weights) / level, ratio(np.maximum(weights, 0) * level**2, noise))


def _over_segments(by_segment: np.ndarray) -> Floats:
    total: Floats = by_segment.sum(axis=-2, keepdims=True)
    return total
