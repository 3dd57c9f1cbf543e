"""The metrics that count the same units for the same time: open units, evidence and recent stretches."""

from typing import ClassVar, NamedTuple

import numpy as np

from stream_app.model.config import ExperimentConfig, MetricGroup
from stream_app.stats import extras, pairs, ratios
from stream_app.stats.arrays import Bools, Floats, ratio
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.capacity import Capacity, followed_pairs
from stream_app.stats.cohorts import Cohorts
from stream_app.stats.covariates import Covariate
from stream_app.stats.evidence import Errors, Evidence, scales_of
from stream_app.stats.extras import COVARIATE, RATIO, REACH, Extras
from stream_app.stats.memory import Remembered
from stream_app.stats.pairs import TOTAL, VARIANCE, WEIGHT
from stream_app.stats.ratios import RatioEvidence
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import Interval, Summary, effects, lift_of, pair_level, summarise

_SHORTEST_SHARE = 1 / 32


class Folded(NamedTuple):
    """A tally's pair sums: with each unit weighing what it says of a pair, and as the evidence weighs it."""

    efficient: Floats
    weighted: Floats


def shares_of(propensities: Floats, floors: Floats | None) -> tuple[Floats, Floats]:
    """Those of both. Only a cycle's units have `floors`."""
    efficient = pairs.efficient_shares(propensities)
    return efficient, efficient if floors is None else pairs.level_shares(propensities, floors)


class Window(Remembered):
    """`recent` holds each followed pair as a contest of two: [..., metric, pair, 4, 2, 2]."""

    REMEMBERED: ClassVar[tuple[str, ...]] = ("cohorts", "recent", "covariates", "ratios")

    def __init__(
        self, config: ExperimentConfig, group: MetricGroup, evidence: Evidence, room: Capacity
    ) -> None:
        self.length_ms, self.first_epoch, self.metrics = group
        self.evidence = self.predictor = evidence
        runs, arms, metrics = evidence.counts.shape[:-1], evidence.arms, len(group.ids)
        segments = (config.segment_count,) if config.segments else ()
        self.followed = np.array(followed_pairs(arms))
        self.cohorts = Cohorts(arms, metrics, runs, segments, room.cohorts)
        shape = (*runs, metrics, len(self.followed), 4, 2, 2)
        self.recent = Stretches(shape, room.watched_moments, _SHORTEST_SHARE)
        self._signs = np.array([scale.sign for scale in evidence.scales])[:, None, None, None]
        # With the attribute in its name, so that another one gets a fresh fit.
        self.covariates = {
            f"{index}:{attribute}": Covariate(
                place, evidence.scales[place].span, self.cohorts.leading, segmented=bool(segments)
            )
            for place, index in enumerate(group.ids)
            if (attribute := config.covariates.get(config.metrics[index].name))
        }
        self.ratios = self._ratios_of(config, evidence, room.watched_moments)

    def sharpen(self, errors: Errors, more: Extras) -> Errors:
        for name, covariate in self.covariates.items():
            moments, reach = (
                extras.name_of(kind, int(name.partition(":")[0])) for kind in (COVARIATE, REACH)
            )
            if moments in more:
                errors = covariate.sharpen(errors, more[moments], more[reach])
        return errors

    def add(
        self, errors: Errors, more: Extras, whole: Floats, floors: Floats | None, drawn_ms: int
    ) -> list[Folded]:
        """For the whole population, and then for any segments. `whole` is the propensities that count."""
        shares = shares_of(whole, floors)
        efficient = errors.pair_sums(shares[0])
        folded = Folded(efficient, efficient if floors is None else errors.pair_sums(shares[1]))
        self.evidence.add(errors, folded.weighted)
        units = self.cohorts.units_in(errors.counts)
        self.follow(efficient, units, drawn_ms)
        for name in self.ratios.keys() & more.keys():
            sums = ratios.pair_sums(shares[1], more[name], errors.propensities)
            self.ratios[name].add(more[name][..., 0, : ratios.OF_OF, :], sums, units, drawn_ms)
        return [folded]

    def effects(self, confidence: float) -> Interval:
        return effects(self.evidence, confidence)

    def summary(self, confidence: float, paper: tuple[Floats, Floats] | None = None) -> Summary:
        return summarise(self.evidence, confidence, paper)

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

    def _ratios_of(
        self, config: ExperimentConfig, evidence: Evidence, moments: int
    ) -> dict[str, RatioEvidence]:
        """A ratio counts the units that the later of its parts does."""
        scales = scales_of(config)
        return {
            extras.name_of(RATIO, index): RatioEvidence(
                (scales[each.of], scales[each.per]),
                1.0 if each.better == "higher" else -1.0,
                evidence,
                moments,
            )
            for index, each in enumerate(config.ratios)
            if max(each.of, each.per) in self.metrics
        }
