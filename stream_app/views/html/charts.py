"""The geometry of the report's charts, in percent of their boxes, so that they fit any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.learn.history import history_point
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model import wording
from stream_app.model.status import Effect
from stream_app.views.html.colours import OTHERS

Column = NDArray[np.float64]

MAX_LAYERS = 12  # the arms with the fewest units share one more
MAX_BANDS = 6
# Intervals start as wide as the metric's range. Those before this share of the units do not set the scale.
SETTLED_SHARE = 0.15
WIDEST_SEGMENT = 3  # times the median, of the intervals that set the scale


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None], margin: float = 0.05) -> "Axis":
        """Holds zero and every known value."""
        known = [0.0, *(value for value in values if value is not None and math.isfinite(value))]
        low, high = min(known), max(known)
        room = (high - low) * margin
        return cls(low - room, high + room) if high > low else cls(-1, 1)

    @classmethod
    def of_effects(cls, effects: Sequence[Effect]) -> "Axis":
        """A recent interval can be far wider than the others, so it may stretch the axis only so far."""
        recents = [each.recent for each in effects if each.recent]
        needed = [value for each in effects for value in (each.estimate, each.lower, each.upper)]
        needed += [each.estimate for each in recents]
        widest = cls.around(needed, margin=0.4)
        limits = [value for each in recents for value in (each.lower, each.upper) if value is not None]
        return cls.around([*needed, *(min(max(value, widest.low), widest.high) for value in limits)])

    @classmethod
    def of_segments(cls, effects: Sequence[Effect]) -> "Axis":
        """A small segment's interval runs off the axis, so that the others can still be read."""
        limits = [(each.lower, each.upper) for each in effects]
        known = [(low, high) for low, high in limits if low is not None and high is not None]
        usual = median_low([high - low for low, high in known] or [0])
        ends = [end for low, high in known if high - low <= WIDEST_SEGMENT * usual for end in (low, high)]
        return cls.around([*ends, *(each.estimate for each in effects)])

    def span(self, lower: float | None, upper: float | None) -> tuple[float, float]:
        """The places of an interval's ends, within the box. None is unbounded."""
        start = 0 if lower is None else max(self.place(lower), 0)
        end = 100 if upper is None else min(self.place(upper), 100)
        return start, end

    def place(self, value: float) -> float:
        """A value far outside, such as an infinite limit, is drawn nearer, and cut off by the box."""
        return round(min(max((value - self.low) / (self.high - self.low), -10.0), 10.0) * 100, 2)

    def ticks(self, factor: float = 1) -> list[tuple[float, str]]:
        """The places and labels of a few round values."""
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.place(n * step), wording.tick(n * step * factor)) for n in multiples]


@dataclass(frozen=True)
class Layer:
    name: str
    colour: str
    outline: str
    line: str = ""  # the estimate, within an interval's band


@dataclass(frozen=True)
class History:
    """Both charts run along the number of closed units."""

    units: Axis
    effects: Axis
    allocation: list[Layer]
    bands: list[Layer]


def history(row: ExperimentRow, colours: Sequence[str]) -> History:
    """Needs a closed unit."""
    now = history_point(row, row.learner(), row.epoch_ms)
    points = [*(point for point in row.history if point.closed < now.closed), now]
    closed = np.array([point.closed for point in points], np.float64)
    _, shares, estimate, lower, upper = np.stack([each.columns() for each in points], 2).astype(np.float64)
    units, names = Axis(0, now.closed), row.config.arms

    contenders = _busiest_first(row)
    layered, others = sorted([0, *contenders[: MAX_LAYERS - 1]]), contenders[MAX_LAYERS - 1 :]
    layers = [(names[arm], colours[arm], [arm]) for arm in layered]
    if others:
        layers.append((wording.count(len(others), "other arm"), OTHERS, others))
    allocation, floor = [], np.zeros_like(closed)
    for name, colour, arms in layers:
        top = floor + shares[arms].sum(axis=0)
        allocation.append(Layer(name, colour, _between(units, Axis(0, 1), closed, floor, top)))
        floor = top

    banded = sorted(contenders[:MAX_BANDS])
    settled = closed >= now.closed * SETTLED_SHARE
    effects = Axis.around(np.stack([lower, upper])[:, banded][..., settled].ravel().tolist())
    bands = [
        Layer(
            names[arm],
            colours[arm],
            _between(units, effects, closed, lower[arm], upper[arm]),
            " ".join(_points(units, effects, closed, estimate[arm])),
        )
        for arm in banded
    ]
    return History(units, effects, allocation, bands)


def _busiest_first(row: ExperimentRow) -> list[int]:
    """The arms but the control. The winner and the shipped arm lead, however few units they have."""
    chosen = row.winner, row.shipped_arm
    return sorted(range(1, len(row.units)), key=lambda arm: (arm not in chosen, -row.units[arm]))


def _points(across: Axis, up: Axis, xs: Column, ys: Column) -> list[str]:
    pairs = zip(xs.tolist(), ys.tolist(), strict=True)
    return [f"{across.place(x):g},{100 - up.place(y):g}" for x, y in pairs if not math.isnan(y)]


def _between(across: Axis, up: Axis, xs: Column, bottom: Column, top: Column) -> str:
    return " ".join([*_points(across, up, xs, top), *reversed(_points(across, up, xs, bottom))])
