"""When each run's verdicts came, and whether they were true."""

import numpy as np

from stream_app.simulation.calendar import DAY_MS
from stream_app.simulation.loop import Step
from stream_app.simulation.world import World
from stream_app.stats.arrays import Bools, Floats, Ints, ratio

# Means that differ by less than this share of their size are equal but for rounding.
_ROUNDING = 1e-12


class Verdicts:
    """One value a run. Times are those of the first such verdict, and infinite until then."""

    def __init__(self, world: World, runs: int) -> None:
        self._world, self._runs = world, runs
        self.named_at = np.full(runs, np.inf)  # in units assigned
        self.named_day, self.withdrawn_day, self.good_enough_day = np.full((3, runs), np.inf)
        # Whether any winner was not strictly the best over the days that named it.
        self.wrong = np.zeros(runs, bool)
        # The furthest that an arm which was called good enough was behind, as a share of the control's mean.
        self.good_enough_gap = np.zeros(runs)
        (self._winner, self._good_enough), self._now_ms = np.full((2, runs), -1), 0

    def note(self, step: Step) -> None:
        standing, world, self._now_ms = step.standing, self._world, step.end_ms
        judged_ms = step.closed_ms if standing.judged_ms is None else standing.judged_ms
        # A cycle is judged when its last window closes, which may be in the middle of a step.
        at_ms = step.end_ms if standing.judged_ms is None else judged_ms + world.window_ms
        fresh = (standing.winner >= 0) & (standing.winner != self._winner)
        newly_enough = (standing.good_enough >= 0) & (standing.good_enough != self._good_enough)
        if fresh.any() or newly_enough.any():
            means = world.average_means(standing.race_start_ms, judged_ms) + np.zeros((self._runs, 1))
            self.wrong |= fresh & ~self._is_best(standing.winner, means)
            gap = ratio(world.gaps(means)[np.arange(self._runs), standing.good_enough], np.abs(means[:, 0]))
            self.good_enough_gap = np.maximum(self.good_enough_gap, gap * newly_enough)
        self._good_enough = standing.good_enough
        withdrawn, self._winner = (self._winner >= 0) & (standing.winner != self._winner), standing.winner
        self.named_at = first(self.named_at, fresh, np.round(step.units * (at_ms / step.end_ms)))
        is_good_enough = newly_enough & np.isinf(self.named_day)
        self.good_enough_day = first(self.good_enough_day, is_good_enough, at_ms / DAY_MS)
        self.named_day = first(self.named_day, fresh, at_ms / DAY_MS)
        self.withdrawn_day = first(self.withdrawn_day, withdrawn, step.end_ms / DAY_MS)

    def rightly_named_day(self) -> Floats:
        return np.where(self.wrong, np.inf, self.named_day)

    def outdated(self) -> Bools:
        """Whether a winner stands that is not now the best over a week."""
        means = self._world.average_means(np.full(self._runs, self._now_ms - 1.0), self._now_ms)
        outdated: Bools = (self._winner >= 0) & ~self._is_best(self._winner, means)
        return outdated

    def _is_best(self, arm: Ints, means: Floats) -> Bools:
        best = self._world.gaps(means) <= _ROUNDING * np.abs(means).max(axis=-1, keepdims=True)
        alone: Bools = (best.sum(axis=-1) == 1) & (arm == best.argmax(axis=-1))
        return alone


def first(times: Floats, happens: Bools, now: Floats | float) -> Floats:
    return np.where(np.isinf(times) & happens, now, times)


def time_by(times: Floats, share: float = 0.5) -> float | None:
    """By when it has happened in this share of the runs, if it ever does."""
    found = float(np.quantile(times, share, method="inverted_cdf"))
    return found if np.isfinite(found) else None
