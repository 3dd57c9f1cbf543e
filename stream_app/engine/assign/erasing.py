"""Cuts the link between a forgotten unit and its rows. They stay, so its open windows close as they stand."""

import numpy as np
from xxhash import xxh3_64_intdigest

from stream_app.engine.assign.sightings import total_key
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import KeyedTable
from stream_app.engine.log.records import Erasure, Rows
from stream_app.model.config import MAX_METRICS


def erase(state: ShardState, erasure: Erasure) -> None:
    if erasure.position <= state.header.erased_through:
        return
    state.header.erased_through = erasure.position
    # A stand-in follows from where it was made, and so tells nothing of the unit.
    made_at = state.header.position + state.header.id_offset
    stand_ins = {key: xxh3_64_intdigest(b"%d" % place, made_at) for place, key in enumerate(erasure.keys)}
    held = _rows_of(state.outcomes, stand_ins)
    ids = state.outcomes.rows["id"]
    # Only which ids are equal matters, their order, and that 0 is none.
    ids[held] = np.unique(np.append(ids[held], np.uint64(0)), return_inverse=True)[1][:-1]
    # A total's key is its unit's, mixed with its experiment and metric.
    mixing = _mixings_of(state.totals.rows)
    state.totals.rows["key"] ^= mixing
    changed = [table for table in (state.units, state.outcomes, state.totals) if _rename(table, stand_ins)]
    state.totals.rows["key"] ^= mixing
    for table in changed:
        table.index()


def _rename(table: KeyedTable, stand_ins: dict[int, int]) -> bool:
    rows = _rows_of(table, stand_ins)
    table.rows["key"][rows] = [stand_ins[key] for key in table.rows["key"][rows].tolist()]
    return bool(len(rows))


def _mixings_of(totals: Rows) -> Rows:
    cells = totals["experiment"].astype(np.int64) * MAX_METRICS + totals["metric"]
    distinct, own = np.unique(cells, return_inverse=True)
    mixings = [total_key(np.uint64(0), *divmod(cell, MAX_METRICS)) for cell in distinct.tolist()]
    return np.array(mixings, np.uint64)[own]


def _rows_of(table: KeyedTable, keys: dict[int, int]) -> Rows:
    return np.flatnonzero(np.isin(table.rows["key"], np.array(list(keys), np.uint64)))
