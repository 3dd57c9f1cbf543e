"""Cuts the link between a forgotten unit and its rows. They stay, so its open windows close as they stand."""

import numpy as np
from xxhash import xxh3_64_intdigest

from stream_app.engine.assign.sightings import total_key
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import EPOCH_ARM_BITS, KeyedTable
from stream_app.engine.log.records import Erasure, Rows


def erase(state: ShardState, erasure: Erasure) -> None:
    if erasure.position <= state.header.erased_through:
        return
    state.header.erased_through = erasure.position
    # A stand-in follows from where it was made, and so tells nothing of the unit.
    made_at = state.header.position + state.header.id_offset
    stand_ins = {key: xxh3_64_intdigest(b"%d" % place, made_at) for place, key in enumerate(erasure.keys)}
    units, totals = state.units.rows, {}
    for key, epoch_arm in units[_rows_of(state.units, stand_ins)][["key", "epoch_arm"]].tolist():
        slot = int(state.epoch_arms.rows["experiment"][epoch_arm & EPOCH_ARM_BITS])
        for metric in range(len(state.header.configs[slot].metrics)):
            old, new = (int(total_key(np.uint64(each), slot, metric)) for each in (key, stand_ins[key]))
            totals[old] = new
    held = _rows_of(state.outcomes, stand_ins)
    ids = state.outcomes.rows["id"]
    # Only which ids are equal matters, their order, and that 0 is none.
    ids[held] = np.unique(np.append(ids[held], np.uint64(0)), return_inverse=True)[1][:-1]
    for table, keys in ((state.units, stand_ins), (state.outcomes, stand_ins), (state.totals, totals)):
        if len(rows := _rows_of(table, keys)):
            table.rows["key"][rows] = [keys[key] for key in table.rows["key"][rows].tolist()]
            table.index()


def _rows_of(table: KeyedTable, keys: dict[int, int]) -> Rows:
    return np.flatnonzero(np.isin(table.rows["key"], np.array(list(keys), np.uint64)))
