"""Logs with blanks in place of forgotten units' ids, and of their outcomes' ids."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from stream_app.audit.blocks import record_of
from stream_app.audit.findings import Difference
from stream_app.audit.forgotten import Forgotten, without_unit
from stream_app.audit.logs import Entry, LogName, Logs, Place
from stream_app.audit.spool import Queue
from stream_app.engine.keys import locate
from stream_app.engine.log.codec import pack
from stream_app.engine.log.framing import envelope_version, without_tail
from stream_app.engine.log.records import Block, Erasure, Exposures, PackedTexts, ShardRecord

Mask = NDArray[np.bool_]


class BlankedLogs(Logs):
    """It goes by rows' keys and decisions' ids, which is enough for logs that replay with no difference."""

    def __init__(self, logs: Logs, forgotten: Forgotten) -> None:
        self._logs, self._forgotten, self.extent = logs, forgotten, logs.extent
        # Records of format 1, by shard and position. A digest covers their ids.
        self.rewritten: set[tuple[int, int]] = set()

    def read(self, log: LogName, shard: int = 0) -> Iterator[Entry]:
        if log not in ("shard", "decisions") or not self._touches(shard):
            return self._logs.read(log, shard)
        return self._records(shard) if log == "shard" else self._decisions(shard)

    def decisions_kept_from(self, shard: int) -> Place:
        return self._logs.decisions_kept_from(shard)

    def _touches(self, shard: int) -> bool:
        return bool(self._forgotten.in_shard(shard))

    def _records(self, shard: int) -> Iterator[Entry]:
        for entry, record, covered in self._walk(shard):
            if isinstance(record, Block) and covered is not None:
                if envelope_version(entry.data) == 1:
                    self.rewritten.add((shard, entry.position))
                yield _blanked(entry, record, covered)
            else:
                yield entry

    def _decisions(self, shard: int) -> Iterator[Entry]:
        published = self._logs.read("decisions", shard)
        blocks = Queue(
            (entry.position, {b"%d" % row for row in np.flatnonzero(covered)})
            for entry, record, covered in self._walk(shard)
            if isinstance(record, Exposures) and covered is not None
        )
        for entry in published:
            blocks.take_through(entry.position - 1)
            if blocks.head and blocks.head[0] == entry.position:
                rows, lines = blocks.head[1], entry.data.splitlines(keepends=True)
                data = b"".join([without_unit(line) if _row_of(line) in rows else line for line in lines])
                yield Entry(entry.position, data, entry.label)
            else:
                yield entry

    def _walk(self, shard: int) -> Iterator[tuple[Entry, ShardRecord | None, Mask | None]]:
        """Each record, if it can be read, and which of its rows are covered, if any is."""
        coverage = self._forgotten.in_shard(shard)
        for entry in self._logs.read("shard", shard):
            record = _readable(entry, shard)
            if isinstance(record, Erasure):
                coverage.pass_(record)
            covered = coverage.covers(record.rows) if isinstance(record, Block) else None
            yield entry, record, covered if covered is not None and covered.any() else None


class ScouredLogs(BlankedLogs):
    """For logs with a difference, where an id may be anywhere. It hashes every id, blanks later visits too,
    and empties what it cannot read."""

    def _touches(self, shard: int) -> bool:
        return True

    def _records(self, shard: int) -> Iterator[Entry]:
        for entry in self._logs.read("shard", shard):
            record = _readable(entry, shard)
            if record is None or (isinstance(record, Block) and not all(map(_adds_up, record.raw_ids))):
                yield Entry(entry.position, b"", entry.label)
            elif isinstance(record, Block) and (found := self._found_in(record)).any():
                yield _blanked(entry, record, found)
            else:
                yield entry

    def _found_in(self, block: Block) -> Mask:
        by_text, by_row = (
            np.fromiter(map(self._forgotten.has_key, keys.tolist()), bool)
            for keys in (locate(block.units, 1)[1], block.rows["key"])
        )
        found: Mask = by_text | by_row
        return found

    def _decisions(self, shard: int) -> Iterator[Entry]:
        for entry in self._logs.read("decisions", shard):
            lines = map(self._forgotten.left_out_of, entry.data.splitlines(keepends=True))
            yield Entry(entry.position, b"".join(lines), entry.label)


def _readable(entry: Entry, shard: int) -> ShardRecord | None:
    try:
        return record_of(entry, shard)
    except Difference:
        return None


def _row_of(line: bytes) -> bytes:
    """The last number of a decision's id, which is its first field."""
    return line[: line.find(b'",')].rpartition(b"-")[2]


def _adds_up(column: PackedTexts) -> bool:
    return int(column.lengths.sum()) == len(column.joined)


def _blanked(entry: Entry, block: Block, covered: Mask) -> Entry:
    kept = (~covered).tolist()
    block.raw_ids = [
        PackedTexts(b"".join(compress(column.split(), kept)), (column.lengths * ~covered).tobytes())
        for column in block.raw_ids
    ]
    data = pack(block)
    if envelope_version(entry.data) > 1:  # the head stays as it was stored, whichever version wrote it
        data = without_tail(entry.data) + data[len(without_tail(data)) :]
    return Entry(entry.position, data, entry.label)
