"""What a shard knows of its inputs: which rows it has seen, and how far time has come."""

from array import array
from typing import TypeVar

import msgspec
import numpy as np

from stream_app.engine.assign.decisions import REPEAT
from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.log.records import (
    EXPOSURE_ROW,
    OUTCOME_ROW,
    UNDATED,
    Exposures,
    InputId,
    Outcomes,
    Rows,
    Watermark,
)
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.texts import Integers

# The columns of an input's progress. A block has one kind of event, so each kind has its own next offset.
NEXT_EXPOSURE, NEXT_OUTCOME, MARK_MS = range(3)

B = TypeVar("B", Exposures, Outcomes)


def admit(header: ShardHeader, block: Exposures | Outcomes) -> Integers:
    """Each row's arrival, never behind its input's mark; REPEAT for a row seen before."""
    try:
        slots = array("q", map(header.input_slots.__getitem__, block.inputs))
    except KeyError:
        slots = array("q", [_slot(header, each) for each in block.inputs])
    progress = slots.tobytes(), header.packed_progress
    if isinstance(block, Outcomes):
        return _admit_outcomes(block.packed_rows, *progress, header.watermark_ms)
    return _admit_exposures(block.packed_rows, *progress, max(header.watermark_ms, header.exposed_ms))


def dated(header: ShardHeader, block: B) -> B:
    """With its arrival as the `ts` of each row that had none.

    route has done so too, but after a restart only the shard knows how early a producer's stamp can be. Other
    inputs' marks say nothing of that: a new source's records may be years old.
    """
    if not block.packed_flags or (isinstance(block, Outcomes) and block.exact_arrivals):
        return block
    rows = block.rows.copy()
    slots = [_slot(header, each) for each in block.inputs]
    arrivals = np.maximum(rows["arrival"], _progress(header)[slots, MARK_MS][rows["input"]])
    rows["ts"] = np.where(block.flags & UNDATED, arrivals, rows["ts"])
    return msgspec.structs.replace(block, packed_rows=rows.tobytes())


def advance(header: ShardHeader, watermark: Watermark, ceiling_ms: int) -> None:
    # A zombie's view of the topics is older, and must not bring back one that was deleted.
    if watermark.at_ms >= header.declared_at_ms:
        header.declared_at_ms = watermark.at_ms
        header.partitions = {topic.id: header.partitions.get(topic.id, 0) for topic in watermark.topics}
        header.only_outcomes = [topic.id for topic in watermark.topics if topic.only_outcomes]
    marks: dict[int, int] = {}
    for topic in watermark.topics:
        if topic.id in header.partitions:
            header.partitions[topic.id] = max(header.partitions[topic.id], topic.partitions)
        given = topic.all_marks_ms(watermark.at_ms)
        marks |= {_slot(header, (topic.id, partition)): mark for partition, mark in given.items()}
    holding = {
        id_: [_slot(header, (id_, p)) for p in range(count)] for id_, count in header.partitions.items()
    }
    marks_ms = _progress(header)[:, MARK_MS]
    for slot, mark in marks.items():
        marks_ms[slot] = max(marks_ms[slot], mark)
    least_ms = {id_: int(marks_ms[slots].min()) for id_, slots in holding.items() if slots}
    header.watermark_ms = max(header.watermark_ms, min(min(least_ms.values(), default=0), ceiling_ms))
    of_exposures = (mark_ms for id_, mark_ms in least_ms.items() if id_ not in header.only_outcomes)
    header.exposed_ms = max(header.exposed_ms, header.watermark_ms, min(of_exposures, default=0))


def _slot(header: ShardHeader, input_id: InputId) -> int:
    if input_id not in header.input_slots:
        header.input_slots[input_id] = len(header.input_slots)
        header.packed_progress = header.packed_progress + bytes(3 * 8)
    return header.input_slots[input_id]


def _progress(header: ShardHeader) -> Integers:
    return np.frombuffer(header.packed_progress, "<i8").reshape(-1, 3)


@compiled
def _admit_exposures(rows: bytes, slots: bytes, progress: bytearray, earliest_ms: int) -> Integers:
    return _admit(np.frombuffer(rows, EXPOSURE_ROW), slots, progress, NEXT_EXPOSURE, earliest_ms)


@compiled
def _admit_outcomes(rows: bytes, slots: bytes, progress: bytearray, earliest_ms: int) -> Integers:
    return _admit(np.frombuffer(rows, OUTCOME_ROW), slots, progress, NEXT_OUTCOME, earliest_ms)


@inlined
def _admit(
    rows: Rows, packed_slots: bytes, packed_progress: bytearray, next_offset: int, watermark_ms: int
) -> Integers:
    """One block has all of a record's rows of its shard and kind, so they are taken or dropped together.

    A record that is read again under changed rules then cannot count twice.
    """
    arrivals, slots = np.empty(len(rows), np.int64), np.frombuffer(packed_slots, np.int64)
    progress = np.frombuffer(packed_progress, np.int64).reshape(-1, 3)
    for number in range(len(rows)):
        row, before = rows[number], rows[max(number - 1, 0)]
        slot = slots[row["input"]]
        if row["index"] > before["index"] and (row["input"], row["offset"]) == (
            before["input"],
            before["offset"],
        ):
            arrivals[number] = arrivals[number - 1]
        elif 0 <= row["offset"] < progress[slot, next_offset]:
            arrivals[number] = REPEAT
        else:
            progress[slot, next_offset] = max(progress[slot, next_offset], row["offset"] + 1)
            arrivals[number] = max(row["arrival"], progress[slot, MARK_MS], watermark_ms)
    return arrivals
