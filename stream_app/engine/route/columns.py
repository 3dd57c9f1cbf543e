"""Checked events as the columns of blocks: hashed, but not yet split by shard."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine import keys, uuids
from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.hashing import TICKETS, name_hash
from stream_app.engine.log.records import (
    EXCLUDED,
    EXPOSURE_ROW,
    ONLY_FOR,
    OUTCOME_ROW,
    RESPELT,
    TIMED_BY_WORKER,
    UNDATED,
    Exposures,
    Outcomes,
    PackedTexts,
    Rows,
)
from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.route.admission import Experiments, arm_id
from stream_app.engine.route.attributes import declared_of
from stream_app.engine.route.decoding import Decoded
from stream_app.engine.route.origins import Origins
from stream_app.engine.texts import Bytes, Integers, bounds_of, packed, packed_ids
from stream_app.model.events import Exposure, Outcome
from stream_app.model.reasons import FINAL_STATES

Floats = NDArray[np.float64]
Shards = NDArray[np.uint16]


@dataclass(slots=True)
class Columns:
    kind: type[Exposures] | type[Outcomes]
    rows: Rows
    shard_of: Shards
    texts: list[PackedTexts]
    exact_arrivals: bool
    flags: Bytes | None  # None if no row's would matter
    arms: Bytes | None = None  # None if no row is of an external experiment
    payload_bytes: int = 0  # the most that a row's decision may carry
    segments: Bytes | None = None
    covariates: NDArray[np.float32] | None = None


def exposure_columns(decoded: Decoded[Exposure], origins: Origins, shards: int) -> Columns:
    events, known, texts = decoded.events, decoded.experiments, [decoded.units]
    names = [event.experiment for event in events]
    distinct, salts = _hashed(names)
    named = {name: known[name] for name in distinct if name in known}
    if uuids.may_need_folding(decoded.units):
        as_spelt = {name for name, row in named.items() if not row.folds_uuids}
        spelt = zip(names, decoded.units.split(), strict=True)
        units = packed([each if name in as_spelt else uuids.folded(each) for name, each in spelt])
        texts = texts if units == decoded.units else [units, *texts]
    rows, shard_of, flags = _exposure_rows(*_placing(decoded, origins, texts[0], shards), salts)
    columns = Columns(Exposures, rows, shard_of, texts, origins.exact, None if origins.exact else flags)
    if declared := declared_of(events, names, named):
        columns.segments, columns.covariates = declared.segments, declared.covariates
        if declared.is_excluded is not None:
            excluded = declared.is_excluded * np.uint8(EXCLUDED)
            columns.flags = excluded if origins.exact else excluded | flags
    for row in named.values():
        for text in row.config.payloads.values():
            columns.payload_bytes = max(columns.payload_bytes, len(text.encode()))
        if row.config.is_external and columns.arms is None:
            columns.arms = _arms_of(events, named)
            given = np.rint(np.array([event.propensity or 0 for event in events]) * TICKETS)
            rows["ticket"] = np.where(columns.arms, given, rows["ticket"])
    return columns


def outcome_columns(decoded: Decoded[Outcome], origins: Origins, shards: int) -> Columns:
    units, is_copy = decoded.units, None
    if uuids.may_have_one(units) and not all(map(_folds_or_has_ended, decoded.experiments.values())):
        decoded, is_copy = _in_every_spelling(decoded)
        units = decoded.units
    elif uuids.may_need_folding(units):
        units = packed(list(map(uuids.folded, units.split())))
    events, ids = decoded.events, decoded.ids
    metrics = [e.metric if e.experiment is None else e.metric + ONLY_FOR + e.experiment for e in events]
    values = np.array([event.value for event in events], np.float64)
    rows, shard_of, flags, any_is_timed = _outcome_rows(
        *_placing(decoded, origins, units, shards),
        _hashed(metrics)[1],
        ids.joined,
        ids.packed_lengths,
        values,
    )
    if is_copy is not None:
        flags |= is_copy * np.uint8(RESPELT)
    is_plain = origins.exact and not any_is_timed and is_copy is None
    texts = [units, ids, packed_ids(metrics)]
    return Columns(Outcomes, rows, shard_of, texts, origins.exact, None if is_plain else flags)


def _hashed(names: list[str]) -> tuple[set[str], keys.Keys]:
    """The distinct names; and each one's hash, or only one if all are the same."""
    if names and names.count(names[0]) == len(names):
        return {names[0]}, np.array([name_hash(names[0])], np.uint64)
    hashes = {name: name_hash(name) for name in set(names)}
    return set(hashes), np.fromiter(map(hashes.__getitem__, names), np.uint64, len(names))


def _arms_of(events: list[Exposure], experiments: Experiments) -> Bytes:
    chosen = [(event.experiment, event.arm) for event in events]
    ids = {
        (name, arm): None if arm is None else arm_id(experiments[name].config, arm)
        for name, arm in set(chosen)
    }
    codes = {each: 0 if id_ is None else id_ + 1 for each, id_ in ids.items()}
    return np.fromiter(map(codes.__getitem__, chosen), np.uint8, len(chosen))


def _folds_or_has_ended(row: ExperimentRow) -> bool:
    return row.folds_uuids or row.state in FINAL_STATES


def _in_every_spelling(decoded: Decoded[Outcome]) -> tuple[Decoded[Outcome], NDArray[np.bool_]]:
    """An experiment that does not fold UUIDs may hold a unit in either case. Each is another shard's."""
    spelt, ids = decoded.units.split(), decoded.ids.split()
    spellings = list(map(uuids.spellings, spelt))
    of_row = [row for row, own in enumerate(spellings) for _ in own]
    places, units = decoded.indices[of_row], list(chain.from_iterable(spellings))
    copies = replace(
        decoded,
        events=[decoded.events[row] for row in of_row],
        units=packed(units),
        ids=packed([ids[row] for row in of_row]),
        ts_ms=decoded.ts_ms[of_row],
        indices=places,
        index_in_record=np.arange(len(places)) - places.searchsorted(places),
    )
    return copies, np.array([unit != spelt[row] for unit, row in zip(units, of_row, strict=True)])


def _placing(
    decoded: Decoded[Any], origins: Origins, units: PackedTexts, shards: int
) -> tuple[Rows, Integers, Integers, Floats, bytes, bytes, int]:
    places = origins.rows, decoded.indices, decoded.index_in_record, decoded.ts_ms
    return *places, units.joined, units.packed_lengths, shards


@inlined
def _place(row: Rows, origin: Rows, index: int, ts_ms: float) -> int:
    """Returns its flags."""
    row["input"], row["offset"], row["index"] = origin["input"], origin["offset"], index
    row["arrival"], row["ts"] = origin["arrival"], origin["stamp"] if np.isnan(ts_ms) else int(ts_ms)
    return UNDATED if np.isnan(ts_ms) else 0


@compiled
def _exposure_rows(
    origins: Rows,
    records: Integers,
    indices: Integers,
    ts_ms: Floats,
    units: bytes,
    lengths: bytes,
    shards: int,
    salts: keys.Keys,
) -> tuple[Rows, Shards, Bytes]:
    count, text, bounds = len(records), np.frombuffer(units, np.uint8), bounds_of(units, lengths)
    rows, shard_of, flags = (
        np.empty(count, EXPOSURE_ROW),
        np.empty(count, np.uint16),
        np.empty(count, np.uint8),
    )
    for at in range(count):
        row, start, stop = rows[at], bounds[at], bounds[at + 1]
        flags[at] = _place(row, origins[records[at]], indices[at] if len(indices) else 0, ts_ms[at])
        shard_of[at], row["key"] = keys.shard_and_key(text, start, stop, shards)
        row["salt"] = salts[min(at, len(salts) - 1)]
        row["ticket"] = keys.ticket(text, start, stop, row["salt"])
    return rows, shard_of, flags


@compiled
def _outcome_rows(
    origins: Rows,
    records: Integers,
    indices: Integers,
    ts_ms: Floats,
    units: bytes,
    lengths: bytes,
    shards: int,
    metrics: keys.Keys,
    ids: bytes,
    id_lengths: bytes,
    values: Floats,
) -> tuple[Rows, Shards, Bytes, bool]:
    """The last says whether a worker timed any."""
    count, text, bounds = len(records), np.frombuffer(units, np.uint8), bounds_of(units, lengths)
    id_text, id_bounds, any_is_timed = np.frombuffer(ids, np.uint8), bounds_of(ids, id_lengths), False
    rows, shard_of, flags = (
        np.empty(count, OUTCOME_ROW),
        np.empty(count, np.uint16),
        np.empty(count, np.uint8),
    )
    for at in range(count):
        row, origin = rows[at], origins[records[at]]
        flags[at] = _place(row, origin, indices[at] if len(indices) else 0, ts_ms[at])
        if origin["timed_by_worker"]:
            flags[at], any_is_timed = flags[at] | TIMED_BY_WORKER, True
        shard_of[at], row["key"] = keys.shard_and_key(text, bounds[at], bounds[at + 1], shards)
        row["metric"], row["value"] = metrics[min(at, len(metrics) - 1)], values[at]
        row["id"] = keys.id_key(id_text, id_bounds[at], id_bounds[at + 1])
    return rows, shard_of, flags, any_is_timed
