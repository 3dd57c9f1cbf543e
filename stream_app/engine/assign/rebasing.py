"""Moves a shard's state into new logs: to the start of one, or a part of it into each of several."""

import copy
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign import covariates
from stream_app.engine.assign.sightings import total_key
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import EPOCH_ARM_BITS, PLACE_BITS, UNREPORTED
from stream_app.engine.log.records import NEVER_MS, Rows

Mask = NDArray[np.bool_]


def rebase(state: ShardState, id_offset: int) -> None:
    """For a log whose first record is a barrier. All that names a position is here, and becomes 0 or less."""
    header = state.header
    state.outcomes.rows["place"] -= header.position << PLACE_BITS
    header.position, header.id_offset = 1, id_offset
    header.epoch_positions, header.erased_through = [0] * len(header.epoch_positions), 0
    state.unconfirmed.replace(state.unconfirmed.rows[:0].copy())  # nobody is left to publish them
    header.partitions = {}  # the next watermark declares the new inputs


def part_of(state: ShardState, number: int, parts: int, owns: Callable[[Rows], Mask]) -> ShardState:
    """As shard `number`, with the units whose keys it `owns`."""
    header, experiments = copy.deepcopy(state.header), state.experiments.rows.copy()
    own_units, own_outcomes = (owns(_keys_of(state, each.rows)) for each in (state.units, state.outcomes))
    units, windows = state.units.rows.compress(own_units), state.windows.rows
    windows = windows.compress((windows["close_at"] != NEVER_MS) & own_units[windows["unit"]])
    windows["unit"] = (own_units.cumsum(dtype=np.uint32) - 1)[windows["unit"]]
    header.reported_units = int(own_units[: header.reported_units].sum())
    header.sighted_units = int(own_units[: header.sighted_units].sum())
    header.sighted_outcomes = int(own_outcomes[: header.sighted_outcomes].sum())
    header.closed_windows, header.swept_rows = 0, header.swept_rows // parts
    experiments["closed"] //= parts
    if number != header.shard:  # learn has heard nothing of it, and must not hear anything twice
        header.shard, header.reported_close_ms, header.similar_names = number, NEVER_MS, {}
        for counter in UNREPORTED:
            experiments[counter] = 0
    tables = {
        "experiments": experiments,
        "epoch_arms": state.epoch_arms.rows,
        "units": units,
        "windows": windows,
        "outcomes": state.outcomes.rows.compress(own_outcomes),
        "totals": _totals_of(state, units[windows["unit"]]),
        "outages": state.outages.rows,
        "covariates": covariates.of_kept_units(state.covariates.rows, own_units),
    }
    return ShardState(header, tables)


def _keys_of(state: ShardState, rows: Rows) -> Rows:
    """While a forgotten unit's events may still come, its stand-in goes where they will."""
    own = {stand_in: key for _, stand_ins in state.header.erasing for key, stand_in in stand_ins.items()}
    keys: Rows = rows["key"].copy()
    standing_in = np.isin(keys, np.array(list(own), np.uint64))
    keys[standing_in] = [own[key] for key in keys[standing_in].tolist()]
    return keys


def _totals_of(state: ShardState, units: Rows) -> Rows:
    slots, wanted = state.epoch_arms.rows["experiment"][units["epoch_arm"] & EPOCH_ARM_BITS], []
    for slot in np.unique(slots).tolist():
        keys = units["key"][slots == slot]
        for metric in range(len(state.header.configs[slot].metrics)):
            wanted.append(keys ^ np.uint64(total_key(np.uint64(0), slot, metric)))
    totals = state.totals.rows
    return totals.compress(np.isin(totals["key"], np.concatenate(wanted))) if wanted else totals[:0]
