"""Chooses exploration_decay: the least regret that still reaches a wanted precision in time."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from stream_app.errors import ArmstreamError
from stream_app.model.config import UNIT_MS, check_range, parse_duration_ms
from stream_app.simulation.forecast import Forecast, forecast
from stream_app.stats.policies.base import MAX_ARMS

DECAYS = tuple(step / 20 for step in range(21))
MAX_UNITS = 10**12

_RUNS = 200
_FEWEST_RUNS = 20
_OBVIOUS_GAP = 5  # in precisions


@dataclass(frozen=True)
class Plan:
    """When `feasible` is false there is no decay, and the other figures are those of an even split."""

    feasible: bool
    exploration_decay: float | None
    units: int  # that enter, and close, within the days
    half_width: float  # of the widest interval at the end, in the median run
    days_to_winner: float | None  # in the median run; None if that run names no winner in time
    winner_rate: float
    regret: float
    conversions_saved: float  # over an even split of the same length
    # If the plan is not feasible: what an even split would need, as either more days or more traffic.
    days_needed: float | None
    units_per_day_needed: int | None


def plan(
    *,
    units_per_day: float,
    base_rate: float,
    precision: float,
    arms: int = 2,
    window: str = "1h",
    days: float = 28,
    lift: float = 0.1,
    confidence: float = 0.95,
    seed: int = 0,
) -> Plan:
    """Plans a conversion experiment whose intervals must all be within +/- `precision` after `days`.

    `precision` is absolute: 0.005 is half a point. One arm is taken to be better than `base_rate` by the
    relative `lift`, and the others to be at it. The decay also keeps the precision if the winner is obvious.
    """
    check_range("units_per_day", units_per_day, 0.001, 10**10)
    check_range("base_rate", base_rate, 1e-9, 1)
    check_range("precision", precision, 1e-9, 1)
    check_range("arms", arms, 2, MAX_ARMS)
    check_range("days", days, 0.001, 3650)
    check_range("lift", lift, 0, 1 / base_rate - 1)
    check_range("seed", seed, 0, 2**64)
    window_days = parse_duration_ms("window", window) / UNIT_MS["d"]
    if window_days >= days:
        raise ArmstreamError(
            f"window is {window}; it must be shorter than the {days:g} days, or no unit closes"
        )
    # Units that enter during the last window would not close in time.
    entry_days = days - window_days
    units = round(units_per_day * entry_days)
    check_range("the number of units in the days", units, 1, MAX_UNITS)

    runs = max(min(_RUNS, _RUNS * 100 // arms**2), _FEWEST_RUNS)

    @cache
    def study(decay: float, gap: float = base_rate * lift, size: int = units) -> Forecast:
        means = [base_rate] * (arms - 1) + [min(base_rate + gap, 1.0)]
        return forecast(means, size, units_per_day * window_days, decay, confidence, runs, seed)

    def too_wide(decay: float) -> bool:
        # An obvious winner leaves the other arms least traffic, and the precision must not rest on a guess.
        gaps = (_OBVIOUS_GAP * precision, base_rate * lift)
        return any(study(decay, gap).half_width > precision for gap in gaps)

    feasible = study(0.0).half_width <= precision
    decay, needed = 0.0, None
    if feasible:
        # Intervals widen as the decay grows, so the decays that are precise enough come first.
        decay = DECAYS[bisect_left(DECAYS, True, 1, key=too_wide) - 1]
    else:
        sizes = [math.ceil(units * 1.02**step) for step in range(1, int(math.log(MAX_UNITS / units, 1.02)))]
        found = bisect_left(sizes, True, key=lambda n: study(0.0, size=n).half_width <= precision)
        needed = sizes[found] if found < len(sizes) else None

    chosen = study(decay)
    named_at = chosen.closed_at_winner
    return Plan(
        feasible=feasible,
        exploration_decay=decay if feasible else None,
        units=units,
        half_width=chosen.half_width,
        days_to_winner=named_at and named_at / units_per_day + window_days,
        winner_rate=chosen.winner_rate,
        regret=chosen.regret,
        conversions_saved=chosen.saved if decay else 0.0,
        days_needed=needed / units_per_day + window_days if needed else None,
        units_per_day_needed=math.ceil(needed / entry_days) if needed else None,
    )
