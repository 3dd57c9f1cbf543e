"""Simulated traffic in equal epochs, with no calendar."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_app.simulation.covariate import Flag
from stream_app.simulation.rewards import Bernoulli, Rewards
from stream_app.simulation.segments import Segments
from stream_app.stats.arrays import Floats, Ints
from stream_app.stats.evidence import Scale

# Without a calendar, time only puts things in order. A step is long enough to pay for an epoch.
_EPOCH_MS = 10_000


@dataclass(frozen=True)
class World:
    means: Floats  # [K], or [runs, K] to give each run its own
    units: int | Ints  # likewise one number or one a run
    epochs: int = 200  # the steps of the simulation; propensities can change after each
    drift: float = 0.0  # all means move together, from -drift to +drift times their average
    delay: int = 0  # epochs from a unit's draw to its closing, when its outcome is seen
    rewards: Rewards = Bernoulli()  # noqa: RUF009 (frozen)
    higher_is_better: bool = True
    watched: Floats | None = None  # each arm's rate of a second metric, of which less is better
    segments: Segments | None = None  # then `means` are those of all of them together
    covariate: float = 0.0  # its R squared

    @property
    def segment_count(self) -> int:
        """1 without segments."""
        return len(self.segments.shares) if self.segments else 1

    @cached_property
    def flag(self) -> Flag | None:
        return Flag.fitted(self.rewards, self.covariate, self._extremes) if self.covariate else None

    @property
    def window_ms(self) -> int:
        return max(self.delay * _EPOCH_MS, 1)

    @property
    def cycle_ms(self) -> int:
        return 0

    @property
    def effects_change(self) -> bool:
        return False

    def scale(self) -> Scale:
        scale = self.rewards.scale(float(self._extremes.min()), float(self._extremes.max()))
        return Scale(scale.low, scale.high, self.higher_is_better)

    def gaps(self, means: Floats) -> Floats:
        """How far each arm is behind the best."""
        signed = means if self.higher_is_better else -means
        gaps: Floats = signed.max(axis=-1, keepdims=True) - signed
        return gaps

    def means_at(self, step: int) -> Floats:
        """[segment, K] if there are segments."""
        position = (self.end_ms(step - 1) + self.end_ms(step)) / self.end_ms(self.epochs - 1) - 1
        undrifted = self.segments.means if self.segments else self._undrifted(step)
        means: Floats = undrifted + self.drift * position * self.means.mean(-1, keepdims=True)
        return means

    def average_means(self, start_ms: Floats, end_ms: float) -> Floats:
        """Since each run's own start, with every day alike and weekends spread over the week."""
        return self.means

    def units_by(self, step: int) -> Ints:
        """The units assigned by the end of a step."""
        return np.asarray(self.units * (step + 1) // self.epochs)

    def end_ms(self, step: int) -> int:
        """Step -1 ends at 0."""
        return (step + 1) * _EPOCH_MS

    def closed_by(self, step: int) -> int:
        """How many steps' units have closed by the end of a step. All close before the last look."""
        return self.epochs if step == self.epochs - 1 else max(step + 1 - self.delay, 0)

    def shares_seen(self, drawn: Ints, step: int) -> Floats | None:
        """[drawn, K]: the share of those steps' outcomes that have come by the end of `step`.

        None if they are only seen when their units close.
        """
        return None

    @cached_property
    def _extremes(self) -> Floats:
        return np.stack([self.means_at(step) for step in self._extreme_steps()])

    def _undrifted(self, step: int) -> Floats:
        return self.means

    def _extreme_steps(self) -> list[int]:
        return [0, self.epochs - 1]
