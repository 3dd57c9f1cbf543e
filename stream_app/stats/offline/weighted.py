"""Limits from the shown arm's propensity alone.

The log does not say how small the other arms' propensities were, so weights have no bound. But weighted
rewards are never negative, which is all that a lower limit needs, and an upper limit is a lower limit of
1 - reward.
"""

from functools import reduce

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.offline.bounded import bounded_limits
from stream_app.stats.offline.ladders import floor_below
from stream_app.stats.offline.limits import NARROWING_PASSES, Limits, arm_level, limits
from stream_app.stats.offline.sums import Rows, Sums
from stream_app.stats.summary import pair_level

# Cutting weights only lowers a lower limit's mean, and stops one tiny propensity from swamping the variance.
WEIGHT_CAPS = (10.0, 100.0, 1e3, 1e5)
RHO = 100.0


def capped_sums(rows: Rows, propensity: Floats) -> list[Sums]:
    """For each cap, up to the first that cuts nothing."""
    weight = 1 / propensity
    cutting = int(np.searchsorted(WEIGHT_CAPS, weight.max()))
    return [rows.sums(np.minimum(weight, cap)) for cap in WEIGHT_CAPS[: cutting + 1]]


def weighted_limits(
    rows: Rows, propensity: Floats, capped: list[Sums], floor: float | None, budget: float
) -> Limits:
    """`floor`, if known, is under every arm's propensity on every row."""
    share = 1.0
    if floor is None and rows.arms == 2 and propensity.max() < 1:
        floor, share = floor_below(float(min(propensity.min(), 1 - propensity.max())))
    units = float(rows.count.sum())
    each = budget / (1 if floor is None else 2)
    found = [_unbounded_limits(sums, units, each / len(WEIGHT_CAPS)) for sums in capped]
    if floor is not None:
        found.append(bounded_limits(rows.sums(np.minimum(floor / propensity, 1)), each * share))
    return reduce(Limits.within, found)


def _unbounded_limits(sums: Sums, units: float, budget: float) -> Limits:
    arms = len(sums.w)
    gains, gain_squares = sums.wr, sums.wwrr
    losses, loss_squares = sums.w - sums.wr, sums.squared_errors(1.0)
    low = _least_mean(gains, gain_squares, units, arm_level(arms, budget))
    high = 1 - _least_mean(losses, loss_squares, units, arm_level(arms, budget))
    # Half of arm i's gain plus half of arm j's loss has the mean (1 + effect) / 2.
    halves, squares = (gains[:, None] + losses) / 2, (gain_squares[:, None] + loss_squares) / 4
    return limits(low, high, 2 * _least_mean(halves, squares, units, pair_level(arms, budget)) - 1)


def _least_mean(total: Floats, squares: Floats, units: float, level: float) -> Floats:
    """For terms that are never negative, with a mean of at most 1."""
    least = np.zeros_like(total)
    for _ in range(NARROWING_PASSES):
        variance = np.maximum(squares - 2 * least * total + units * least**2, 0.0)
        least = np.clip((total - tabulated_boundary(variance, level, RHO)) / units, 0, 1)
    return least
