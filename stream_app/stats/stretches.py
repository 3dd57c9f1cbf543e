"""Running sums as they stood at a few past moments, which gives the sums over recent stretches."""

import numpy as np

from stream_app.model.config import UNIT_MS
from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.memory import Remembered

_FEWEST_UNITS = 32
_LONGEST_GAP_MS = UNIT_MS["d"]
_LONGEST_PERIOD_MS = 7 * UNIT_MS["d"]


class Stretches(Remembered):
    """The moments are spaced by about a constant ratio of their ages, so `most` of them serve for any length.

    The first is the beginning, and is never dropped.
    """

    REMEMBERED = ("total", "units", "at_ms", "past", "past_units", "past_ms")

    def __init__(self, shape: tuple[int, ...], most: int, shortest_share: float) -> None:
        self._most, self._shortest_share = most, shortest_share
        self.total = np.zeros(shape)
        self.clear()

    def clear(self) -> None:
        shape = self.total.shape
        self.total, self.units, self.at_ms = np.zeros(shape), 0.0, 0
        self.past, self.past_units, self.past_ms = np.zeros((1, *shape)), np.zeros(1), np.zeros(1, np.int64)

    def add(self, sums: Floats, units: float, at_ms: int) -> None:
        """`at_ms` is when the units were drawn."""
        if not self.units:
            self.past_ms[0] = at_ms
        since = self.units - self.past_units[-1]
        if (
            self._most > 1
            and since >= _FEWEST_UNITS
            and (since >= self.units * self._shortest_share or at_ms - self.past_ms[-1] >= _LONGEST_GAP_MS)
        ):
            self._mark(at_ms, self.units + units)
        self.total = self.total + sums
        self.units, self.at_ms = self.units + units, max(self.at_ms, at_ms)

    def since_each(self) -> Floats:
        """[moment, ...]"""
        sums: Floats = self.total - self.past
        return sums

    def from_on(self, units: Floats) -> Bools:
        """[moment, ...]: those that are not before so many units had closed."""
        later: Bools = self.past_units.reshape(-1, *[1] * units.ndim) >= units
        return later

    def latest_period(self, cycle_ms: int) -> int:
        """The moment about a cycle ago; without one, a quarter of the units or a week ago."""
        by_time = _nearest(self.at_ms - self.past_ms.astype(np.float64), cycle_ms or _LONGEST_PERIOD_MS)
        by_units = 0 if cycle_ms else _nearest(self.units - self.past_units + 1, self.units / 4 + 1)
        return max(by_time, by_units)

    def _mark(self, at_ms: int, units_then: float) -> None:
        self.past = np.concatenate([self.past, self.total[None]])
        self.past_units, self.past_ms = np.append(self.past_units, self.units), np.append(self.past_ms, at_ms)
        self.thin_out(units_then)

    def thin_out(self, units_then: float) -> None:
        while len(self.past) > self._most:
            ages = units_then - self.past_units + 1
            keep = np.arange(len(ages)) != 1 + int((ages[:-2] / ages[2:]).argmin())
            self.past, self.past_units, self.past_ms = (
                self.past[keep],
                self.past_units[keep],
                self.past_ms[keep],
            )


def _nearest(ages: Floats, wanted: float) -> int:
    return int(np.abs(np.log(np.maximum(ages, 1) / wanted)).argmin())
