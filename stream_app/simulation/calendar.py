"""Simulated traffic in calendar time: windows, cycles, delays, weekends and means that change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.model.config import (
    MAX_WINDOW_MS,
    SLOTS_A_CYCLE,
    UNIT_MS,
    check_range,
    parse_cycle_ms,
    parse_duration_ms,
    slot_ms_of,
)
from stream_app.simulation.delays import Delays
from stream_app.simulation.rewards import Bernoulli, Rewards
from stream_app.simulation.world import World
from stream_app.stats.arrays import Floats, Ints, normalised

DAY_MS = UNIT_MS["d"]
MAX_DAYS = 3650
MAX_UNITS = 10**12
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_SATURDAY = WEEKDAYS.index("saturday")
# A step's length as a share of the time before it. With a cycle, steps do not decide when a winner is named.
_GROWTH, _GROWTH_IN_CYCLES = 0.04, 0.1
# A run takes the shortest of these that it needs no more than _MOST_STEPS of. Each divides a day.
_LONGEST_STEPS_MS = tuple(hours * UNIT_MS["h"] for hours in (3, 6, 12, 24))
_MOST_STEPS = 1000
_FIRST_STEP_OUTCOMES = 4
# Beside the default policy's even share of a whole cycle, it matters little how this share of one is split.
_ROUGH_START = 1 / 500
# Or a run of whole weeks would end just before its last week was judged.
_OVERTIME_MS = UNIT_MS["h"]
_PLACES_IN_A_STEP = (np.arange(4) + 0.5) / 4


@dataclass(frozen=True)
class Calendar:
    """Traffic is steady, and starts at midnight."""

    units_per_day: float
    days: float
    window: str = "1h"
    cycle: str | None = None  # None is the default of an experiment with this window
    mean_delays: Sequence[str] = ()
    changes: Mapping[float, Sequence[float]] = field(default_factory=dict)  # the means from each day on
    weekend: Sequence[float] | None = None  # after a change, weekends keep their difference from weekdays
    start_day: str = "monday"

    def __post_init__(self) -> None:
        check_range("units_per_day", self.units_per_day, 0.001, 10**10)
        check_range("days", self.days, 0.001, MAX_DAYS)
        check_range("the number of units in the days", self.units, 1, MAX_UNITS)
        check_range("window, in ms,", self.delays.window_ms, 1, MAX_WINDOW_MS)
        if self.delays.window_ms >= self.length_ms:
            raise ArmstreamError(
                f"window is {self.window}; it must be shorter than the {self.days:g} days, or no unit closes"
            )
        for mean_ms in self.delays.means_ms:
            check_range("a mean delay, in ms,", mean_ms, 1, MAX_WINDOW_MS)
        for day in self.changes:
            if not 0 < day < self.days:
                raise ArmstreamError(
                    f"a change is on day {day:g}; it must be above 0 and below {self.days:g}"
                )

    @property
    def units(self) -> int:
        return round(self.units_per_day * self.days)

    @property
    def length_ms(self) -> int:
        return round(self.days * DAY_MS)

    @cached_property
    def delays(self) -> Delays:
        means_ms = tuple(parse_duration_ms("a mean delay", text) for text in self.mean_delays)
        return Delays(parse_duration_ms("window", self.window), means_ms)

    @cached_property
    def cycle_ms(self) -> int:
        """Of whole slots, as the engine counts it."""
        return slot_ms_of(parse_cycle_ms(self.cycle, self.delays.window_ms)) * SLOTS_A_CYCLE

    @cached_property
    def first_weekday(self) -> int:
        spelled = self.start_day.strip().lower()
        for number, name in enumerate(WEEKDAYS):
            if spelled in (name, name[:3]):
                return number
        raise ArmstreamError(
            f"start_day is {self.start_day!r}; it must be a weekday, such as mon or saturday"
        )

    @property
    def last_look_ms(self) -> int:
        return self.length_ms + self._overtime_ms

    def world(
        self,
        means: Floats,
        *,
        rewards: Rewards = Bernoulli(),  # noqa: B008 (frozen)
        drift: float = 0.0,
        higher_is_better: bool = True,
        watched: Floats | None = None,
        epochs: int | None = None,
        growth: float | None = None,
    ) -> "CalendarWorld":
        """Steps are short at first, as the engine's epochs are, and grow to a few hours.

        With `epochs` they are equal, and with `growth` they grow by that share for ever.
        """
        arms = len(means)
        for name, given in [("weekend", self.weekend), *(("a change", x) for x in self.changes.values())]:
            if given is not None:
                check_means(name, given, arms)
        if len(self.mean_delays) not in (0, 1, arms):
            raise ArmstreamError(f"mean_delays has {len(self.mean_delays)} values; give 1, or {arms}")
        if epochs:
            ends = [self.length_ms * (step + 1) // epochs for step in range(epochs)]
        else:
            outcomes_a_unit = float(np.abs(means).max()) if isinstance(rewards, Bernoulli) else 0.1
            ends = self._growing_ends_ms(_FIRST_STEP_OUTCOMES / max(outcomes_a_unit, 1e-12), growth)
        cuts = [self.length_ms - self._overtime_ms, self.last_look_ms - self.delays.window_ms]
        cuts += [round(day * DAY_MS) for day in self.changes]
        if self.weekend is not None:
            cuts += range(0, self.length_ms, DAY_MS)
        ends_ms = np.unique(np.clip([0, *ends, *cuts], 0, self.length_ms))
        settings = means, self.units, len(ends_ms) - 1, drift, 0, rewards, higher_is_better, watched
        return CalendarWorld(*settings, calendar=self, ends_ms=ends_ms)

    @property
    def _overtime_ms(self) -> int:
        return min(_OVERTIME_MS, self.length_ms // 100)

    def _growing_ends_ms(self, first_units: float, growth: float | None) -> list[int]:
        usual = _GROWTH_IN_CYCLES if self.cycle_ms else _GROWTH
        fitting = (ms for ms in _LONGEST_STEPS_MS if self.length_ms <= ms * _MOST_STEPS)
        longest_ms = self.length_ms if growth else next(fitting, DAY_MS)
        first_ms = max(
            first_units / self.units_per_day * DAY_MS, self.cycle_ms * _ROUGH_START if growth else 0
        )
        shortest_ms = max(min(first_ms, self.length_ms * usual), 1)
        ends = [0]
        while (start := ends[-1]) < self.length_ms:
            end = start + int(min(max(start * (growth or usual), shortest_ms), longest_ms))
            for period_ms in filter(None, (longest_ms, self.cycle_ms)):
                if end - end % period_ms > start:
                    end -= end % period_ms
            ends.append(end)
        return ends


@dataclass(frozen=True, kw_only=True)
class CalendarWorld(World):
    """It ends with the windows of its last units open, as an experiment stands on that day."""

    calendar: Calendar
    ends_ms: Ints = field(repr=False)  # 0, and then the end of each step

    @property
    def window_ms(self) -> int:
        return self.calendar.delays.window_ms

    @property
    def cycle_ms(self) -> int:
        return self.calendar.cycle_ms

    @property
    def effects_change(self) -> bool:
        return bool(self.calendar.changes) or self.calendar.weekend is not None

    def average_means(self, start_ms: Floats, end_ms: float) -> Floats:
        starts_ms, means = self._periods
        edges = np.clip([*starts_ms, np.inf], start_ms[:, None], np.maximum(end_ms, start_ms + 1)[:, None])
        average: Floats = normalised(np.diff(edges)) @ means + self._weekend_shift * 2 / 7
        return average

    def units_by(self, step: int) -> Ints:
        return np.asarray(int(self.units) * self.end_ms(step) // self.calendar.length_ms)

    def end_ms(self, step: int) -> int:
        return int(self.ends_ms[step + 1])

    def closed_by(self, step: int) -> int:
        if step == self.epochs - 1:
            now_ms = self.calendar.last_look_ms
        else:
            # Propensities serve the whole next step, so they get what has closed by its middle.
            now_ms = (self.end_ms(step) + self.end_ms(step + 1)) // 2
        return min(int(self.ends_ms[1:].searchsorted(now_ms - self.window_ms, "right")), step + 1)

    def shares_seen(self, drawn: Ints, step: int) -> Floats:
        starts, ends = self.ends_ms[drawn, None], self.ends_ms[drawn + 1, None]
        ages_ms = self.end_ms(step) - starts - (ends - starts) * _PLACES_IN_A_STEP
        shares: Floats = self.calendar.delays.share_by(ages_ms).mean(axis=1)
        return shares

    @cached_property
    def _periods(self) -> tuple[Ints, Floats]:
        """When each set of weekday means starts, and those means."""
        days, means = zip((0.0, self.means), *sorted(self.calendar.changes.items()), strict=True)
        return np.array([round(day * DAY_MS) for day in days]), np.array(means, dtype=np.float64)

    @cached_property
    def _weekend_shift(self) -> Floats:
        weekend = self.calendar.weekend
        return np.zeros_like(self.means) if weekend is None else np.array(weekend) - self.means

    def _undrifted(self, step: int) -> Floats:
        start_ms, (starts_ms, means) = self.end_ms(step - 1), self._periods
        is_weekend = (self.calendar.first_weekday + start_ms // DAY_MS) % 7 >= _SATURDAY
        now: Floats = means[starts_ms.searchsorted(start_ms, "right") - 1] + is_weekend * self._weekend_shift
        return now

    def _extreme_steps(self) -> list[int]:
        return list(range(self.epochs)) if self.effects_change else super()._extreme_steps()


def check_means(name: str, means: Sequence[float], arms: int) -> None:
    if len(means) != arms:
        raise ArmstreamError(f"{name} has {len(means)} values; it must have one for each of the {arms} arms")
    for mean in means:
        check_range("a mean", mean, -(10**12), 10**12)
