"""The route stage: checked events in, blocks for each shard out. It has no state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine import hashing
from stream_app.engine.events import Decoded, Exposure, Outcome
from stream_app.engine.records import (
    DIRECT_SOURCE,
    EXPOSURE_ROW,
    NO_OFFSET,
    OUTCOME_ROW,
    Exposures,
    Outcomes,
    Rows,
    Source,
)

MAX_BLOCK_ROWS = 8_192
MAX_BLOCK_BYTES = 800_000


@dataclass(slots=True)
class Origins:
    """Where and when each input record arrived. `stamp_ms` stands in for an event's missing `ts`."""

    sources: list[Source]
    source: NDArray[np.int64]
    offset: NDArray[np.int64]
    arrival_ms: NDArray[np.int64]
    stamp_ms: NDArray[np.int64]

    @classmethod
    def direct(cls, count: int, now_ms: int) -> "Origins":
        now = np.full(count, now_ms)
        return cls([DIRECT_SOURCE], np.zeros(count, np.int64), np.full(count, NO_OFFSET), now, now)


@dataclass(slots=True)
class Routed:
    shard: int
    block: Exposures | Outcomes
    picked: NDArray[np.intp]  # each row's place among the decoded events


def route_exposures(decoded: Decoded[Exposure], origins: Origins, shards: int) -> list[Routed]:
    units = _as_bytes([event.unit for event in decoded.events])
    rows, shard_of = _placed_rows(EXPOSURE_ROW, decoded, origins, units, shards)
    salts, rows["salt"] = _name_hashes([event.experiment for event in decoded.events])
    rows["ticket"] = hashing.draw_tickets(units, salts)
    return [
        Routed(shard, Exposures(origins.sources, rows.take(picked).tobytes(), *texts), picked)  # type: ignore[arg-type]
        for shard, picked, texts in _split(shard_of, [units])
    ]


def route_outcomes(decoded: Decoded[Outcome], origins: Origins, shards: int) -> list[Routed]:
    events = decoded.events
    units = _as_bytes([event.unit for event in events])
    ids = _as_bytes(["" if event.id is None else event.id for event in events])
    metrics = [event.metric for event in events]
    rows, shard_of = _placed_rows(OUTCOME_ROW, decoded, origins, units, shards)
    rows["metric"] = _name_hashes(metrics)[1]
    rows["id"] = hashing.id_keys(ids)
    rows["value"] = [event.value for event in events]
    return [
        Routed(shard, Outcomes(origins.sources, rows.take(picked).tobytes(), *texts), picked)
        for shard, picked, texts in _split(shard_of, [units, metrics, ids])
    ]


def _as_bytes(ids: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, ids))
    except TypeError:
        return [str(text_or_number).encode() for text_or_number in ids]


def _name_hashes(names: list[str]) -> tuple[list[int], NDArray[np.uint64]]:
    hashes = {name: hashing.name_hash(name) for name in set(names)}
    if len(hashes) == 1:
        only = hashes[names[0]]
        return [only] * len(names), np.full(len(names), only, np.uint64)
    each = list(map(hashes.__getitem__, names))
    return each, np.array(each, np.uint64)


def _placed_rows(
    dtype: np.dtype[Any], decoded: Decoded[Any], origins: Origins, units: list[bytes], shards: int
) -> tuple[Rows, NDArray[np.uint16]]:
    kept = decoded.indices
    rows = np.empty(len(kept), dtype)
    rows["source"] = origins.source[kept]
    rows["offset"] = origins.offset[kept]
    rows["arrival"] = origins.arrival_ms[kept]
    rows["ts"] = np.where(np.isnan(decoded.ts_ms), origins.stamp_ms[kept], decoded.ts_ms)
    shard_of, rows["key"] = hashing.locate(units, shards)
    return rows, shard_of


def _split(
    shard_of: NDArray[np.uint16], columns: Sequence[list[Any]]
) -> Iterator[tuple[int, NDArray[np.intp], list[list[Any]]]]:
    """Cut rows into blocks that fit a Kafka record, keeping their order within a shard."""
    if not len(shard_of):
        return
    order = shard_of.argsort(kind="stable")
    ordered = [np.fromiter(column, object, len(column)).take(order).tolist() for column in columns]
    # A metric's name is counted in characters, of up to four bytes each.
    widest = sum(max(map(len, column)) * (4 if isinstance(column[0], str) else 1) for column in columns)
    step = min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // (widest + OUTCOME_ROW.itemsize + 10))
    end = 0
    for shard, count in enumerate(np.bincount(shard_of).tolist()):
        first, end = end, end + count
        for start in range(first, end, step):
            stop = min(start + step, end)
            yield shard, order[start:stop], [column[start:stop] for column in ordered]
