"""A conversion experiment at the live engine's pace: it adapts from the first closed window, however busy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stream_app.simulation.study import median_time
from stream_app.simulation.world import World
from stream_app.stats.arrays import Ints
from stream_app.stats.learner import Allocation, Learner, Scale

# An epoch's size as a share of the units before it. Evidence changes little within so small a share.
_GROWTH = 0.04


class Forecast(NamedTuple):
    half_width: float  # of the widest interval at the end, in the median run
    closed_at_winner: float | None  # units, in the median run; None if that run names no winner
    winner_rate: float
    regret: float
    saved: float  # over an even split


@dataclass(frozen=True, kw_only=True)
class _GrowingWorld(World):
    ends: Ints = field(repr=False)  # the units assigned by the end of each epoch
    lag: float  # the units that enter between a unit's draw and its closing

    def units_by(self, epoch: int) -> Ints:
        return np.asarray(self.ends[epoch])

    def open_after(self, epoch: int) -> int:
        # Propensities serve the whole next epoch, so they get what has closed by its middle.
        closed = self.ends[epoch : epoch + 2].mean() - self.lag
        return int(np.count_nonzero(self.ends[: epoch + 1] > closed))


class _TimedLearner(Learner):
    """Notes how many units had closed when each run named its winner."""

    def __init__(self, arms: int, decay: float, confidence: float, runs: int) -> None:
        super().__init__(arms, [Scale()], exploration_decay=decay, confidence=confidence, runs=runs)
        self.named_at = np.full(runs, np.inf)

    def allocate(self) -> Allocation:
        allocation = super().allocate()
        closed = np.where(allocation.winner >= 0, self.evidence.units[:, 0], np.inf)
        self.named_at = np.minimum(self.named_at, closed)
        return allocation


def forecast(
    rates: Sequence[float], units: int, lag: float, decay: float, confidence: float, runs: int, seed: int
) -> Forecast:
    """`lag` units enter during one attribution window."""
    means = np.array(rates, dtype=np.float64)
    # Little is learnt from less than one conversion.
    least = max(int(min(1 / means.max(), units * _GROWTH)), 1)
    ends = [least]
    while ends[-1] < units:
        ends.append(min(ends[-1] + max(int(ends[-1] * _GROWTH), least), units))
    world = _GrowingWorld(means, units, len(ends), ends=np.array(ends), lag=lag)
    learner, gaps = _TimedLearner(len(means), decay, confidence, runs), means.max() - means
    steps = world.play(learner, np.random.default_rng(seed))
    regret = float(sum((step.counts @ gaps).mean() for step in steps))
    _, lower, upper = learner.effects()
    return Forecast(
        half_width=float(np.median((upper - lower).max(axis=(1, 2, 3)))) / 2,
        closed_at_winner=median_time(learner.named_at),
        winner_rate=float(np.isfinite(learner.named_at).mean()),
        regret=regret,
        saved=float(units * gaps.mean()) - regret,
    )
