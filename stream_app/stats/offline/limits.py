"""Simultaneous limits for every arm's mean and every pair's difference, on the unit scale."""

from dataclasses import dataclass

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.summary import BASELINE_BUDGET

# Each pass starts from valid limits and gives valid limits, so stopping early only leaves them wider.
NARROWING_PASSES = 12


@dataclass(frozen=True)
class Limits:
    low: Floats
    high: Floats
    pair_low: Floats  # [i, j] is under arm i's mean minus arm j's, so -[j, i] is over it

    def within(self, other: "Limits") -> "Limits":
        return Limits(
            np.maximum(self.low, other.low),
            np.minimum(self.high, other.high),
            np.maximum(self.pair_low, other.pair_low),
        )


def limits(low: Floats, high: Floats, pair_low: Floats) -> Limits:
    """Held to what the range and the arms' own limits allow."""
    low, high = np.clip(low, 0, 1), np.clip(high, 0, 1)
    return Limits(low, high, np.clip(pair_low, low[:, None] - high, 1))


def arm_level(arms: int, budget: float) -> float:
    """The arms' limits bound lifts and the pairs' variances."""
    return budget * BASELINE_BUDGET / (2 * arms)
