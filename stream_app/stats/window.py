"""The metrics that count the same units for the same time: open units, evidence and recent stretches."""

from itertools import combinations

import numpy as np

from stream_app.model.config import MetricGroup
from stream_app.stats import pairs
from stream_app.stats.arrays import Bools, Floats, ratio
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.cohorts import Cohorts
from stream_app.stats.evidence import Evidence
from stream_app.stats.memory import Remembered
from stream_app.stats.pairs import TOTAL, VARIANCE, WEIGHT
from stream_app.stats.race import CHANGE_LEVEL
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import Interval, effects, lift_of, pair_level

# With more arms, only the pairs with the control have recent stretches.
MAX_ARMS_FOR_ALL_PAIRS = 12
_SHORTEST_SHARE = 1 / 32


def followed_pairs(arms: int) -> list[tuple[int, int]]:
    """Those with the control come first."""
    every = list(combinations(range(arms), 2))
    return every if arms <= MAX_ARMS_FOR_ALL_PAIRS else every[: arms - 1]


class Window(Remembered):
    """`recent` holds each followed pair as a contest of two: [..., metric, pair, 4, 2, 2]."""

    REMEMBERED = ("cohorts", "recent")

    def __init__(self, group: MetricGroup, evidence: Evidence, moments: int, most_waiting: int) -> None:
        self.length_ms, self.first_epoch, self.metrics = group
        self.evidence, metrics = evidence, group.ids
        runs, arms = evidence.counts.shape[:-1], evidence.arms
        self.followed = np.array(followed_pairs(arms))
        self.cohorts = Cohorts(arms, len(metrics), runs, most_waiting)
        self.recent = Stretches((*runs, len(metrics), len(self.followed), 4, 2, 2), moments, _SHORTEST_SHARE)
        self._signs = np.array([scale.sign for scale in evidence.scales])[:, None, None, None]

    def follow(self, sums: Floats, units: float, drawn_ms: int) -> None:
        picked = sums[..., self.followed[:, :, None], self.followed[:, None, :]]
        self.recent.add(np.moveaxis(picked, -3, -4), units, drawn_ms)

    def forget(self, broken: Bools) -> None:
        """[metric, arm]: the stretches of their pairs begin again."""
        if broken.any():
            own = np.asarray(broken[:, self.followed].any(axis=-1))[..., None, None, None]
            np.copyto(self.recent.past, self.recent.total, where=own)

    def latest_effects(self, cycle_ms: int, confidence: float) -> Interval:
        """[..., metric, i, j] over the latest period, in natural units. NaN for a pair not followed."""
        moment, evidence = self.recent.latest_period(cycle_ms), self.evidence
        if not self.recent.past[moment].any():
            return effects(evidence, confidence)
        sums = self.recent.total - self.recent.past[moment]
        least = pairs.lower_limits(sums, pair_level(evidence.arms, 1 - confidence), 1.0)
        estimate = np.where(sums[WEIGHT] > 0, ratio(pairs.advantages(sums, 1.0), sums[WEIGHT]), np.nan)
        found = np.full((3, *evidence.pair_total.shape), np.nan)
        values = np.where(np.isnan(estimate), np.nan, np.stack([estimate, least, -least.mT]).clip(-1, 1))
        earlier, later = self.followed.T
        found[..., later, earlier], found[..., earlier, later] = values[..., 1, 0], values[..., 0, 1]
        return Interval(*(found * evidence.spans[..., None]))

    def harms(self, moments: slice, level: float) -> Interval:
        """[moment, ..., metric, arm but the control]: since each moment, as a share of the control's mean.

        Half of the level bounds the harm, and half that mean.
        """
        sums = (self.recent.total - self.recent.past[moments])[..., : self.evidence.arms - 1, :, :, :]
        least, weight = pairs.lower_limits(sums, level / 2, self._signs), sums[WEIGHT][..., 0, 1]
        harm = Interval(
            ratio(pairs.advantages(sums, self._signs)[..., 0, 1], weight), least[..., 0, 1], -least[..., 1, 0]
        )
        total = sums[TOTAL][..., 0, 1]
        bound = tabulated_boundary(np.maximum(sums[VARIANCE][..., 0, 1], 0), level / 2)
        mean = Interval(*(ratio(x, weight) for x in (total, total - bound, total + bound)))
        return lift_of(harm, mean, self.evidence.squares[..., :1] == 0, -1)

    def past_guardrails(self, guardrails: Floats, level: float) -> tuple[Bools, Floats]:
        """[..., metric, arm but the control]: whether harm past the guardrail is proven, and its size."""
        whole, recent = self.harms(np.s_[:1], level), self.harms(np.s_[1:], min(level, self.strict_level))
        estimate, least, _ = (np.concatenate(each) for each in zip(whole, recent, strict=True))
        proven = least > guardrails[:, None]
        return np.asarray(proven.any(axis=0)), np.take_along_axis(
            estimate, proven.argmax(axis=0)[None], axis=0
        )[0]

    @property
    def strict_level(self) -> float:
        return CHANGE_LEVEL / self.evidence.arms
