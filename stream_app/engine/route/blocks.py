"""Checked events in, blocks for each shard out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine import hashing
from stream_app.engine.log.records import (
    EXPOSURE_ROW,
    NO_OFFSET,
    OUTCOME_ROW,
    TIMED_BY_WORKER,
    UNDATED,
    Exposures,
    InputId,
    Outcomes,
    PackedTexts,
    Rows,
)
from stream_app.engine.route.decoding import Decoded
from stream_app.engine.texts import Texts
from stream_app.model.events import Exposure, Outcome

MAX_BLOCK_ROWS = 8_192
MAX_BLOCK_BYTES = 800_000


@dataclass(slots=True)
class Origins:
    """Where and when each input record arrived. `stamp_ms` stands in for an event's missing `ts`."""

    input: NDArray[np.int64]
    offset: NDArray[np.int64]
    arrival_ms: NDArray[np.int64]
    stamp_ms: NDArray[np.int64]
    exact: bool  # whether every arrival is by the clock of a broker or a worker
    timed_by_worker: NDArray[np.bool_]

    @classmethod
    def direct(cls, count: int, now_ms: int, stamp_ms: int | None = None) -> "Origins":
        columns = np.array([[0], [NO_OFFSET], [now_ms], [stamp_ms or now_ms]]).repeat(count, axis=1)
        input_, offset, arrival_ms, stamps_ms = columns
        return cls(input_, offset, arrival_ms, stamps_ms, True, np.ones(count, bool))


@dataclass(slots=True)
class Routed:
    shard: int
    block: Exposures | Outcomes
    picked: NDArray[np.intp]  # each row's place among the decoded events


@dataclass(slots=True)
class Columns:
    """Events that are hashed, but not yet split by shard."""

    kind: type[Exposures] | type[Outcomes]
    rows: Rows
    shard_of: NDArray[np.uint16]
    texts: list[Texts]
    exact_arrivals: bool
    flags: NDArray[np.uint8] | None  # None if no row's would matter


def exposure_columns(decoded: Decoded[Exposure], origins: Origins, shards: int) -> Columns:
    units = _as_bytes([event.unit for event in decoded.events])
    rows, shard_of = _placed_rows(EXPOSURE_ROW, decoded, origins, units, shards)
    salts, rows["salt"] = _name_hashes([event.experiment for event in decoded.events])
    rows["ticket"] = hashing.draw_tickets(units, salts)
    flags = None if origins.exact else _flags(decoded, False)
    return Columns(Exposures, rows, shard_of, [Texts.of(units)], origins.exact, flags)


def outcome_columns(decoded: Decoded[Outcome], origins: Origins, shards: int) -> Columns:
    events = decoded.events
    units = _as_bytes([event.unit for event in events])
    ids = _as_bytes(["" if event.id is None else event.id for event in events])
    metrics = [event.metric for event in events]
    rows, shard_of = _placed_rows(OUTCOME_ROW, decoded, origins, units, shards)
    rows["metric"] = _name_hashes(metrics)[1]
    rows["id"] = hashing.id_keys(ids)
    rows["value"] = [event.value for event in events]
    texts = [Texts.of(column) for column in (units, ids, _as_bytes(metrics))]
    timed = origins.timed_by_worker[decoded.indices]
    flags = None if origins.exact and not timed.any() else _flags(decoded, timed)
    return Columns(Outcomes, rows, shard_of, texts, origins.exact, flags)


def split_into_blocks(
    parts: Sequence[Columns], inputs: list[InputId], *, may_lag: bool = False
) -> list[Routed]:
    """Blocks that fit a Kafka record, with each shard's rows in the order that they came in.

    The rows that one input record gave a shard stay in one block.
    """
    shard_of = np.concatenate([part.shard_of for part in parts])
    if not len(shard_of):
        return []
    kind, order = parts[0].kind, shard_of.argsort(kind="stable")
    counts = np.bincount(shard_of).tolist()
    if len(parts) == 1 and counts[-1] == len(shard_of):  # one shard, as with a single event
        rows, texts = parts[0].rows, parts[0].texts
    else:
        rows = np.frombuffer(b"".join(part.rows.view(np.uint8).data for part in parts), kind.row_dtype).take(
            order
        )
        texts = [
            Texts.concatenate(column).reordered(order)
            for column in zip(*(p.texts for p in parts), strict=True)
        ]
    flags = _joined_flags(parts, order)
    widest = rows.itemsize + bool(flags) + sum(int(column.lengths.max()) + 2 for column in texts)
    step = min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // widest)
    bounded = [(column.joined, column.lengths, column.bounds()) for column in texts]
    exact_arrivals = all(part.exact_arrivals for part in parts)
    routed, end = [], 0
    for shard, count in enumerate(counts):
        stop, end = end, end + count
        while stop < end:
            start, stop = stop, min(stop + step, end)
            while stop < end and _same_record(rows[stop - 1], rows[stop]):
                stop += 1
            packed = [
                PackedTexts(joined[bounds[start] : bounds[stop]], lengths[start:stop].tobytes())
                for joined, lengths, bounds in bounded
            ]
            own_inputs, packed_rows = _with_own_inputs(rows[start:stop], inputs)
            block = (
                Exposures(own_inputs, packed_rows, packed, may_lag=may_lag)
                if kind is Exposures
                else Outcomes(own_inputs, packed_rows, packed[:2], packed[2], exact_arrivals)
            )
            block.packed_flags = flags[start:stop]
            routed.append(Routed(shard, block, order[start:stop]))
    return routed


def _with_own_inputs(rows: Rows, inputs: list[InputId]) -> tuple[list[InputId], bytes]:
    """An input's name is about as large as a row, so a small block names only those that it has."""
    if len(rows) >= len(inputs):
        return inputs, rows.tobytes()
    rows = rows.copy()
    used, rows["input"] = np.unique(rows["input"], return_inverse=True)
    return [inputs[number] for number in used.tolist()], rows.tobytes()


def _flags(decoded: Decoded[Any], timed_by_worker: NDArray[np.bool_] | bool) -> NDArray[np.uint8]:
    return np.asarray(np.isnan(decoded.ts_ms) * UNDATED | timed_by_worker * TIMED_BY_WORKER, np.uint8)


def _joined_flags(parts: Sequence[Columns], order: NDArray[np.intp]) -> bytes:
    if all(part.flags is None for part in parts):
        return b""
    columns = [np.zeros(len(part.rows), np.uint8) if part.flags is None else part.flags for part in parts]
    flags = np.concatenate(columns)
    return flags.take(order).tobytes() if flags.any() else b""


def _same_record(row: Any, following: Any) -> bool:
    return bool(
        following["index"] and (row["input"], row["offset"]) == (following["input"], following["offset"])
    )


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
    rows["input"], rows["index"] = origins.input[kept], decoded.index_in_record
    rows["offset"] = origins.offset[kept]
    rows["arrival"] = origins.arrival_ms[kept]
    rows["ts"] = np.where(np.isnan(decoded.ts_ms), origins.stamp_ms[kept], decoded.ts_ms)
    shard_of, rows["key"] = hashing.locate(units, shards)
    return rows, shard_of
