"""Gives each segment its share of the units in an overall effect.

A pair's units weigh more while both arms have traffic. If the mix of segments shifts meanwhile, the weighted
effect leans towards the segments that came then.
"""

import numpy as np

from stream_app.stats.arrays import Floats, ratio
from stream_app.stats.memory import Remembered
from stream_app.stats.summary import Interval

# A steady mix gives a chi-square of about its degrees of freedom. It must be so many deviations above that.
_DEVIATIONS = 6


class Mix(Remembered):
    """[..., segment, i, j]: the sums of w and of its square, and the units that had any."""

    REMEMBERED = ("weights", "squares", "units")

    def __init__(self, arms: int, leading: tuple[int, ...]) -> None:
        self.weights, self.squares, self.units = np.zeros((3, *leading, arms, arms))

    def add(self, weights: Floats, units: Floats) -> None:
        units = units[..., None, None]
        self.weights, self.squares = self.weights + weights, self.squares + ratio(weights**2, units)
        self.units = self.units + units * (weights > 0)

    def tilts(self) -> Floats:
        """Each segment's share of the units less its share of the weight, as far as that is not chance."""
        weight, squares, units = (
            x.sum(axis=-3, keepdims=True) for x in (self.weights, self.squares, self.units)
        )
        shares = ratio(self.units, units)
        tilts = shares - ratio(self.weights, weight)
        by_chance = np.maximum(
            ratio(squares, weight**2) - ratio(np.ones(()), units), ratio(np.array(1e-9), units)
        )
        chi_square = ratio(ratio(tilts**2, shares).sum(axis=-3, keepdims=True), by_chance)
        freedom = np.maximum((shares > 0).sum(axis=-3, keepdims=True) - 1, 1)
        usual = freedom + _DEVIATIONS * np.sqrt(2 * freedom)
        return np.asarray(tilts * (1 - usual / np.maximum(chi_square, usual)))


def untilted(overall: Interval, by_segment: Interval, tilts: Floats, low: Floats, high: Floats) -> Interval:
    """The estimate moves. The interval grows to hold both the weighted average and the one by shares."""
    tilts, estimate = tilts[..., None, :, :], overall.estimate
    shift = (tilts * np.nan_to_num(by_segment.estimate - estimate[..., None, :, :, :])).sum(axis=-4)
    widths = np.minimum(by_segment.upper - by_segment.lower, high - low)
    doubt = np.sqrt(((tilts * widths / 2) ** 2).sum(axis=-4))
    return Interval(
        np.clip(estimate + shift, low, high),
        np.minimum(overall.lower, np.maximum(overall.lower + shift - doubt, low)),
        np.maximum(overall.upper, np.minimum(overall.upper + shift + doubt, high)),
    )
