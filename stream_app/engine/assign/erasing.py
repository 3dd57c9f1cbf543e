"""Cuts the link between a forgotten unit and its rows. They stay, so its open windows close as they stand."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stream_app.engine.assign.sightings import total_key
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import KeyedTable
from stream_app.engine.log.records import Block, Erasure, Forget, Rows
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.model.config import MAX_METRICS

AnyBlock = TypeVar("AnyBlock", bound=Block)


def erase(state: ShardState, erasure: Erasure) -> None:
    header = state.header
    if erasure.position <= header.erased_through:
        return
    header.erased_through, stand_ins = erasure.position, stand_ins_of(erasure, header)
    header.erasing.append((erasure.at_ms, stand_ins))
    # A total's key is its unit's, mixed with its experiment and metric.
    mixing = _mixings_of(state.totals.rows)
    state.totals.rows["key"] ^= mixing
    changed = [table for table in (state.units, state.outcomes, state.totals) if _rename(table, stand_ins)]
    state.totals.rows["key"] ^= mixing
    for table in changed:
        table.index()
    finish_erasures(state)


def stand_ins_of(erasure: Erasure, header: ShardHeader) -> dict[int, int]:
    """They follow from where they were made, and so tell nothing of the units."""
    made_at = header.position + header.id_offset
    return {key: xxh3_64_intdigest(b"%d" % place, made_at) for place, key in enumerate(erasure.keys)}


def with_stand_ins(header: ShardHeader, block: AnyBlock) -> AnyBlock:
    """Events that were waiting to be read when their unit was forgotten are still its own."""
    present = set(block.rows["key"].tolist())
    for at_ms, stand_ins in header.erasing:
        for key in stand_ins.keys() & present:
            rows = block.rows.copy()
            rows["key"][(rows["key"] == np.uint64(key)) & (rows["arrival"] <= at_ms)] = stand_ins[key]
            block = msgspec.structs.replace(block, packed_rows=rows.tobytes())
    return block


def finish_erasures(state: ShardState) -> None:
    """Once no such event can be left, the units' keys go, and the hashes of their outcomes' ids."""
    header = state.header
    for done in [each for each in header.erasing if each[0] < header.watermark_ms]:
        header.erasing.remove(done)
        held, ids = _rows_of(state.outcomes, done[1].values()), state.outcomes.rows["id"]
        # Only which ids are equal matters, their order, and that 0 is none.
        ids[held] = np.unique(np.append(ids[held], np.uint64(0)), return_inverse=True)[1][:-1]


def unfinished(header: ShardHeader) -> list[Forget]:
    return [Forget(at_ms, {header.shard: list(stand_ins)}) for at_ms, stand_ins in header.erasing]


def _rename(table: KeyedTable, stand_ins: dict[int, int]) -> bool:
    rows = _rows_of(table, stand_ins)
    table.rows["key"][rows] = [stand_ins[key] for key in table.rows["key"][rows].tolist()]
    return bool(len(rows))


def _mixings_of(totals: Rows) -> Rows:
    cells = totals["experiment"].astype(np.int64) * MAX_METRICS + totals["metric"]
    distinct, own = np.unique(cells, return_inverse=True)
    mixings = [total_key(np.uint64(0), *divmod(cell, MAX_METRICS)) for cell in distinct.tolist()]
    return np.array(mixings, np.uint64)[own]


def _rows_of(table: KeyedTable, keys: Iterable[int]) -> Rows:
    return np.flatnonzero(np.isin(table.rows["key"], np.array(list(keys), np.uint64)))
