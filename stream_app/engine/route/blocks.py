"""Checked events in, blocks for each shard out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine import hashing, uuids
from stream_app.engine.log.records import (
    EXCLUDED,
    EXPOSURE_ROW,
    NO_OFFSET,
    ONLY_FOR,
    OUTCOME_ROW,
    RESPELT,
    TIMED_BY_WORKER,
    UNDATED,
    Exposures,
    InputId,
    Outcomes,
    PackedTexts,
    Rows,
)
from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.route.admission import Experiments, arm_id
from stream_app.engine.route.attributes import declared_of
from stream_app.engine.route.decoding import Decoded
from stream_app.engine.texts import Texts
from stream_app.model.events import Exposure, Outcome
from stream_app.model.reasons import FINAL_STATES

MAX_BLOCK_ROWS = 8_192
MAX_BLOCK_BYTES = 800_000
_BYTE_COLUMNS = attrgetter("flags"), attrgetter("arms"), attrgetter("segments")
_NO_COVARIATES = np.zeros((0, 0), "<f4")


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
    arms: NDArray[np.uint8] | None = None  # None if no row is of an external experiment
    payload_bytes: int = 0  # the most that a row's decision may carry
    segments: NDArray[np.uint8] | None = None
    covariates: NDArray[np.float32] | None = None


def exposure_columns(decoded: Decoded[Exposure], origins: Origins, shards: int) -> Columns:
    events, known = decoded.events, decoded.experiments
    spelt, names = _as_bytes([event.unit for event in events]), [event.experiment for event in events]
    hashes = {name: hashing.name_hash(name) for name in set(names)}
    named = {name: known[name] for name in hashes if name in known}
    units, texts = spelt, [Texts.of(spelt)]
    if uuids.may_need_folding(texts[0]):
        as_spelt = {name for name, row in named.items() if not row.folds_uuids}
        units = [
            each if name in as_spelt else uuids.folded(each) for name, each in zip(names, spelt, strict=True)
        ]
        texts = texts if units == spelt else [Texts.of(units), *texts]
    rows, shard_of = _placed_rows(EXPOSURE_ROW, decoded, origins, units, shards)
    salts, rows["salt"] = _each_of(names, hashes)
    rows["ticket"] = hashing.draw_tickets(units, salts)
    flags = None if origins.exact else _flags(decoded, False)
    columns = Columns(Exposures, rows, shard_of, texts, origins.exact, flags)
    if declared := declared_of(events, names, named):
        columns.flags = declared.is_excluded * np.uint8(EXCLUDED) | (np.uint8(0) if flags is None else flags)
        columns.segments, columns.covariates = declared.segments, declared.covariates
    payloads = (text for row in named.values() for text in row.config.payloads.values())
    columns.payload_bytes = max((len(text.encode()) for text in payloads), default=0)
    if any(row.config.is_external for row in named.values()):
        columns.arms = _arms_of(events, named)
        given = np.rint(np.array([event.propensity or 0 for event in events]) * hashing.TICKETS)
        rows["ticket"] = np.where(columns.arms, given, rows["ticket"])
    return columns


def outcome_columns(decoded: Decoded[Outcome], origins: Origins, shards: int) -> Columns:
    units = _as_bytes([event.unit for event in decoded.events])
    unit_texts = Texts.of(units)
    is_copy: NDArray[np.bool_] | bool = False
    if uuids.may_have_one(unit_texts) and not all(map(_folds_or_has_ended, decoded.experiments.values())):
        decoded, units, is_copy = _in_every_spelling(decoded, units)
        unit_texts = Texts.of(units)
    elif uuids.may_need_folding(unit_texts):
        unit_texts = Texts.of(units := list(map(uuids.folded, units)))
    events = decoded.events
    ids = _as_bytes(["" if event.id is None else event.id for event in events])
    metrics = [e.metric if e.experiment is None else e.metric + ONLY_FOR + e.experiment for e in events]
    rows, shard_of = _placed_rows(OUTCOME_ROW, decoded, origins, units, shards)
    rows["metric"] = _each_of(metrics, {name: hashing.name_hash(name) for name in set(metrics)})[1]
    rows["id"] = hashing.id_keys(ids)
    rows["value"] = [event.value for event in events]
    texts = [unit_texts, Texts.of(ids), Texts.of(_as_bytes(metrics))]
    timed = origins.timed_by_worker[decoded.indices]
    is_plain = origins.exact and not timed.any() and is_copy is False
    flags = None if is_plain else (_flags(decoded, timed) | is_copy * RESPELT).astype(np.uint8)
    return Columns(Outcomes, rows, shard_of, texts, origins.exact, flags)


def _arms_of(events: list[Exposure], experiments: Experiments) -> NDArray[np.uint8]:
    chosen = [(event.experiment, event.arm) for event in events]
    ids = {
        (name, arm): None if arm is None else arm_id(experiments[name].config, arm)
        for name, arm in set(chosen)
    }
    codes = {each: 0 if id_ is None else id_ + 1 for each, id_ in ids.items()}
    return np.fromiter(map(codes.__getitem__, chosen), np.uint8, len(chosen))


def _folds_or_has_ended(row: ExperimentRow) -> bool:
    return row.folds_uuids or row.state in FINAL_STATES


def _in_every_spelling(
    decoded: Decoded[Outcome], spelt: list[bytes]
) -> tuple[Decoded[Outcome], list[bytes], NDArray[np.bool_]]:
    """An experiment that does not fold UUIDs may hold a unit in either case. Each is another shard's."""
    spellings = list(map(uuids.spellings, spelt))
    of_row = np.arange(len(spelt)).repeat(list(map(len, spellings)))
    places, units = decoded.indices[of_row], list(chain.from_iterable(spellings))
    copies = replace(
        decoded,
        events=[decoded.events[row] for row in of_row.tolist()],
        ts_ms=decoded.ts_ms[of_row],
        indices=places,
        index_in_record=np.arange(len(places)) - places.searchsorted(places),
    )
    is_copy = [unit != spelt[row] for unit, row in zip(units, of_row.tolist(), strict=True)]
    return copies, units, np.array(is_copy)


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
        # Exposures that are spelt as they are hashed have one column for both.
        texts = [
            Texts.concatenate([part.texts[min(column, len(part.texts) - 1)] for part in parts]).reordered(
                order
            )
            for column in range(max(len(part.texts) for part in parts))
        ]
    flags, arms, segments = (_joined_bytes(parts, column, order) for column in _BYTE_COLUMNS)
    covariates = _joined_covariates(parts, order)
    widest = rows.itemsize + (len(flags) + len(arms) + len(segments) + covariates.nbytes) // len(rows)
    widest += sum(int(column.lengths.max()) + 2 for column in texts)
    step = min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // (widest + max(part.payload_bytes for part in parts)))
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
            block: Exposures | Outcomes
            if kind is Exposures:
                block = Exposures(
                    own_inputs, packed_rows, packed, may_lag=may_lag, packed_arms=arms[start:stop]
                )
                block.packed_segments = segments[start:stop]
                block.packed_covariates = covariates[start:stop].tobytes()
            else:
                block = Outcomes(own_inputs, packed_rows, packed[:2], packed[2], exact_arrivals)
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


def _joined_bytes(
    parts: Sequence[Columns],
    column_of: Callable[[Columns], NDArray[np.uint8] | None],
    order: NDArray[np.intp],
) -> bytes:
    columns = list(map(column_of, parts))
    if all(column is None for column in columns):
        return b""
    zeros = (np.zeros(len(part.rows), np.uint8) for part in parts)
    joined = np.concatenate([none if own is None else own for own, none in zip(columns, zeros, strict=True)])
    return joined.take(order).tobytes() if joined.any() else b""


def _joined_covariates(parts: Sequence[Columns], order: NDArray[np.intp]) -> NDArray[np.float32]:
    width = max(0 if part.covariates is None else part.covariates.shape[1] for part in parts)
    if not width:
        return _NO_COVARIATES
    joined, start = np.full((len(order), width), np.nan, "<f4"), 0
    for part in parts:
        if part.covariates is not None:
            joined[start : start + len(part.rows), : part.covariates.shape[1]] = part.covariates
        start += len(part.rows)
    return joined.take(order, axis=0)


def _same_record(row: Any, following: Any) -> bool:
    return bool(
        following["index"] and (row["input"], row["offset"]) == (following["input"], following["offset"])
    )


def _as_bytes(ids: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, ids))
    except TypeError:
        return [str(text_or_number).encode() for text_or_number in ids]


def _each_of(names: list[str], hashes: dict[str, int]) -> tuple[list[int], NDArray[np.uint64]]:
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
