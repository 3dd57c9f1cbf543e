"""Limits for weights with a known bound: a fixed split, or propensities with a floor.

Each unit's term is its weighted reward less its arm's true mean. That centre is a constant, so the sums do
not depend on the rows' order; it is unknown, so the variance is taken at its worst within the arms' limits.
"""

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.offline.ladders import nearest_split_rungs, rung_share, split_ratios
from stream_app.stats.offline.limits import NARROWING_PASSES, Limits, arm_level, limits
from stream_app.stats.offline.sums import Sums
from stream_app.stats.summary import pair_level

# Tightest near a variance of 40, which is about as many conversions, and slow to loosen above that.
RHO = 4.0


def bounded_limits(sums: Sums, budget: float, split: Floats | None = None) -> Limits:
    """Every weight in `sums` is at most 1. Without `split`, the arms' total weights should be about equal."""
    arms = len(sums.w)
    ratios = np.ones((arms, arms)) if split is None else split[:, None] / split
    low, high = _arm_limits(sums, arm_level(arms, budget))
    levels = np.full((arms, arms), pair_level(arms, budget))
    return limits(low, high, _pair_low(sums, low, high, ratios, levels))


def unknown_split_limits(sums: Sums, budget: float) -> Limits:
    """Each pair takes the better of an even split and the ladder's ratio nearest to its counts."""
    arms = len(sums.w)
    low, high = _arm_limits(sums, arm_level(arms, budget))
    nearest = nearest_split_rungs(sums.w)
    candidates = [
        _pair_low(
            sums, low, high, split_ratios(rungs), pair_level(arms, budget) * np.vectorize(rung_share)(rungs)
        )
        for rungs in (nearest, np.zeros_like(nearest))
    ]
    return limits(low, high, np.max(candidates, axis=0))


def _arm_limits(sums: Sums, level: float) -> tuple[Floats, Floats]:
    means = sums.means()
    sides = np.array([[-1.0], [1.0]])
    ends = np.clip(means + sides, 0, 1)
    for _ in range(NARROWING_PASSES):
        variance = np.maximum(sums.squared_errors(ends), sums.squared_errors(means))
        with np.errstate(divide="ignore"):
            ends = np.clip(means + sides * tabulated_boundary(variance, level, RHO) / sums.w, 0, 1)
    return ends[0], ends[1]


def _pair_low(sums: Sums, low: Floats, high: Floats, ratios: Floats, levels: Floats) -> Floats:
    """`ratios[i, j]` guesses arm i's total weight over arm j's. A poor guess only widens the limit."""
    means = sums.means()
    scale = np.minimum(1 / ratios, 1)
    variance = scale**2 * np.maximum(sums.squared_errors(low), sums.squared_errors(high))[:, None]
    # A unit of arm i counts against i by at most its arm's mean, and one of arm j by 1 less its arm's mean.
    least = scale**2 * sums.squared_errors(sums.wwr / np.where(sums.ww > 0, sums.ww, 1))[:, None]
    slack = least * (1 - scale * high[:, None]) + (least * (1 - scale * (1 - low[:, None]))).T
    variance, margin = variance + variance.T, np.empty_like(variance)
    for level in np.unique(levels).tolist():
        at = levels == level
        margin[at] = tabulated_boundary(variance[at], level, RHO, slack[at])
    # With e an arm's error, own e(i) - other e(j) <= margin. Solve for the greatest e(i) - e(j).
    own = scale * sums.w[:, None]
    other = own.T
    errors = np.stack([means - high, means - low])
    with np.errstate(divide="ignore", invalid="ignore"):
        by_own = (margin + ((other - own) * errors[:, None, :]).max(axis=0)) / own
        by_other = (margin + ((other - own) * errors[:, :, None]).max(axis=0)) / other
    overshoot = np.where((own > 0) & (other > 0), np.minimum(by_own, by_other), np.inf)
    return means[:, None] - means - overshoot
