"""A simulated covariate: a flag, such as "bought last month", that is set before a unit's draw."""

from dataclasses import dataclass, replace

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.model.config import check_range
from stream_app.simulation.rewards import Gaussian, Rewards
from stream_app.stats import extras
from stream_app.stats.arrays import Floats, Ints, ratio


@dataclass(frozen=True)
class Flag:
    """Within every arm and segment, it explains `r_squared` of the rewards' variance."""

    rewards: Rewards
    r_squared: float
    odds: Floats  # [..., 1]: that a unit has it, by segment if there are any

    @classmethod
    def fitted(cls, rewards: Rewards, r_squared: float, means: Floats) -> "Flag":
        """`means` is [time, ..., K]. The odds leave both kinds of unit the most room for their means."""
        check_range("covariate, an R squared,", r_squared, 0, 0.99)
        if isinstance(rewards, Gaussian):
            return cls(rewards, r_squared, np.ones(1))
        deviations = np.sqrt(rewards.variance(means))
        highest = ratio(means, deviations).min(axis=(0, -1))
        lowest = ratio(deviations, rewards.greatest_mean - means).max(axis=(0, -1))
        if r_squared >= (most := float(ratio(highest, lowest).min())):
            raise ArmstreamError(
                f"covariate is {r_squared:g}; with these means and rewards, a flag that is set before "
                f"the draw has an R squared below {most:.3g}"
            )
        return cls(rewards, r_squared, (highest * lowest)[..., None])

    def draw(self, rng: np.random.Generator, counts: Ints, means: Floats) -> tuple[Floats, ...]:
        """The rewards' sums and squares, then how many of the units have the flag, and their sums."""
        rewards, explained = self.rewards, self.r_squared * self.rewards.variance(means)
        if isinstance(rewards, Gaussian):  # the others' variance follows from their means
            rewards = replace(rewards, deviation=rewards.deviation * np.sqrt(1 - self.r_squared))
        flagged = rng.binomial(counts, self.odds / (1 + self.odds))
        sums, squares = rewards.draw(rng, flagged, means + np.sqrt(explained / self.odds))
        others = rewards.draw(rng, counts - flagged, means - np.sqrt(explained * self.odds))
        return sums + others[0], squares + others[1], flagged.astype(np.float64), sums


def extras_of(counts: Floats, sums: Floats, flagged: Floats, flagged_sums: Floats) -> extras.Extras:
    """What a shard would report of the flag."""
    moments = np.stack([counts, counts, flagged, flagged, sums, sums, flagged_sums], axis=-2)
    return {
        extras.name_of(extras.COVARIATE, 0): moments[..., None, :, :],
        extras.name_of(extras.REACH, 0): np.stack([np.zeros_like(counts), np.ones_like(counts)], axis=-2),
    }
