"""Turns a fetch of an input topic into chunks of events, without making an object for each record."""

from collections.abc import Iterator, Sequence

import numpy as np

from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import Source
from stream_app.engine.route.blocks import Origins
from stream_app.engine.route.decoding import Lines
from stream_app.engine.route.progress import InputProgress
from stream_app.engine.texts import Bytes, Integers, copy_bytes
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS
from stream_app.runtime.kafka.wire.batches import Batch, Opened

# Few enough that a chunk's objects stay in the processor's cache from decoding to hashing.
CHUNK_RECORDS = 2_000
NEWLINE = ord("\n")

Run = tuple[int, list[Batch]]  # an index into the fetch's partitions, and some of that one's batches


def chunks(
    parts: Sequence[Opened], sources: list[Source], progress: Sequence[InputProgress], now_ms: int
) -> Iterator[tuple[Lines, Origins]]:
    for runs in _grouped_runs(parts):
        text, columns = _split_runs(parts, runs)
        source, offset, stamp_ms, ends = columns
        stamp_ms[(stamp_ms < MIN_TS_MS) | (stamp_ms >= MAX_TS_MS)] = now_ms
        arrival_ms, start = np.empty_like(stamp_ms), 0
        stops = source.searchsorted([number for number, _ in runs], "right").tolist()
        for (number, run), stop in zip(runs, stops, strict=True):
            if stop > start:
                stamped = all(batch.stamped_by_broker for batch in run)
                arrival_ms[start:stop] = progress[number].arrivals(stamp_ms[start:stop], stamped, now_ms)
            start = stop
        yield Lines(text, ends), Origins(sources, source, offset, arrival_ms, stamp_ms)


def values(part: Opened) -> Iterator[tuple[Bytes, Integers, Integers]]:
    """In chunks: the values, each followed by a newline, and by record its offset and where it ends."""
    for runs in _grouped_runs([part]):
        text, (_, offsets, _, ends) = _split_runs([part], runs)
        yield text, offsets, ends


def _split_runs(parts: Sequence[Opened], runs: list[Run]) -> tuple[Bytes, Integers]:
    payload = b"".join([batch.payload() for _, run in runs for batch in run])
    batches = [
        (
            number,
            parts[number].position,
            b.record_count,
            b.first_offset,
            b.timestamp_ms,
            b.stamped_by_broker,
        )
        for number, run in runs
        for b in run
    ]
    return _split_records(np.frombuffer(payload, np.uint8), np.array(batches, np.int64))


def _grouped_runs(parts: Sequence[Opened]) -> Iterator[list[Run]]:
    runs: dict[int, list[Batch]] = {}
    count = 0
    for number, part in enumerate(parts):
        for batch in part.batches:
            runs.setdefault(number, []).append(batch)
            count += batch.record_count
            if count >= CHUNK_RECORDS:
                yield list(runs.items())
                runs, count = {}, 0
    if runs:
        yield list(runs.items())


@compiled
def _read_varint(data: Bytes, at: int) -> tuple[int, int]:
    zigzag, shift = 0, 0
    while data[at] >= 0x80:
        zigzag |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    zigzag |= data[at] << shift
    return (zigzag >> 1) ^ -(zigzag & 1), at + 1


@compiled
def _split_records(payload: Bytes, batches: Integers) -> tuple[Bytes, Integers]:
    """The values, a line each, and by record: its source, offset, stamp and the end of its line."""
    text = np.empty(len(payload), np.uint8)
    columns = np.empty((4, batches[:, 2].sum()), np.int64)
    next_record = used = kept = 0
    for number in range(len(batches)):
        source, position, count, first_offset, timestamp_ms, stamped = batches[number]
        for _ in range(count):
            size, at = _read_varint(payload, next_record)
            next_record = at + size
            delay_ms, at = _read_varint(payload, at + 1)
            step, at = _read_varint(payload, at)
            key_size, at = _read_varint(payload, at)
            value_size, at = _read_varint(payload, at + max(key_size, 0))
            if not at + max(value_size, 0) < next_record <= len(payload):
                raise ValueError("a record runs past its batch")
            if first_offset + step >= position:
                used = copy_bytes(text, used, payload, at, at + max(value_size, 0))
                text[used] = NEWLINE
                columns[0, kept], columns[1, kept] = source, first_offset + step
                columns[2, kept], columns[3, kept] = (
                    timestamp_ms if stamped else timestamp_ms + delay_ms,
                    used,
                )
                used, kept = used + 1, kept + 1
    return text[:used], columns[:, :kept].copy()
