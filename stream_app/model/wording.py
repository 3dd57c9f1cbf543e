"""Numbers and names as people read them."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

from stream_app.model.config import UNIT_MS, Metric

UNKNOWN = "\N{EN DASH}"
MINUS = "\N{MINUS SIGN}"
MAX_NAMES_LISTED = 4

Estimate = tuple[float | None, float | None, float | None]  # with its lower and upper limit


def number(value: float | None, *, signed: bool = False, like: float | None = None) -> str:
    """To the third significant digit of `like`, or of the value itself, and with all of a whole part."""
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    decimals = max(0, 2 - math.floor(math.log10(abs(like or value))))
    digits = f"{abs(value):,.{decimals}f}" if decimals <= 8 else f"{abs(value):.2e}"
    if not digits.strip("0."):  # what rounds to zero has no sign
        return digits
    return (MINUS if value < 0 else "+" if signed else "") + digits


def total(value: float | None, metric: Metric) -> str:
    """Conversions come whole."""
    if value is not None and (metric.kind == "conversion" or value == round(value)):
        return f"{round(value):,}".replace("-", MINUS)
    return number(value)


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{number(share * 100)}%"


def lift(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    text = f"{share:+,.1%}"
    return "0.0%" if text[1:] == "0.0%" else text.replace("-", MINUS)


def setting_percent(share: float) -> str:
    """With just the digits that it was given with."""
    return f"{share * 100:g}%"


def tick(value: float) -> str:
    """A round number, as short as it can be."""
    size, suffix = next(
        (step for step in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(value) >= step[0]), (1, "")
    )
    return f"{value / size:g}{suffix}".replace("-", MINUS)


def effect_factor(metric: Metric) -> int:
    """Effects on a conversion rate are shown in percentage points."""
    return 100 if metric.kind == "conversion" else 1


def effect_unit(metric: Metric) -> str:
    return {"conversion": "percentage points", "sum": "per unit", "ratio": "in the ratio"}[metric.kind]


def estimates(some: Sequence[Estimate], factor: int = 1, *, signed: bool = False) -> list[tuple[str, str]]:
    """Each estimate and its interval, as precise as the narrowest of the intervals deserves."""
    width = min((high - low for _, low, high in some if low is not None and high is not None), default=0)

    width = width or max((abs(each or 0) for each, low, high in some if low is high is None), default=0)

    def figure(value: float | None) -> str:
        return number(value and value * factor, signed=signed, like=width * factor)

    def interval(low: float | None, high: float | None) -> str:
        return "no limits yet" if low is high is None else f"{figure(low)} to {figure(high)}"

    return [(figure(each), "no data" if each is None else interval(low, high)) for each, low, high in some]


def interval_name(confidence: float) -> str:
    return f"{setting_percent(confidence)} interval"


def mean(value: float | None, metric: Metric) -> str:
    return percent(value) if metric.kind == "conversion" else number(value)


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"


def names(some: Sequence[str]) -> str:
    if len(some) > MAX_NAMES_LISTED:
        some = [*some[: MAX_NAMES_LISTED - 1], f"{len(some) - MAX_NAMES_LISTED + 1} others"]
    return " and ".join(filter(None, [", ".join(some[:-1]), some[-1]]))


def duration(length_ms: int) -> str:
    """As the experiments file spells it."""
    parts = []
    for unit, unit_ms in reversed(UNIT_MS.items()):
        whole, length_ms = divmod(length_ms, unit_ms)
        parts += [f"{whole}{unit}"] if whole else []
    return " ".join(parts) or "0s"


def rough_duration(length_ms: int) -> str:
    """In its two largest units, and no finer than a second."""
    units_ms = [UNIT_MS[unit] for unit in ("d", "h", "m", "s")]
    step_ms = next((finer for unit_ms, finer in pairwise(units_ms) if length_ms >= unit_ms), UNIT_MS["s"])
    return duration(math.ceil(length_ms / step_ms) * step_ms)


def date_and_time(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
