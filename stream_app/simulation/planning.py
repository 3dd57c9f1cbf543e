"""How long an experiment takes to name a winner, and the least regret that reaches a precision in time."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from stream_app.errors import ArmstreamError
from stream_app.model.config import DEFAULT_TOLERANCE, check_range
from stream_app.simulation.calendar import DAY_MS, MAX_DAYS, MAX_UNITS, Calendar
from stream_app.simulation.forecast import Forecaster
from stream_app.simulation.verdicts import time_by
from stream_app.stats.policies.base import MAX_ARMS, Settings

DECAYS = tuple(step / 20 for step in range(21))
DEFAULT_DAYS = 28
DEFAULT_DECAY = 0.25
DEFAULT_POWER = 0.8
# Advice leaves a beaten arm this share of traffic or, among very many arms, a tenth of an even split's.
LEAST_SHARE = 0.005

_LEAST_OF_AN_EVEN_SHARE = 0.1
_OBVIOUS_GAP = 5  # in precisions
# Runs times pairs of arms. A share of runs needs more runs than a median width does.
_WIDTH_WORK, _VERDICT_WORK = 400, 4_000
_FEWEST_WIDTH_RUNS, _FEWEST_VERDICT_RUNS = 2, 10


@dataclass(frozen=True)
class Power:
    """What it takes until `share` of runs have named the better arm. None if ten years are not enough."""

    share: float
    days: float | None
    units: int | None  # that have entered by then
    median_days: float | None
    # An even split with one z-test of each arm against the control, at a size that is fixed beforehand.
    fixed_sample_units: int
    fixed_sample_days: float


@dataclass(frozen=True)
class Plan:
    """If a precision is not feasible there is no decay, and the other figures are those of an even split."""

    feasible: bool  # whether the precision or, without one, the power is reached in the days
    exploration_decay: float | None
    days: float
    units: int  # that enter within the days
    closed_units: int
    least_share: float  # of traffic, that a beaten arm still gets at the end
    half_width: float  # of the widest interval at the end, in the median run
    days_to_winner: float | None  # in the median run; None if that run names no winner in time
    winner_rate: float
    days_to_good_enough: float | None  # likewise, for an arm that is found good enough before any winner
    good_enough_rate: float
    regret: float
    conversions_saved: float  # over an even split of the same length
    # If a precision is not feasible: what an even split would need, as either more days or more traffic.
    days_needed: float | None
    units_per_day_needed: int | None
    power: Power | None  # None if only a precision was asked for


def plan(
    *,
    units_per_day: float,
    base_rate: float,
    precision: float | None = None,
    power: float | None = None,
    arms: int = 2,
    window: str = "1h",
    cycle: str | None = None,
    days: float | None = None,
    lift: float = 0.1,
    tolerance: float = DEFAULT_TOLERANCE,
    confidence: float = 0.95,
    seed: int = 0,
) -> Plan:
    """Plans a conversion experiment in which one arm is better than `base_rate` by the relative `lift`.

    With `power` (0.8 unless a precision is given), it finds when that share of runs has named the winner.
    With `precision`, it chooses the exploration_decay at which all intervals are within +/- that after `days`
    (28), even if the winner is obvious. `precision` is absolute: 0.005 is half a point.
    """
    check_range("units_per_day", units_per_day, 0.001, 10**10)
    check_range("base_rate", base_rate, 1e-9, 1)
    check_range("arms", arms, 2, MAX_ARMS)
    check_range("lift", lift, 0, 1 / base_rate - 1)
    check_range("seed", seed, 0, 2**64)
    if precision is not None:
        check_range("precision", precision, 1e-9, 1)
        days = DEFAULT_DAYS if days is None else days
    elif power is None:
        power = DEFAULT_POWER
    if power is not None:
        check_range("power", power, 0.5, 0.99)
        if base_rate * lift < 1e-12:
            raise ArmstreamError(f"lift is {lift:g}; a power needs the smallest lift worth finding, above 0")
    most_days = min(MAX_DAYS, MAX_UNITS / units_per_day)
    calendar = Calendar(units_per_day, most_days if days is None else days, window, cycle)
    longest = replace(calendar, days=max(most_days, calendar.days))
    planner = _Planner(Forecaster(arms, base_rate, confidence, tolerance, seed), base_rate * lift)

    needs, needed = None, None
    if precision is not None:
        feasible = planner.half_width(calendar, 0.0) <= precision
        decay = planner.precise_decay(calendar, precision) if feasible else 0.0
        needed = None if feasible else planner.closed_units_needed(calendar, precision)
        needs = planner.power(longest, decay, power) if power else None
    else:
        assert power is not None
        decay = _fair_decays(arms, 1 if days is None else calendar.units, DEFAULT_DECAY)[-1]
        needs = planner.power(longest, decay, power)
        # A long run calls for a lower decay, and that changes the length of the run.
        while (lower := _fair_decays(arms, needs.units or longest.units)[-1]) < decay:
            decay, needs = lower, planner.power(longest, lower, power)
        if days is None and needs.days:
            calendar = replace(calendar, days=min(max(needs.days, 0.001), most_days))
        feasible = needs.days is not None and (days is None or needs.days * DAY_MS <= calendar.last_look_ms)

    chosen = planner.forecaster.at_end(calendar, planner.gap, decay, planner.verdict_runs)
    verdicts, window_days = chosen.verdicts, calendar.delays.window_ms / DAY_MS
    return Plan(
        feasible=feasible,
        exploration_decay=decay if feasible or precision is None else None,
        days=calendar.days,
        units=calendar.units,
        closed_units=round(_closed_units(calendar)),
        least_share=_least_share(arms, calendar.units, decay),
        half_width=chosen.half_width,
        days_to_winner=time_by(verdicts.named_day),
        winner_rate=float(np.isfinite(verdicts.named_day).mean()),
        days_to_good_enough=time_by(verdicts.good_enough_day),
        good_enough_rate=float(np.isfinite(verdicts.good_enough_day).mean()),
        regret=chosen.regret,
        conversions_saved=chosen.saved if decay else 0.0,
        days_needed=needed / units_per_day + window_days if needed else None,
        units_per_day_needed=math.ceil(needed / (calendar.days - window_days)) if needed else None,
        power=needs,
    )


@dataclass(frozen=True)
class _Planner:
    forecaster: Forecaster
    gap: float

    @property
    def verdict_runs(self) -> int:
        return max(_VERDICT_WORK // self.forecaster.arms**2, _FEWEST_VERDICT_RUNS)

    def half_width(self, calendar: Calendar, decay: float, gap: float | None = None) -> float:
        runs = max(_WIDTH_WORK // self.forecaster.arms**2, _FEWEST_WIDTH_RUNS)
        return self.forecaster.half_width(calendar, self.gap if gap is None else gap, decay, runs)

    def precise_decay(self, calendar: Calendar, precision: float) -> float:
        def too_wide(decay: float) -> bool:
            # An obvious winner leaves the other arms least traffic, and a precision must not rest on a guess.
            gaps = (_OBVIOUS_GAP * precision, self.gap)
            return any(self.half_width(calendar, decay, gap) > precision for gap in gaps)

        # Intervals widen as the decay grows, so the decays that are precise enough come first.
        decays = _fair_decays(self.forecaster.arms, calendar.units)
        return decays[bisect_left(decays, True, 1, key=too_wide) - 1]

    def closed_units_needed(self, calendar: Calendar, precision: float) -> float | None:
        """An even split's widths depend on its closed units alone, so a busy experiment stands for all."""
        busy = replace(calendar, days=calendar.delays.window_ms / DAY_MS + 366, units_per_day=1)
        least, most = max(_closed_units(calendar), 1), MAX_UNITS * 366 / busy.days
        sizes = [least * 1.02**step for step in range(1, int(math.log(most / least, 1.02)))]

        def is_enough(size: float) -> bool:
            return self.half_width(replace(busy, units_per_day=size / 366), 0.0) <= precision

        found = bisect_left(sizes, True, key=is_enough)
        return sizes[found] if found < len(sizes) else None

    def power(self, longest: Calendar, decay: float, share: float) -> Power:
        verdicts = self.forecaster.until_named(longest, self.gap, decay, self.verdict_runs, share)
        days, fixed = time_by(verdicts.rightly_named_day(), share), self._fixed_sample_units(share)
        return Power(
            share=share,
            days=days,
            units=round(days * longest.units_per_day) if days else None,
            median_days=time_by(verdicts.rightly_named_day()),
            fixed_sample_units=fixed,
            fixed_sample_days=fixed / longest.units_per_day + longest.delays.window_ms / DAY_MS,
        )

    def _fixed_sample_units(self, power: float) -> int:
        """Two-sided tests, which share the error budget."""
        arms, base = self.forecaster.arms, self.forecaster.base_rate
        variance = sum(rate * (1 - rate) for rate in (base, base + self.gap))
        reach = ndtri(power) - ndtri((1 - self.forecaster.confidence) / (2 * (arms - 1)))
        return arms * max(math.ceil(float(reach**2 * variance / self.gap**2)), 1)


def _closed_units(calendar: Calendar) -> float:
    return calendar.units_per_day * (calendar.days - calendar.delays.window_ms / DAY_MS)


def _least_share(arms: int, units: int, decay: float) -> float:
    return float(Settings(arms, decay, 0.95, None, ()).floor(np.array(units, dtype=np.float64)))


def _fair_decays(arms: int, units: int, greatest: float = 1.0) -> list[float]:
    """Those that starve no arm. A starved control cannot show that the winner has stopped working."""
    least = min(LEAST_SHARE, _LEAST_OF_AN_EVEN_SHARE / arms)
    return [decay for decay in DECAYS if decay <= greatest and _least_share(arms, units, decay) >= least]
