"""Drives the engine's learner with units that have segments, covariates and ratios, for many runs at once."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from stream_app.engine.assign.tallying import FIRST_PIECE_UNITS
from stream_app.model.config import UNIT_MS, build_experiment
from stream_app.stats import extras
from stream_app.stats.segment_learner import learner_for


@dataclass
class Population:
    """A unit is of one of a few kinds. A kind has a value of each metric, and maybe a covariate."""

    values: np.ndarray  # [metric, kind]
    chances: object  # from the share of the run that has passed: [segment, arm, kind]
    mix: object  # likewise: each segment's share of the units
    covariate: np.ndarray | None = None  # by kind, as a shard leaves it: NaN if missing or wild
    metrics: list = field(default_factory=lambda: [{"name": "first"}])

    @classmethod
    def converting(cls, rates, mix):
        """Each may be a function of the share of the run that has passed."""
        rates_at, mix_at = (
            each if callable(each) else lambda _, x=each: np.array(x) for each in (rates, mix)
        )
        return cls(np.array([[0.0, 1.0]]), lambda at: np.stack([1 - rates_at(at), rates_at(at)], -1), mix_at)


class Trial:
    """With `declared` false, the experiment knows of no segments."""

    def __init__(self, population, runs, units, steps, *, days=28, lag=0, seed=1, declared=True, **settings):
        self.population, self.runs, self.steps, self.lag = population, runs, steps, lag
        self.units_a_step, self.step_ms = units // steps, days * UNIT_MS["d"] // steps
        segments, arms, _ = population.chances(0).shape
        table = {"arms": list(map(str, range(arms))), "metrics": population.metrics, "cycle": "none"}
        if declared and segments > 1:
            table["segments"] = {"group": list(range(segments - 1))}
        self.config = build_experiment("e", table | {"window": f"{max(lag * self.step_ms, 1)}ms"} | settings)
        self.learner, self.rng, self._open = (
            learner_for(self.config, runs),
            np.random.default_rng(seed),
            deque(),
        )
        self.regret = np.zeros(runs)
        # Of the closed units: how many, and what they would have scored in each arm.
        self.closed = np.zeros((runs, segments))
        self.scored = np.zeros((runs, segments, len(population.values), arms))

    def play(self):
        """Yields the units so far, after each step."""
        if self.learner.cycle:
            self.learner.cycle.begin(0)
        for step in range(self.steps):
            allocation = self.learner.allocate()
            self.learner.start_epoch(step)
            self._open.append([self._draw(step, allocation, units) for units in self._pieces(step)])
            for piece in self._open.popleft() if len(self._open) > self.lag else ():
                self._close(*piece)
            self.learner.advance((step + 1) * self.step_ms)
            yield (step + 1) * self.units_a_step

    def _pieces(self, step):
        """Shards cut the first units into tallies that double."""
        ends = FIRST_PIECE_UNITS * 2 ** np.arange(0 if step else 30)
        return np.diff([0, *ends[ends < self.units_a_step], self.units_a_step])

    def _draw(self, step, allocation, units):
        learner, population, at = self.learner, self.population, (step + 0.5) / self.steps
        chances = population.chances(at)
        own = allocation.propensities[:, None] if allocation.by_segment is None else allocation.by_segment
        propensities = np.broadcast_to(own, (self.runs, *chances.shape[:2]))
        by_segment = self.rng.multinomial(units, population.mix(at), self.runs)
        counts = self.rng.multinomial(by_segment, propensities)
        kinds, means = self.rng.multinomial(counts, chances).astype(float), (chances @ population.values.T).mT
        self.regret += (counts * (means[:, 0].max(axis=-1, keepdims=True) - means[:, 0])).sum(axis=(1, 2))
        if not self.config.segments:
            propensities, kinds = propensities[:, 0], kinds.sum(axis=1)
        drawn = step, step * self.step_ms, propensities, kinds.sum(axis=-1)
        learner.enter(step, *drawn[2:], drawn[1])
        learner.sight(step, *self._sums(kinds))
        return drawn, kinds, by_segment, means

    def _close(self, drawn, kinds, by_segment, means):
        self.closed += by_segment
        self.scored += by_segment[..., None, None] * means
        self.learner.close(0, *drawn, *self._sums(kinds), more=self._extras(kinds))

    def _sums(self, kinds):
        return [(kinds @ (self.population.values**power).T).mT for power in (1, 2)]

    def _extras(self, kinds):
        def summed(*columns):
            return (kinds @ np.array(columns).T).mT[..., None, :, :]

        values, more = self.population.values, {}
        for metric in self.config.covariate_ids:
            given, y = self.population.covariate, values[metric]
            known, x = np.isfinite(given) * 1.0, np.nan_to_num(given)
            moments = summed(1 + 0 * x, known, x, x * x, y, known * y, x * y)
            reach = np.array([[-np.nanmin(given)], [np.nanmax(given)]]) * np.ones_like(moments[..., 0, :2, :])
            more |= {
                extras.name_of(extras.COVARIATE, metric): moments,
                extras.name_of(extras.REACH, metric): reach,
            }
        for index, ratio in enumerate(self.config.ratios):
            of, per = values[ratio.of], values[ratio.per]
            more[extras.name_of(extras.RATIO, index)] = summed(of, per, of * of, of * per, per * per)
        return more
