"""Where and when each input record arrived."""

import struct
from dataclasses import dataclass

import numpy as np

from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import NO_OFFSET, Rows
from stream_app.engine.route.reading import Chunk
from stream_app.engine.texts import Integers
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS

# `stamp` stands in for an event's missing `ts`.
ORIGIN = np.dtype([(name, "<i8") for name in ("input", "offset", "arrival", "stamp", "timed_by_worker")])
_pack = struct.Struct("<5q").pack


@dataclass(slots=True)
class Origins:
    rows: Rows
    exact: bool  # whether every arrival is by the clock of a broker or a worker
    slowest_ms: int = 0  # the most that a producer's stamp was before its record can have arrived

    @classmethod
    def direct(cls, count: int, now_ms: int, stamp_ms: int | None = None) -> "Origins":
        row = bytearray(_pack(0, NO_OFFSET, now_ms, stamp_ms or now_ms, True))
        return cls(np.frombuffer(row * count, ORIGIN), True)

    @classmethod
    def of(cls, chunk: Chunk, earliest_of_read_ms: Integers, now_ms: int) -> "Origins":
        columns = chunk.read, chunk.offset, chunk.stamp_ms, chunk.stamped_by_broker, chunk.by_http
        return cls(*_of_records(*columns, earliest_of_read_ms, now_ms))


@compiled
def _of_records(
    reads: Integers,
    offsets: Integers,
    stamps_ms: Integers,
    stamped_by_broker: Integers,
    by_http: Integers,
    earliest_of_read_ms: Integers,
    now_ms: int,
) -> tuple[Rows, bool, int]:
    """A producer's stamp is believed only within the span in which the record can have arrived."""
    rows, exact, slowest_ms = np.empty(len(reads), ORIGIN), True, 0
    for number in range(len(rows)):
        row, by_producer, arrival_ms = rows[number], not stamped_by_broker[number], stamps_ms[number]
        is_useless = not MIN_TS_MS <= arrival_ms <= (now_ms if by_producer else MAX_TS_MS - 1)
        if is_useless:
            arrival_ms = now_ms
        if by_producer:
            exact, arrival_ms = False, max(arrival_ms, earliest_of_read_ms[reads[number]])
        row["input"], row["offset"] = reads[number], offsets[number]
        row["arrival"] = row["stamp"] = arrival_ms
        row["timed_by_worker"] = is_useless or by_http[number] != 0
        if not row["timed_by_worker"]:
            slowest_ms = max(slowest_ms, arrival_ms - stamps_ms[number])
    return rows, exact, slowest_ms
