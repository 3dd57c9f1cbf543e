"""Turns a fetch of an input topic into chunks of records, each with its origins."""

from collections.abc import Iterator, Sequence

import numpy as np

from stream_app.engine.events import MAX_TS_MS, MIN_TS_MS
from stream_app.engine.records import Source
from stream_app.engine.route import Origins
from stream_app.runtime.kafka.batches import RawRecord
from stream_app.runtime.kafka.connection import Fetched
from stream_app.runtime.kafka.progress import SourceProgress

# Few enough that a chunk's objects stay in the processor's cache from decoding to hashing.
CHUNK_RECORDS = 1_000

Run = tuple[int, list[RawRecord]]  # an index into the fetch's parts, and some of that part's records


def chunks(
    parts: Sequence[Fetched], sources: list[Source], progress: Sequence[SourceProgress], now_ms: int
) -> Iterator[tuple[list[RawRecord], Origins]]:
    for runs in _grouped_runs(parts):
        records: list[RawRecord] = []
        for _, run in runs:
            records += run
        stamp_ms = np.fromiter([record.timestamp or 0 for record in records], np.int64, len(records))
        stamp_ms[(stamp_ms < MIN_TS_MS) | (stamp_ms >= MAX_TS_MS)] = now_ms
        source, offset, arrival_ms = np.empty((3, len(records)), np.int64)
        end = 0
        for number, run in runs:
            rows, end = slice(end, end + len(run)), end + len(run)
            first, last = run[0].offset, run[-1].offset
            gapless = last - first + 1 == len(run)
            offset[rows] = np.arange(first, last + 1) if gapless else [record.offset for record in run]
            source[rows] = number
            arrival_ms[rows] = progress[number].arrivals(
                stamp_ms[rows], parts[number].opened.stamped_by_broker, now_ms
            )
        yield records, Origins(sources, source, offset, arrival_ms, stamp_ms)


def _grouped_runs(parts: Sequence[Fetched]) -> Iterator[list[Run]]:
    runs: list[Run] = []
    count = 0
    for number, part in enumerate(parts):
        for run in part.opened.runs(CHUNK_RECORDS):
            runs.append((number, run))
            count += len(run)
            if count >= CHUNK_RECORDS:
                yield runs
                runs, count = [], 0
    if runs:
        yield runs
