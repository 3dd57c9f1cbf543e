"""How often propensities may move. Each epoch is a cohort until its windows close, so this bounds memory."""

import math
from collections.abc import Sequence

from stream_app.model.config import UNIT_MS
from stream_app.stats.arrays import Floats
from stream_app.stats.capacity import FEW_COHORTS
from stream_app.stats.memory import Remembered
from stream_app.stats.window import Window

_GROWTH = 1 / 4
_EPOCHS_A_FIRST_WINDOW = 56
_EPOCHS_A_LONGEST_WINDOW = 128
# Where cohorts would be shorter than this, their ages matter too little to start an epoch for.
_SHORTEST_FORCED_MS = 15 * UNIT_MS["m"]
# An epoch is written to every shard, so under thin traffic frequent ones would outweigh the events.
_EPOCH_COST_MS, _EPOCH_COST_UNITS, _FREE_EPOCHS = 10_000, 256, 8
# Shards keep an epoch for good. One with propensities for each segment waits until the units have grown by
# this share, or have paid for all of them.
_PERSONAL_GROWTH = 1 / 16


class Pace(Remembered):
    REMEMBERED = ("epoch", "started_ms", "units", "spent_ms", "all_units")

    def __init__(self, windows: Sequence[Window], most_cohorts: int, policies: int) -> None:
        """`policies` is how many sets of propensities an epoch has."""
        self.epoch, self.started_ms, self.units = -1, 0, 0.0  # the current one, and the units since it began
        self.spent_ms = 0  # the time by which the epochs so far are paid for
        self._longest = max(windows, key=lambda window: window.length_ms)
        self._most_cohorts, self._policies, self.all_units = most_cohorts, policies, 0.0
        self._spacing_ms = max(
            windows[0].length_ms / _EPOCHS_A_FIRST_WINDOW,
            self._longest.length_ms / min(_EPOCHS_A_LONGEST_WINDOW, most_cohorts / 2),
        )

    @property
    def affordable_ms(self) -> int:
        """From when the units and the time since the last epochs have paid for another."""
        return self.spent_ms - int((self.units / _EPOCH_COST_UNITS + _FREE_EPOCHS - 1) * _EPOCH_COST_MS)

    @property
    def next_move_ms(self) -> int:
        """The next time at which the clock alone may allow a move."""
        spaced_ms = 0 if self._has_few_cohorts else self.started_ms + math.ceil(self._spacing_ms)
        return max(self.affordable_ms, spaced_ms)

    @property
    def _has_few_cohorts(self) -> bool:
        return len(self._longest.cohorts) < min(FEW_COHORTS, self._most_cohorts / 2)

    def start_epoch(self, number: int, now_ms: int) -> None:
        owed_ms = self.affordable_ms - now_ms + (_FREE_EPOCHS - 1) * _EPOCH_COST_MS
        self.spent_ms = now_ms + min(max(owed_ms, 0) + _EPOCH_COST_MS, _FREE_EPOCHS * _EPOCH_COST_MS)
        self.epoch, self.started_ms, self.units = number, now_ms, 0.0

    def count(self, counts: Floats) -> None:
        units = float(counts.sum(axis=-1).mean())
        self.units, self.all_units = self.units + units, self.all_units + units

    def may_move(self, now_ms: int) -> bool:
        """At first with every few units, then as they grow by a share, and at last by the clock."""
        cohorts = self._longest.cohorts
        fewest = min(_PERSONAL_GROWTH * self.all_units, _EPOCH_COST_UNITS * (self._policies - 1))
        if self.units and (now_ms < self.affordable_ms or self.units < fewest):
            return False
        if not self.units or self._has_few_cohorts:
            return True
        grown = self.units >= _GROWTH * cohorts.units_in(cohorts.units)
        return len(cohorts) < self._most_cohorts and bool(
            grown or now_ms - self.started_ms >= self._spacing_ms
        )

    def is_overdue(self, now_ms: int) -> bool:
        is_old = now_ms - self.started_ms >= self._spacing_ms >= _SHORTEST_FORCED_MS
        return is_old and self.units > 0 and self.may_move(now_ms)
