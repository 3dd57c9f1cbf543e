"""Keeps units' covariates while their windows are open, and reins wild ones in as they close."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign.decisions import NEW
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import CLOSED_BIT
from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.log.records import Rows
from stream_app.engine.texts import Integers
from stream_app.stats.arrays import Floats
from stream_app.stats.covariates import WILD

# Limits are set by so many values, looked for among so many rows from the first closing unit's on.
_SAMPLE, _SAMPLE_ROWS = 512, 16_384
# A value over so many times the usual size is capped at the greatest in the sample that is not.
_FENCE = 64
_NEAR_ROWS = 3


class Reined(NamedTuple):
    values: Floats  # NaN if missing or wild
    low: float
    high: float


def keep(state: ShardState, given: NDArray[np.float32], answers: Integers, first_unit: int) -> None:
    """Those of a block's new units, which begin at `first_unit`."""
    table = state.covariates
    table.reserve(given.size)
    stores = state.experiments.store, state.epoch_arms.store, table.store
    table.size = _keep(given, answers, first_unit, *stores, table.size)


def drop_closed(state: ShardState) -> None:
    if (table := state.covariates).size:
        table.keep(state.units.rows["epoch_arm"][table.rows["unit"]] & CLOSED_BIT == 0)


def of_kept_units(rows: Rows, kept_units: NDArray[np.bool_]) -> Rows:
    """As those are numbered once the others are gone."""
    own = rows.compress(kept_units[rows["unit"]])
    if len(own):
        own["unit"] = (kept_units.cumsum(dtype=np.uint32) - 1)[own["unit"]]
    return own


def reined(state: ShardState, units: Integers, slot: int, metric: int) -> Reined:
    """Of an experiment's units, in order. The limits depend on no arm and no outcome."""
    values, sample = _look_up(state.covariates.rows, units, slot, metric)
    sizes = np.abs(sample)
    usual = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
    fenced = sample[sizes <= _FENCE * usual]
    low, high = (float(fenced.min()), float(fenced.max())) if len(fenced) else (0.0, 0.0)
    return Reined(np.where(np.abs(values) <= WILD * usual, values.clip(low, high), np.nan), low, high)


@compiled
def _keep(
    given: NDArray[np.float32],
    answers: Integers,
    unit: int,
    experiments: Rows,
    epoch_arms: Rows,
    covariates: Rows,
    count: int,
) -> int:
    for number in range(len(answers)):
        if answers[number, 1] != NEW:
            continue
        slot = epoch_arms[answers[number, 0]]["experiment"]
        experiment = experiments[slot]
        for column in range(min(experiment["covariates"], given.shape[1])):
            if np.isfinite(given[number, column]):
                row = covariates[count]
                row["unit"], row["value"] = unit, given[number, column]
                row["experiment"], row["metric"] = slot, experiment["covariate_of"][column]
                count += 1
        unit += 1
    return count


@inlined
def first_row(covariates: Rows, low: int, unit: int) -> int:
    """From `low` on, the first that is not of an earlier unit."""
    high = min(low + _NEAR_ROWS, len(covariates))
    if high < len(covariates) and covariates[high]["unit"] < unit:
        high = len(covariates)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if covariates[middle]["unit"] < unit else (low, middle)
    return low


@compiled
def _look_up(covariates: Rows, units: Integers, slot: int, metric: int) -> tuple[Floats, Floats]:
    values, sample, count = np.full(len(units), np.nan), np.empty(_SAMPLE), 0
    at = first_row(covariates, 0, units[0])
    for place in range(at, min(at + _SAMPLE_ROWS, len(covariates))):
        if (
            count < _SAMPLE
            and covariates[place]["experiment"] == slot
            and covariates[place]["metric"] == metric
        ):
            sample[count] = covariates[place]["value"]
            count += 1
    for number in range(len(units)):
        place = at = first_row(covariates, at, units[number])
        while place < len(covariates) and covariates[place]["unit"] == units[number]:
            if covariates[place]["metric"] == metric:
                values[number] = covariates[place]["value"]
            place += 1
    return values, sample[:count]
