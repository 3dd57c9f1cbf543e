"""Rows on the unit scale, and their sums by arm."""

from dataclasses import dataclass

import numpy as np

from stream_app.stats.arrays import Floats, Ints


@dataclass(frozen=True)
class Sums:
    """Over each arm's units, with w a unit's weight and r its reward."""

    w: Floats
    wr: Floats
    ww: Floats
    wwr: Floats
    wwrr: Floats

    def means(self) -> Floats:
        """0 for an arm with no units."""
        return self.wr / np.where(self.w > 0, self.w, 1)

    def squared_errors(self, centre: Floats | float) -> Floats:
        """The sum of (w (r - centre))^2."""
        return np.maximum(self.wwrr - 2 * centre * self.wwr + centre**2 * self.ww, 0.0)


@dataclass(frozen=True)
class Rows:
    """Rewards are from 0 to 1. A row stands for `count` units, whose mean is `reward`."""

    arms: int
    arm: Ints
    reward: Floats
    count: Floats

    def squares(self) -> Floats:
        """The most that the mean squared reward can be: several units may each have had 0 or 1."""
        return np.where(self.count > 1, self.reward, self.reward**2)

    def by_arm(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self.arm, values, self.arms), dtype=np.float64)

    def sums(self, weight: Floats | float = 1.0) -> Sums:
        once = self.count * weight
        twice = once * weight
        terms = (
            (once, 1.0),
            (once, self.reward),
            (twice, 1.0),
            (twice, self.reward),
            (twice, self.squares()),
        )
        return Sums(*(self.by_arm(weights * values) for weights, values in terms))
