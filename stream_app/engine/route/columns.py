"""Checked events as the columns of blocks: hashed, but not yet split by shard."""

from dataclasses import dataclass
from itertools import chain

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
from stream_app.engine.route.admission import arm_id
from stream_app.engine.route.attributes import declared_of
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.decoded import Decoded, DecodedExposures, DecodedOutcomes
from stream_app.engine.route.json_values import Floats
from stream_app.engine.route.origins import Origins
from stream_app.engine.texts import Bytes, Integers, bounds_of, packed, packed_ids, taken
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import FINAL_STATES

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


def exposure_columns(decoded: DecodedExposures, origins: Origins, shards: int) -> Columns:
    known, names, texts = decoded.experiments, decoded.experiment, [decoded.units]
    configs = names.map(lambda name: known[name].config if name in known else None)
    if uuids.may_need_folding(decoded.units):
        keeps_spelling = names.map(lambda name: name in known and not known[name].folds_uuids).tolist()
        spelt = zip(keeps_spelling, decoded.units.split(), strict=True)
        units = packed([each if keeps else uuids.folded(each) for keeps, each in spelt])
        texts = texts if units == decoded.units else [units, *texts]
    rows, shard_of, flags = _exposure_rows(*_placing(decoded, origins, texts[0], shards), *_hashed(names))
    columns = Columns(Exposures, rows, shard_of, texts, origins.exact, None if origins.exact else flags)
    if declared := declared_of(decoded.attributes, configs):
        columns.segments, columns.covariates = declared.segments, declared.covariates
        if declared.is_excluded is not None:
            excluded = declared.is_excluded * np.uint8(EXCLUDED)
            columns.flags = excluded if origins.exact else excluded | flags
    for config in filter(None, configs.values):
        for text in config.payloads.values():
            columns.payload_bytes = max(columns.payload_bytes, len(text.encode()))
        if config.is_external and columns.arms is None:
            columns.arms = configs.paired(decoded.arms).array(_arm_code, np.uint8)
            given = 0 if decoded.propensities is None else np.nan_to_num(decoded.propensities)
            rows["ticket"] = np.where(columns.arms, np.rint(given * TICKETS), rows["ticket"])
    return columns


def outcome_columns(decoded: DecodedOutcomes, origins: Origins, shards: int) -> Columns:
    units, is_copy = decoded.units, None
    if uuids.may_have_one(units) and not all(map(_folds_or_has_ended, decoded.experiments.values())):
        decoded, is_copy = _in_every_spelling(decoded)
        units = decoded.units
    elif uuids.may_need_folding(units):
        units = packed(list(map(uuids.folded, units.split())))
    metrics, ids = decoded.metrics.paired(decoded.experiment).map(_metric_name), decoded.ids
    rows, shard_of, flags, any_is_timed = _outcome_rows(
        *_placing(decoded, origins, units, shards),
        *_hashed(metrics),
        ids.joined,
        ids.packed_lengths,
        decoded.values,
    )
    if is_copy is not None:
        flags |= is_copy * np.uint8(RESPELT)
    is_plain = origins.exact and not any_is_timed and is_copy is None
    names = packed_ids(metrics.values)
    texts = [units, ids, names if len(metrics.values) == len(rows) == 1 else taken(names, metrics.codes)]
    return Columns(Outcomes, rows, shard_of, texts, origins.exact, None if is_plain else flags)


def _hashed(names: Coded[str]) -> tuple[keys.Keys, Integers]:
    return np.array(list(map(name_hash, names.values)), np.uint64), names.codes


def _metric_name(outcome: tuple[str, str | None]) -> str:
    metric, experiment = outcome
    return metric if experiment is None else metric + ONLY_FOR + experiment


def _arm_code(exposure: tuple[ExperimentConfig | None, str | int | None]) -> int:
    config, arm = exposure
    id_ = None if config is None or arm is None else arm_id(config, arm)
    return 0 if id_ is None else id_ + 1


def _folds_or_has_ended(row: ExperimentRow) -> bool:
    return row.folds_uuids or row.state in FINAL_STATES


def _in_every_spelling(decoded: DecodedOutcomes) -> tuple[DecodedOutcomes, NDArray[np.bool_]]:
    """An experiment that does not fold UUIDs may hold a unit in either case. Each is another shard's."""
    spelt = decoded.units.split()
    spellings = list(map(uuids.spellings, spelt))
    of_row = [row for row, own in enumerate(spellings) for _ in own]
    copies, units = decoded.take(np.array(of_row)), list(chain.from_iterable(spellings))
    copies.units = packed(units)
    copies.number_within_records()
    return copies, np.array([unit != spelt[row] for unit, row in zip(units, of_row, strict=True)])


def _placing(
    decoded: Decoded, origins: Origins, units: PackedTexts, shards: int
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
    codes: Integers,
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
        row["salt"] = salts[codes[at]]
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
    codes: Integers,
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
        row["metric"], row["value"] = metrics[codes[at]], values[at]
        row["id"] = keys.id_key(id_text, id_bounds[at], id_bounds[at + 1])
    return rows, shard_of, flags, any_is_timed
