"""What a steady conversion experiment will do, at less cost than a full study."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_app.simulation.calendar import Calendar
from stream_app.simulation.driver import LiveDriver
from stream_app.simulation.loop import play
from stream_app.simulation.verdicts import Verdicts, time_by

# A step's length as a share of the time before it. Evidence changes little within so small a share.
_GROWTH = 0.05
# With a cycle, steps only decide how soon traffic moves. In an even split it never does.
_GROWTH_IN_CYCLES, _GROWTH_IF_EVEN = 0.12, 0.5


class Forecast(NamedTuple):
    half_width: float  # of the widest interval at the end, in the median run
    regret: float
    saved: float  # over an even split
    verdicts: Verdicts


@dataclass(frozen=True)
class Forecaster:
    """The last arm is ahead of the others by `gap`."""

    arms: int
    base_rate: float
    confidence: float
    tolerance: float
    seed: int

    def at_end(self, calendar: Calendar, gap: float, decay: float, runs: int) -> Forecast:
        return self._run(calendar, gap, decay, runs, _GROWTH_IN_CYCLES if calendar.cycle_ms else _GROWTH)

    def half_width(self, calendar: Calendar, gap: float, decay: float, runs: int) -> float:
        return self._run(
            calendar, gap, decay, runs, _GROWTH_IN_CYCLES if decay else _GROWTH_IF_EVEN
        ).half_width

    def until_named(self, calendar: Calendar, gap: float, decay: float, runs: int, share: float) -> Verdicts:
        """Stops once this share of the runs have named the best arm."""
        return self._run(calendar, gap, decay, runs, _GROWTH, share).verdicts

    def _run(
        self,
        calendar: Calendar,
        gap: float,
        decay: float,
        runs: int,
        growth: float,
        share: float | None = None,
    ) -> Forecast:
        means = np.array([self.base_rate] * (self.arms - 1) + [min(self.base_rate + gap, 1.0)])
        world = calendar.world(means, growth=growth)
        driver = LiveDriver(world, runs, "exp3eg", decay, self.confidence, self.tolerance)
        verdicts, gaps, regret = Verdicts(world, runs), world.gaps(means), 0.0
        for step in play(world, driver, np.random.default_rng(self.seed)):
            regret += float((step.counts @ gaps).mean())
            verdicts.note(step)
            if share and time_by(verdicts.rightly_named_day(), share):
                break
        _, lower, upper = driver.learner.effects()
        half_width = float(np.median((upper - lower).max(axis=(1, 2, 3)))) / 2
        return Forecast(half_width, regret, float(step.units * gaps.mean()) - regret, verdicts)
