"""Events out of batches and decisions into them, in compiled loops, with no object for each record."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from stream_app.engine.assign.decisions import Decisions
from stream_app.engine.compiled import allow_in_compiled, compiled, compiled_unchecked
from stream_app.engine.route.formats.framing import SCHEMA_HEADER
from stream_app.engine.route.origins import Origins
from stream_app.engine.route.reading import Chunk
from stream_app.engine.route.spans import Spans
from stream_app.engine.texts import Bytes, Integers, bounds_of, copy_bytes
from stream_app.runtime.kafka.wire import records
from stream_app.runtime.kafka.wire.batches import (
    HEADER,
    MAX_BATCH_BYTES,
    STAMPED_BY_BROKER,
    Batch,
    Opened,
    batches_of_values,
    open_batches,
    seal,
)
from stream_app.runtime.kafka.wire.records import MAX_FRAMING_BYTES, frame_record, pack_headers, read_record

# Enough to share the cost of a chunk where few records match, and few enough for the processor's cache.
CHUNK_RECORDS = 8_000
# The only headers of an outcome that a worker took over HTTP.
BY_HTTP = [("armstream.via", b"http")]
_PACKED_BY_HTTP = np.frombuffer(pack_headers(BY_HTTP), np.uint8)
_pack_batch = struct.Struct("6q").pack

allow_in_compiled(read_record, frame_record, records.read_varint, records.write_varint, records.varint_bytes)


def chunks(parts: Sequence[Opened]) -> Iterator[Chunk]:
    """A chunk's `read` is an index into `parts`."""
    gathered: list[tuple[int, Batch]] = []
    count = 0
    for number, part in enumerate(parts):
        for batch in part.batches:
            gathered.append((number, batch))
            count += batch.record_count
            if count >= CHUNK_RECORDS:
                yield _chunk(parts, gathered)
                gathered, count = [], 0
    if gathered:
        yield _chunk(parts, gathered)


def decision_batches(blocks: Iterable[Decisions]) -> list[bytes]:
    """Keyed by unit."""
    batches, out, at, count = [], np.empty(MAX_BATCH_BYTES - HEADER.size, np.uint8), 0, 0
    for each in blocks:
        row, units = 0, each.block.spelt_units
        while row < len(each.line_ends):
            row, at, count = _frame(
                out, at, count, row, each.lines, each.line_ends, units.joined, units.packed_lengths
            )
            if row < len(each.line_ends):
                batches.append(seal(out[:at].data, count))
                at, count = 0, 0
    return [*batches, seal(out[:at].data, count)] if count else batches


def _chunk(parts: Sequence[Opened], gathered: list[tuple[int, Batch]]) -> Chunk:
    payload = b"".join([batch.payload() for _, batch in gathered])
    batches = [_pack_batch(n, parts[n].position, *batch[1:]) for n, batch in gathered]
    bounds, columns = _split(payload, b"".join(batches))
    chunk = Chunk(Spans(payload, bounds), *columns)
    chunk.schema_headers = partial(_schema_headers, parts, gathered, payload)
    return chunk


def _schema_headers(
    parts: Sequence[Opened], gathered: list[tuple[int, Batch]], payload: bytes
) -> dict[int, bytes]:
    if SCHEMA_HEADER.encode() not in payload:
        return {}
    kept = (each for n, batch in gathered for each in batch.records() if each.offset >= parts[n].position)
    headers = (dict(record.headers).get(SCHEMA_HEADER) for record in kept)
    return {place: header for place, header in enumerate(headers) if header is not None}


@compiled
def _split(packed_payload: bytes, packed_batches: bytes) -> tuple[Integers, Integers]:
    """The bounds of each record's value, and the columns of a chunk."""
    payload, batches = (
        np.frombuffer(packed_payload, np.uint8),
        np.frombuffer(packed_batches, np.int64).reshape(-1, 6),
    )
    total = batches[:, 3].sum()
    bounds, columns = np.empty((total, 2), np.int64), np.empty((5, total), np.int64)
    at = kept = 0
    for number in range(len(batches)):
        read, position, attributes, count, first_offset, timestamp_ms = batches[number]
        stamped = attributes & STAMPED_BY_BROKER != 0
        for _ in range(count):
            at, delay_ms, step, _, _, value_at, value_size = read_record(payload, at)
            if first_offset + step >= position:
                headers_at = value_at + max(value_size, 0)
                if not 0 <= value_at <= headers_at <= len(payload):  # the scanner trusts these bounds
                    raise IndexError("a record runs past the end of its batch")
                bounds[kept, 0], bounds[kept, 1] = value_at, headers_at
                columns[0, kept], columns[1, kept] = read, first_offset + step
                columns[2, kept], columns[3, kept] = timestamp_ms + (0 if stamped else delay_ms), stamped
                columns[4, kept] = at - headers_at == len(_PACKED_BY_HTTP) and _is_by_http(
                    payload, headers_at
                )
                kept += 1
    return bounds[:kept], np.ascontiguousarray(columns[:, :kept]) if kept < total else columns


@compiled
def _is_by_http(payload: Bytes, headers_at: int) -> bool:
    return bool((payload[headers_at : headers_at + len(_PACKED_BY_HTTP)] == _PACKED_BY_HTTP).all())


@compiled_unchecked
def _frame(
    out: Bytes,
    at: int,
    count: int,
    first: int,
    lines: Bytes,
    line_ends: Integers,
    joined_keys: bytes,
    key_lengths: bytes,
) -> tuple[int, int, int]:
    """Add rows from `first` until `out` is full. Returns the next row, the bytes used and the records."""
    keys, bounds = np.frombuffer(joined_keys, np.uint8), bounds_of(joined_keys, key_lengths)
    for row in range(first, len(line_ends)):
        line_start, key_start = line_ends[row - 1] if row else 0, bounds[row]
        value_size, key_size = line_ends[row] - line_start - 1, bounds[row + 1] - key_start
        if value_size < 0:
            continue
        if at + key_size + value_size + MAX_FRAMING_BYTES > len(out):
            return row, at, count
        key_at, value_at, headers_at = frame_record(out, at, count, key_size, value_size, 1)
        copy_bytes(out, key_at, keys, key_start, key_start + key_size)
        copy_bytes(out, value_at, lines, line_start, line_start + value_size)
        out[headers_at] = 0  # their number
        at, count = headers_at + 1, count + 1
    return len(line_ends), at, count


def warm_up() -> None:
    """Compiles the loops, or loads them from numba's cache, before any event waits for them."""
    (chunk,) = chunks([open_batches(batches_of_values([b"{}"])[0], 0, [])])
    Origins.of(chunk, np.zeros(1, np.int64), 0)
    _frame(np.empty(0, np.uint8), 0, 0, 0, np.empty(0, np.uint8), np.empty(0, np.int64), b"", b"")
