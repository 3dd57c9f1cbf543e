"""A ratio metric: the mean of one metric over that of another, with units as the observations.

If an arm's ratio is r, a unit's residual (its first value, less r times its second) has the mean 0. So the
ratios that the data allow are those at which the weighted sum of residuals stays within the boundary.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from stream_app.stats.arrays import Bools, Floats, ratio
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.evidence import Evidence, Scale
from stream_app.stats.extras import by_power
from stream_app.stats.memory import Remembered
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import BASELINE_BUDGET, Interval, boundaries, lift_of

# The columns of its moments, and of its sums [..., column, i, j], of arm i under the pair's weights.
OF, PER, OF_OF, OF_PER, PER_PER = range(5)
_SHORTEST_SHARE = 1 / 32
_ROUNDS = 8

Bound = Callable[[Floats], Floats]  # from sums of squares, on a scale where no unit adds more than 1


def pair_sums(shares: Floats, moments: Floats, floors: Floats) -> Floats:
    _, once, twice = by_power(moments, floors)
    return np.stack(
        [shares * own[..., None] for own in once[:OF_OF]]
        + [shares**2 * own[..., None] for own in twice[OF_OF:]],
        axis=-3,
    )


class RatioEvidence(Remembered):
    REMEMBERED = ("totals", "recent")

    def __init__(self, parts: tuple[Scale, Scale], sign: float, evidence: Evidence, moments: int) -> None:
        """`evidence` gives it the shape, and the arms' shares of the error budget."""
        self._of, self._per, self._sign, self._evidence = *parts, sign, evidence
        leading, arms = evidence.counts.shape[:-1], evidence.arms
        self.totals = np.zeros((*leading, 2, arms))
        self.recent = Stretches((*leading, PER_PER + 1, arms, arms), moments, _SHORTEST_SHARE)

    def add(self, totals: Floats, sums: Floats, units: float, drawn_ms: int) -> None:
        self.totals = self.totals + totals
        self.recent.add(sums, units, drawn_ms)

    def forget(self, broken: Bools) -> None:
        """By arm: the stretches of their pairs begin again."""
        self.recent.past = np.where(broken[:, None] | broken, self.recent.total, self.recent.past)

    def means(self) -> Floats:
        of, per = np.moveaxis(self.totals, -2, 0)
        return np.where(per > 0, ratio(of, per), np.nan)

    def effects_and_lifts(self, confidence: float, moment: int | None = None) -> tuple[Interval, Interval]:
        """[..., i, j], since a moment or over all units."""
        sums = self.recent.total - (0 if moment is None else self.recent.past[moment])
        budget, bound = 1 - confidence, partial(boundaries, self._evidence)
        return self._compare(
            sums, partial(bound, budget * (1 - BASELINE_BUDGET)), partial(bound, budget * BASELINE_BUDGET / 2)
        )

    def harms(self, moments: slice, level: float) -> Interval:
        """[moment, ..., arm but the control]: since each moment, as a share of the control's ratio."""
        # Half of the level bounds the difference, and half both sides of both arms' ratios.
        bounds = (partial(tabulated_boundary, level=share * level) for share in (1 / 2, 1 / 8))
        _, lifts = self._compare(self.recent.total - self.recent.past[moments], *bounds)
        estimate, *ends = (-self._sign * each[..., 1:, 0] for each in lifts)
        return Interval(estimate, np.minimum(*ends), np.maximum(*ends))

    def _compare(self, sums: Floats, of_both: Bound, of_one: Bound) -> tuple[Interval, Interval]:
        of, per, of_of, of_per, per_per = np.moveaxis(sums, -3, 0)
        own, most_per = ratio(of, per), self._per.high

        def squares(at: Floats) -> Floats:
            return np.asarray(np.maximum(of_of - 2 * at * of_per + at**2 * per_per, 0))

        def scale(at: Floats) -> Floats:
            """The furthest that one unit's residual can be from 0."""
            return np.asarray(
                np.maximum(
                    self._of.high - np.minimum(at, 0) * most_per, np.maximum(at, 0) * most_per - self._of.low
                )
            ).clip(min=1e-100)

        def margin(at: Floats) -> Floats:
            return scale(at) * of_one(squares(at) / scale(at) ** 2)

        # Far from the estimate, the margin grows this much more slowly than the residuals' sum.
        spare = per - most_per * of_one(np.maximum(per_per, 0) / most_per**2)
        is_bounded = (spare > 0) & (spare.mT > 0)
        reach = 2 * ratio(margin(own), spare)
        for _ in range(_ROUNDS):  # each is nearer to the limit, from outside
            reach = ratio(np.maximum(margin(own - reach), margin(own + reach)), per) * (spare > 0)

        ends = own - reach, own + reach
        worst, size = np.maximum(*map(squares, ends)), np.maximum(*map(scale, ends))
        size = np.maximum(size, size.mT)
        together = size * of_both((worst + worst.mT) / size**2)
        # Both arms' residuals bound the difference, but for the part by which the denominators differ.
        left_over = np.abs(per - per.mT) * np.where(per < per.mT, reach, reach.mT)
        half = np.minimum(ratio(together + left_over, np.maximum(per, per.mT)), reach + reach.mT)
        half = np.where(is_bounded, half, np.inf)
        estimate = np.where((per > 0) & (per.mT > 0), own - own.mT, np.nan)
        effect = Interval(estimate, own - own.mT - half, own - own.mT + half)
        reach = np.where(is_bounded, reach, np.inf)
        baseline = Interval(own.mT, (own - reach).mT, (own + reach).mT)
        with np.errstate(invalid="ignore"):
            lift = lift_of(effect, baseline, of.mT == 0, self._of.low)
        least = -1.0 if self._of.low >= 0 else -np.inf
        return effect, Interval(
            lift.estimate, np.where(is_bounded, lift.lower, least), np.where(is_bounded, lift.upper, np.inf)
        )
