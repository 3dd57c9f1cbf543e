"""Simulated traffic, and the loop that feeds it to a learner."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_app.simulation.rewards import Bernoulli, Rewards
from stream_app.stats.arrays import Floats, Ints
from stream_app.stats.learner import Allocation, Learner, Scale


class Step(NamedTuple):
    """One epoch, after whatever closed during it was folded."""

    units: Ints  # assigned so far
    propensities: Floats  # that this epoch was drawn with
    counts: Ints
    means: Floats  # true in this epoch
    allocation: Allocation  # for the next one


@dataclass(frozen=True)
class World:
    means: Floats  # [K], or [runs, K] to give each run its own
    units: int | Ints  # likewise one number or one a run
    epochs: int = 200
    drift: float = 0.0  # all means move together, from -drift to +drift times their average
    delay: int = 0  # epochs from a unit's draw to its closing
    rewards: Rewards = Bernoulli()  # noqa: RUF009 (frozen)

    def scale(self) -> Scale:
        extremes = np.stack([self.means_at(0), self.means_at(self.epochs - 1)])
        return self.rewards.scale(float(extremes.min()), float(extremes.max()))

    def means_at(self, epoch: int) -> Floats:
        position = (2 * epoch + 1) / self.epochs - 1
        means: Floats = self.means + self.drift * position * self.means.mean(axis=-1, keepdims=True)
        return means

    def units_by(self, epoch: int) -> Ints:
        """The units assigned by the end of an epoch."""
        return np.asarray(self.units * (epoch + 1) // self.epochs)

    def open_after(self, epoch: int) -> int:
        """How many of the latest epochs have not closed by the end of an epoch."""
        return self.delay

    def play(self, learner: Learner, rng: np.random.Generator) -> Iterator[Step]:
        """Runs the experiment. The last step comes after every unit has closed."""
        open_tallies: deque[tuple[Floats, Floats, Floats, Floats]] = deque()
        allocation = learner.allocate()
        assigned = np.zeros_like(self.units)
        for epoch in range(self.epochs):
            due = self.units_by(epoch)
            propensities, means = allocation.propensities, self.means_at(epoch)
            counts = rng.multinomial(due - assigned, propensities)
            assigned = due
            sums, squares = self.rewards.draw(rng, counts, means)
            open_tallies.append(
                (propensities, counts.astype(np.float64), sums[..., None, :], squares[..., None, :])
            )
            while len(open_tallies) > (self.open_after(epoch) if epoch < self.epochs - 1 else 0):
                learner.fold(*open_tallies.popleft())
                allocation = learner.allocate()
            yield Step(due, propensities, counts, means, allocation)
