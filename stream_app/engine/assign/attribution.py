"""Which outcomes count for a closing unit, and the reward that they add up to."""

from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign.fates import Fate, fate_of
from stream_app.engine.assign.joins import METRIC, OUTCOME, WINDOW
from stream_app.engine.compiled import compiled
from stream_app.engine.log.cells import PARTS_OF_A_STEP
from stream_app.engine.log.records import Rows
from stream_app.engine.texts import Integers


@dataclass(slots=True)
class Attribution:
    """One entry for each outcome of each closing unit. A unit's entries of one metric stand together."""

    unit: Integers  # an index into the closing windows
    metric: Integers
    outcomes: Rows
    fate: Integers


@dataclass(slots=True)
class Rewards:
    """One entry for each unit and metric with a counted outcome. All the others score 0."""

    unit: Integers
    metric: Integers
    parts: Integers  # in the metric's fixed point
    values: NDArray[np.float64]
    capped: NDArray[np.bool_]

    def moved_by(self, windows: int) -> "Rewards":
        return replace(self, unit=self.unit + windows)

    @classmethod
    def joined(cls, parts: list["Rewards"]) -> "Rewards":
        columns = [[getattr(part, column.name) for part in parts] for column in fields(cls)]
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, columns))


def attribute(pairs: Integers, outcomes: Rows, due: Rows, window_ms: Integers) -> Attribution:
    """`pairs` are in order of window, and `window_ms` is by pair."""
    unit = pairs[:, WINDOW].copy()
    # Only a unit with several outcomes needs them in an order that their contents alone decide: it
    # picks the copy of an id that counts, and fixes the rounding of their sum.
    several = np.flatnonzero(np.bincount(unit)[unit] > 1)
    held = outcomes.take(pairs[several, OUTCOME])
    order = np.arange(len(pairs))
    order[several] = several[
        np.lexsort(
            (
                held["place"],
                held["value"],
                held["ts"],
                held["arrival"],
                held["id"],
                pairs[several, METRIC],
                unit[several],
            )
        )
    ]
    metric, held = pairs[order, METRIC], outcomes.take(pairs[order, OUTCOME])
    repeated = ~_starts(unit, metric, held["id"]) & (held["id"] != 0)
    return Attribution(unit, metric, held, _fates(held, due, unit, window_ms, repeated))


@compiled
def _fates(
    held: Rows, due: Rows, unit: Integers, window_ms: Integers, repeated: NDArray[np.bool_]
) -> Integers:
    fates = np.empty(len(held), np.int64)
    for number in range(len(held)):
        fates[number] = fate_of(held[number], due[unit[number]], window_ms[number], repeated[number]).value
    return fates


def rewards_of(attribution: Attribution, experiments: Rows, experiment_of_unit: Integers) -> Rewards:
    counted = attribution.fate == Fate.COUNTED
    unit, metric = attribution.unit[counted], attribution.metric[counted]
    values = attribution.outcomes["value"][counted]
    starts = _starts(unit, metric)
    group = starts.cumsum() - 1
    unit, metric = unit[starts], metric[starts]
    cell = experiment_of_unit[unit], metric
    scale = experiments["steps"][cell] * PARTS_OF_A_STEP
    # Whole parts add exactly. Past 2**53, bincount's fixed order keeps the result the same everywhere.
    sums = np.bincount(group, np.rint(values * scale[group]))
    parts = np.where(experiments["is_sum"][cell], sums, (np.bincount(group, values > 0) > 0) * scale)
    kept = parts.clip(np.rint(experiments["low"][cell] * scale), np.rint(experiments["high"][cell] * scale))
    return Rewards(unit, metric, kept.astype(np.int64), kept / scale, kept != parts)


def _starts(*columns: Rows) -> NDArray[np.bool_]:
    """Where a run of equal rows begins."""
    starts = np.ones(len(columns[0]), bool)
    starts[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return starts
