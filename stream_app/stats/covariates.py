"""A number that was known before a unit's draw, which sharpens the prediction of one metric.

It adds one line to every arm's prediction. The line is fitted on earlier tallies and kept within the metric's
range, which is all that the intervals' proof asks of a prediction.
"""

from dataclasses import replace

import numpy as np

from stream_app.stats.arrays import Floats, ratio
from stream_app.stats.evidence import Errors
from stream_app.stats.extras import by_power
from stream_app.stats.memory import Remembered

# The columns of its moments, where x is the covariate, or 0 unless it is known, and y is the reward.
UNITS, KNOWN, X, XX, Y, KNOWN_Y, XY = range(7)
# A value so many times the usual ones is taken for a mistake.
WILD = 1_000
_SHRINK_UNITS = 20.0
# Of the slope times the covariate, in ranges of the metric. Past it, rounding would eat the squared errors.
_STEEPEST = 1e4


class Covariate(Remembered):
    """With `segmented`, the last of the leading axes is the segment. All segments share one slope."""

    REMEMBERED = ("sums", "widest")

    def __init__(self, place: int, span: float, leading: tuple[int, ...], *, segmented: bool) -> None:
        self._place, self._span, self._axes = place, span, (-2,) if segmented else ()
        self.sums, self.widest = np.zeros((XY + 1, *leading, 1)), np.zeros((*leading, 1))

    def sharpen(self, tally: Errors, moments: Floats, reach: Floats) -> Errors:
        """The tally's errors against predictions that use the covariate. It then joins the fit."""
        plain, once, twice = by_power(moments, tally.propensities)
        low, high = (
            sign * reach[..., end, :].max(axis=-1, keepdims=True) for end, sign in enumerate((-1, 1))
        )
        size = np.maximum(-low, high).max(axis=self._axes, keepdims=True)
        # With few units at hand, a shard cannot tell a wild value, and one would spoil the fit for good.
        is_kept = (size == 0) | (self.widest <= WILD * size)
        self.sums, self.widest = self.sums * is_kept, np.maximum(self.widest * is_kept, size)

        own = np.s_[..., self._place, :]
        predicted, bottom = tally.predicted[own], tally.lows[self._place]
        base, step, slope = self._line(size)
        ends = np.stack([0 * base, base, base + step + slope * low, base + step + slope * high])
        below, above = -ends.min(axis=0), ends.max(axis=0)
        rooms = (
            predicted.min(axis=-1, keepdims=True) - bottom,
            bottom + 1 - predicted.max(axis=-1, keepdims=True),
        )
        share = np.minimum(_fitting(below, rooms[0]), _fitting(above, rooms[1]))
        base, step, slope = base * share, step * share, slope * share

        def added(sums: Floats, columns: tuple[int, int, int] = (UNITS, KNOWN, X)) -> Floats:
            total: Floats = base * sums[columns[0]] + step * sums[columns[1]] + slope * sums[columns[2]]
            return total

        with_errors = added(twice, (Y, KNOWN_Y, XY)) / self._span - predicted * added(twice)
        squares = (
            base * added(twice) + step * added(twice, (KNOWN, KNOWN, X)) + slope * added(twice, (X, X, XX))
        )
        mean = ratio(added(plain).sum(axis=-1, keepdims=True), tally.counts.sum(axis=-1, keepdims=True))
        changes = {
            "predicted": predicted + mean,
            "errors": tally.errors[own] - added(once),
            "squared_errors": np.maximum(tally.squared_errors[own] - 2 * with_errors + squares, 0),
            "below": below * share + mean,
            "above": above * share - mean,
        }
        arrays = {name: np.broadcast_to(getattr(tally, name), tally.errors.shape).copy() for name in changes}
        for name, values in changes.items():
            arrays[name][own] = values
        self.sums = self.sums + plain.sum(axis=-1, keepdims=True)
        return replace(tally, **arrays)

    def _line(self, size: Floats) -> tuple[Floats, Floats, Floats]:
        """What is added to every prediction, what more if the covariate is known, and its slope."""
        sums = self.sums

        def pooled(values: Floats) -> Floats:
            total: Floats = values.sum(axis=self._axes, keepdims=True)
            return total

        def shrunk(column: int, units: int) -> Floats:
            usual = ratio(pooled(sums[column]), pooled(sums[units]))
            mean: Floats = (sums[column] + _SHRINK_UNITS * usual) / (sums[units] + _SHRINK_UNITS)
            return mean

        known, mean_x = pooled(sums[KNOWN]), ratio(sums[X], sums[KNOWN])
        slope = ratio(pooled(sums[XY] - mean_x * sums[KNOWN_Y]), pooled(sums[XX] - mean_x * sums[X]))
        slope *= known / (known + _SHRINK_UNITS) / self._span
        slope = np.where(np.abs(slope) * size <= _STEEPEST, slope, 0)
        known_share = ratio(sums[KNOWN], sums[UNITS])
        gap = pooled(sums[KNOWN_Y] - known_share * sums[Y]) / self._span
        gap /= pooled(sums[KNOWN] * (1 - known_share)) + _SHRINK_UNITS
        return -gap * shrunk(KNOWN, UNITS), gap - slope * shrunk(X, KNOWN), slope


def _fitting(reach: Floats, room: Floats) -> Floats:
    return np.where(reach > room, ratio(np.maximum(room, 0), reach), 1.0)
