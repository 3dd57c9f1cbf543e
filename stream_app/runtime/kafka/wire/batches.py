"""Kafka record batches (format 2): building them, and opening those of a fetch.

aiokafka's own builder and reader checksum in software, which took a tenth of a worker's time.
"""

import gzip
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import google_crc32c
from aiokafka import codec
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBase as Format

from stream_app.errors import FormatError, UnavailableError
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka.wire.records import (
    MAX_FRAMING_BYTES,
    NULL,
    KafkaRecord,
    Message,
    framing_of,
    pack_headers,
    part,
    read_record,
)

# Under the 1 MB that a topic takes by default.
MAX_BATCH_BYTES = 900_000
HEADER: struct.Struct = Format.HEADER_STRUCT
# The same in two parts: up to its checksum, and what that covers.
_UNCHECKED, _CHECKED = struct.Struct(">qiibI"), struct.Struct(">hiqqqhii")
STAMPED_BY_BROKER: int = Format.TIMESTAMP_TYPE_MASK
MAGIC, MAGIC_AT = 2, 16
NONE = -1
DECOMPRESS = {
    Format.CODEC_NONE: memoryview,
    Format.CODEC_GZIP: codec.gzip_decode,
    Format.CODEC_SNAPPY: codec.snappy_decode,
    Format.CODEC_LZ4: codec.lz4_decode,
    Format.CODEC_ZSTD: codec.zstd_decode,
}

_NO_HEADERS = pack_headers([])


def batches_of(
    messages: Iterable[Message], now_ms: int | None = None, *, compress: bool = False
) -> list[bytes]:
    batches, pieces, size, count = [], list[bytes](), HEADER.size, 0
    for key, value, headers in messages:
        tail = pack_headers(headers) if headers else _NO_HEADERS
        key_size, value_size = NULL if key is None else len(key), NULL if value is None else len(value)
        room = MAX_FRAMING_BYTES + key_size + value_size + len(tail)
        if count and size + room > MAX_BATCH_BYTES:
            batches.append(_seal_any_size(b"".join(pieces), count, now_ms, compress))
            pieces, size, count = [], HEADER.size, 0
        before_key, before_value = framing_of(count, key_size, value_size, len(tail))
        pieces += before_key, key or b"", before_value, value or b"", tail
        size, count = size + room, count + 1
    if count:
        batches.append(_seal_any_size(b"".join(pieces), count, now_ms, compress))
    return batches


def batches_of_values(values: Iterable[bytes], now_ms: int | None = None) -> list[bytes]:
    return batches_of([(None, value, ()) for value in values], now_ms)


def _seal_any_size(records: bytes, count: int, now_ms: int | None, compress: bool) -> bytes:
    # A huge event may have fitted its topic only because it was compressed.
    if compress or HEADER.size + len(records) > MAX_BATCH_BYTES:
        return seal(gzip.compress(records, compresslevel=6), count, now_ms, Format.CODEC_GZIP)
    return seal(records, count, now_ms)


def seal(records: bytes | memoryview, count: int, now_ms: int | None = None, attributes: int = 0) -> bytes:
    """A batch of these framed records."""
    now_ms = now_ms or wall_ms()
    checked = _CHECKED.pack(attributes, count - 1, now_ms, now_ms, NONE, NONE, NONE, count)
    crc = google_crc32c.extend(google_crc32c.value(checked), records)
    length = HEADER.size + len(records) - Format.AFTER_LEN_OFFSET
    return b"".join((_UNCHECKED.pack(0, length, NONE, MAGIC, crc), checked, records))


def record_count(batch: bytes) -> int:
    return int.from_bytes(batch[HEADER.size - 4 : HEADER.size])


class Batch(NamedTuple):
    data: memoryview
    attributes: int
    record_count: int
    first_offset: int
    timestamp_ms: int  # the broker's stamp, or else the one that the records' own are relative to

    @property
    def stamped_by_broker(self) -> bool:
        return bool(self.attributes & STAMPED_BY_BROKER)

    def payload(self) -> Any:
        """The records' bytes, decompressed."""
        return DECOMPRESS[self.attributes & Format.CODEC_MASK](self.data[HEADER.size :])

    def records(self) -> Iterator[KafkaRecord]:
        data, end = memoryview(self.payload()), 0
        for _ in range(self.record_count):
            end, delay_ms, step, key_at, key_size, value_at, value_size = read_record(data, end)
            timestamp_ms = self.timestamp_ms + (0 if self.stamped_by_broker else delay_ms)
            key, value = part(data, key_at, key_size), part(data, value_at, value_size)
            headers = bytes(data[value_at + max(value_size, 0) : end])
            yield KafkaRecord(self.first_offset + step, timestamp_ms, key, value, headers)


@dataclass(slots=True)
class Opened:
    """The committed batches of one partition's fetch. The first may start before `position`."""

    position: int
    next_offset: int
    batches: list[Batch] = field(default_factory=list)

    def records(self) -> Iterator[KafkaRecord]:
        return (
            record for batch in self.batches for record in batch.records() if record.offset >= self.position
        )

    def records_at(self, offsets: Set[int]) -> Iterator[KafkaRecord]:
        """Opens only the batches that hold them."""
        holding = {
            bisect_right(self.batches, offset, key=attrgetter("first_offset")) - 1 for offset in offsets
        }
        return (record for n in holding for record in self.batches[n].records() if record.offset in offsets)


def open_batches(data: bytes | memoryview, position: int, aborted: Sequence[tuple[int, int]]) -> Opened:
    """`aborted` holds the producer and the first offset of each aborted transaction."""
    opened, rest = Opened(position, position, []), memoryview(data)
    upcoming = sorted(aborted, key=itemgetter(1), reverse=True) if aborted else []
    aborting = set()
    while len(rest) > MAGIC_AT:
        if rest[MAGIC_AT] != MAGIC:  # before the size, since an old message can be shorter than this header
            raise FormatError(
                f"offset {int.from_bytes(rest[:8])} is in message format {rest[MAGIC_AT]}, and armstream "
                "reads only format 2, of Kafka 0.11 and later; see the topic's message.format.version"
            )
        if len(rest) < HEADER.size:
            break
        offset, length, _, _, crc, attributes, span, first_ms, last_ms, producer, _, _, count = (
            HEADER.unpack_from(rest)
        )
        end = Format.AFTER_LEN_OFFSET + length
        if end > len(rest):  # a fetch may end in the middle of a batch
            break
        if google_crc32c.value(rest[Format.ATTRIBUTES_OFFSET : end]) != crc:
            raise UnavailableError(f"the batch at offset {offset} fails its checksum")
        timestamp_ms = last_ms if attributes & STAMPED_BY_BROKER else first_ms
        batch, rest = Batch(rest[:end], attributes, count, offset, timestamp_ms), rest[end:]
        opened.next_offset = max(opened.next_offset, offset + span + 1)
        while upcoming and upcoming[-1][1] <= offset:
            aborting.add(upcoming.pop()[0])
        if attributes & Format.CONTROL_MASK:
            if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch.records()):
                aborting.discard(producer)
        elif count and not (attributes & Format.TRANSACTIONAL_MASK and producer in aborting):
            opened.batches.append(batch)
    return opened
