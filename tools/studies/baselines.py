"""Other ways to run and read an experiment, in a shape that lets the same code score them."""

from itertools import accumulate

import numpy as np
from scipy.special import ndtri

from stream_app.simulation.driver import LiveDriver, Standing
from stream_app.simulation.scoring import score
from stream_app.simulation.study import batch_sizes, study_of
from stream_app.stats.learner import Allocation, Interval, Learner
from stream_app.stats.policies import POLICIES
from stream_app.stats.quadrature import chance_highest


class ClosedOnly:
    """Drives a plain `Learner`: it sees closed units alone, has no cycle, and never withdraws a winner."""

    sees_open_windows = False

    def __init__(self, learner):
        self.learner = learner
        self._allocate()

    def enter(self, batch):
        return batch

    def sight(self, batch, sums, squares):
        pass

    def close(self, batch, sums, squares, now_ms):
        self.learner.fold(batch.propensities, batch.counts, sums, squares)
        self._allocate()

    def settle(self, now_ms):
        runs = len(self.propensities)
        return Standing(self._winner, np.full(runs, -1), np.zeros(runs))

    def _allocate(self):
        allocation = self.learner.allocate()
        self.propensities, self._winner = allocation.propensities, allocation.winner


def driver_of(world, runs, kind=None, **settings):
    """The engine's own, unless `kind` is a class of `Learner`."""
    if kind is None:
        return LiveDriver(world, runs, **settings)
    return ClosedOnly(kind(world.means.shape[-1], [world.scale()], runs=runs, **settings))


def scores_of(world, runs, seed=0, kind=None, **settings):
    return score(world, driver_of(world, runs, kind, **settings), np.random.default_rng(seed))


def study(world, runs, seed=0, kind=None, **settings):
    """Like `simulate`, for any kind of learner."""
    sizes = [min(1000, runs - start) for start in range(0, runs, 1000)] if kind else batch_sizes(world, runs)
    batches = (
        scores_of(world, size, (seed, start), kind, **settings)
        for size, start in zip(sizes, accumulate([0, *sizes]), strict=False)
    )
    return study_of(world, settings.get("policy", "exp3eg"), settings.get("exploration_decay", 0.25), batches)


def without_a_cycle(policy):
    """A policy that does not steer then has the intervals and first winner of the quicker `Learner`."""
    return {"policy": policy, "kind": None if POLICIES[policy].steers else Learner}


def z_intervals(means, variances, ready, level):
    """Fixed-sample intervals for every difference, once `ready`."""
    estimate = (means[:, :, None] - means[:, None, :])[:, None]
    radius = -ndtri(level) * np.sqrt(variances[:, :, None] + variances[:, None, :])[:, None]
    radius = np.where(ready[:, None, None, None], radius, np.inf)
    return Interval(estimate, estimate - radius, estimate + radius)


class Naive(Learner):
    """Any policy, read through pooled means and z-intervals that are corrected for the number of pairs."""

    def effects(self):
        evidence, span = self.evidence, self.evidence.scales[0].span
        variances = evidence.variances()[:, 0] * span**2 / np.maximum(evidence.counts, 1)
        level = (1 - self.settings.confidence) / (evidence.arms * (evidence.arms - 1))
        return z_intervals(evidence.means()[:, 0] * span, variances, evidence.counts.min(-1) >= 100, level)


class GrowthBook(Learner):
    """GrowthBook's bandit: Gaussian Thompson sampling on means that weight each period by its size.

    An epoch is a period. A period in which an arm has under two units borrows that arm's figures so far.
    A winner is named when its chance of being the best reaches the confidence.
    """

    PRIOR_VARIANCE = 1e4

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.weighted_means = np.zeros_like(self.evidence.counts)
        self.weighted_variances = np.zeros_like(self.evidence.counts)
        self.named = np.full(self.settings.runs, -1)

    def fold(self, propensities, counts, sums, squares):
        super().fold(propensities, counts, sums, squares)
        span, size, held = self.evidence.scales[0].span, counts.sum(-1, keepdims=True), np.maximum(counts, 1)
        mean = np.where(counts > 0, sums[:, 0] / held, self.evidence.means()[:, 0] * span)
        spread = np.maximum(squares[:, 0] - counts * mean**2, 0) / np.maximum(counts - 1, 1)
        variance = np.where(counts > 1, spread, self.evidence.variances()[:, 0] * span**2)
        self.weighted_means += size * mean
        self.weighted_variances += size**2 * variance / held

    def posterior(self):
        units = np.maximum(self.evidence.units, 1)
        means, variances = self.weighted_means / units, self.weighted_variances / units**2
        kept = self.PRIOR_VARIANCE / (self.PRIOR_VARIANCE + variances)
        return means * kept, variances * kept, self.evidence.counts.min(-1) >= 100

    def allocate(self):
        means, variances, ready = self.posterior()
        arms = self.settings.arms
        best = np.where(
            ready[:, None], chance_highest(self.evidence.scales[0].sign * means, np.sqrt(variances)), 1 / arms
        )
        sure = (self.named < 0) & (best.max(-1) >= self.settings.confidence)
        self.named = np.where(sure, best.argmax(-1), self.named)
        return Allocation(0.01 + (1 - 0.01 * arms) * best, best >= 0, self.named, False)

    def effects(self):
        return z_intervals(*self.posterior(), (1 - self.settings.confidence) / 2)


DESIGNS = {
    "default": {},
    "thompson": without_a_cycle("thompson"),
    "even split": without_a_cycle("uniform"),
    "GrowthBook": {"kind": GrowthBook},
}
