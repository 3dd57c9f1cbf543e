"""Kafka record batches (format 2): building them, and opening those of a fetch."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import google_crc32c
from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBase, DefaultRecordBatch, DefaultRecordBatchBuilder

from stream_app.runtime.clock import wall_ms

# Under the 1 MB that a topic takes by default.
MAX_BATCH_BYTES = 900_000
HEADER: struct.Struct = DefaultRecordBase.HEADER_STRUCT
CRC_AT: int = DefaultRecordBase.CRC_OFFSET
CHECKED_FROM: int = DefaultRecordBase.ATTRIBUTES_OFFSET
LENGTH_END: int = DefaultRecordBase.AFTER_LEN_OFFSET
MAGIC = 2
NONE = -1

Headers = list[tuple[str, bytes | None]]
Message = tuple[bytes | None, bytes | None, Headers]  # key, value, headers
# aiokafka's compiled record: offset, timestamp, key, value and headers.
RawRecord = Any


def batches_of(messages: Iterable[Message]) -> list[bytes]:
    batches, builder, count, now_ms = [], None, 0, wall_ms()
    for key, value, headers in messages:
        if builder is not None and builder.append(count, now_ms, key, value, headers):
            count += 1
            continue
        if builder is not None:
            batches.append(bytes(builder.build()))
        # A huge event may have fitted its topic only because it was compressed.
        codec = DefaultRecordBase.CODEC_GZIP if len(value or b"") > MAX_BATCH_BYTES else 0
        builder, count = DefaultRecordBatchBuilder(MAGIC, codec, 0, NONE, NONE, NONE, MAX_BATCH_BYTES), 1
        builder.append(0, now_ms, key, value, headers)
    return [*batches, bytes(builder.build())] if builder is not None else batches


def batches_of_values(values: Iterable[bytes]) -> list[bytes]:
    return batches_of((None, value, []) for value in values)


def seal(batch: memoryview, count: int) -> bytes:
    """Write the header of a batch whose records are already in place behind it."""
    now_ms = wall_ms()
    length = len(batch) - LENGTH_END
    HEADER.pack_into(
        batch, 0, 0, length, NONE, MAGIC, 0, 0, count - 1, now_ms, now_ms, NONE, NONE, NONE, count
    )
    struct.pack_into(">I", batch, CRC_AT, google_crc32c.value(batch[CHECKED_FROM:]))
    return bytes(batch)


@dataclass
class Opened:
    """The committed batches of one partition's fetch. Each can be read once."""

    position: int
    next_offset: int
    batches: list[DefaultRecordBatch] = field(default_factory=list)
    stamped_by_broker: bool = True

    @cached_property
    def records(self) -> list[RawRecord]:
        return [record for run in self.runs(1) for record in run]

    def runs(self, length: int) -> Iterator[list[RawRecord]]:
        """The records in lists of about this length. A batch is decompressed only when its turn comes."""
        run: list[RawRecord] = []
        while self.batches:
            batch = self.batches.pop()
            run += (
                batch
                if batch.base_offset >= self.position
                else [r for r in batch if r.offset >= self.position]
            )
            if run and (len(run) >= length or not self.batches):
                yield run
                run = []


def open_batches(data: bytes, position: int, aborted: Sequence[tuple[int, int]]) -> Opened:
    """`aborted` holds the producer and the first offset of each aborted transaction."""
    opened, view, start = Opened(position, position), memoryview(data), 0
    upcoming = sorted(aborted, key=lambda transaction: transaction[1], reverse=True)
    aborting = set()
    while start + HEADER.size <= len(data):
        first_offset, length, _, _, crc, *_ = HEADER.unpack_from(data, start)
        end = start + LENGTH_END + length
        if end > len(data):  # a fetch may end in the middle of a batch
            break
        if google_crc32c.value(view[start + CHECKED_FROM : end]) != crc:
            raise CorruptRecordException(f"the batch at offset {first_offset} fails its checksum")
        batch, start = DefaultRecordBatch(data[start:end]), end
        opened.next_offset = max(opened.next_offset, batch.next_offset)
        while upcoming and upcoming[-1][1] <= first_offset:
            aborting.add(upcoming.pop()[0])
        if batch.is_control_batch:
            if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            opened.stamped_by_broker &= batch.timestamp_type == DefaultRecordBase.LOG_APPEND_TIME
            opened.batches.append(batch)
    opened.batches.reverse()  # so that they can be taken, and freed, from the end
    return opened
