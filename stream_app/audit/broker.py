"""The logs of a deployment on Kafka, whether or not workers are writing them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stream_app.audit.logs import (
    NOWHERE,
    CutWhileReadingError,
    Entry,
    Extent,
    LogName,
    Logs,
    Place,
    Progress,
    entries_of_parts,
)
from stream_app.audit.spool import Spool
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import Epochs, Erasure, read_shard_record
from stream_app.engine.log.savepoints import prefix_of
from stream_app.engine.route.spans import Spans
from stream_app.engine.texts import Bytes, Integers, copy_bytes
from stream_app.engine.writes import Partition
from stream_app.errors import ArmstreamError, FormatError
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.wire.batches import Opened
from stream_app.runtime.kafka.wire.bulk import chunks

_ID = re.compile(rb'\{"id":"(\d{1,9})-(\d{1,18})-(\d{1,9})')
_DASH, _NEWLINE = b"-\n"
# Logs that are cut every few seconds are small, and this much of them is read at once.
HEAD_BYTES = 32 * 1024 * 1024
ATTEMPTS = 5
_CUT = "the logs were cut for --retention while they were read; try again"


class BrokerLogs(Logs):
    def __init__(self, deployment: KafkaDeployment, spool: Spool[Entry], sorting: Progress) -> None:
        """`spool` takes the decisions, which the topic holds in no order that a replay could follow."""
        self._deployment, self._spool, self._sorting = deployment, spool, sorting
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                self._measure()
                return
            except CutWhileReadingError:
                if not attempts_left:
                    raise

    def _measure(self) -> None:
        deployment = self._deployment
        admin, topics = deployment.admin, deployment.settings.topics
        shards = [(topics.shards, shard) for shard in range(deployment.shard_log.partitions)]
        outputs = [topics.decisions, topics.policies, topics.tallies]
        facts = admin.describe([topics.shards, *outputs])
        for topic in outputs:
            if topic not in facts:
                raise ArmstreamError(f"topic {topic} does not exist; name the topics as the workers do")
        self._decisions = [(topics.decisions, number) for number in range(facts[topics.decisions].partitions)]
        savepoint, may_be_cut = deployment.savepoint()
        # Effects are measured before their causes, so that every cause is inside the extent.
        committed = admin.committed()
        saved = [(topics.snapshots, shard) for _, shard in shards if savepoint]
        self._offsets = admin.offset_ranges([*saved, *self._decisions, (topics.policies, 0), *shards])
        if savepoint and deployment.savepoint()[0] != savepoint:  # its parts may be gone by those offsets
            raise CutWhileReadingError(_CUT)
        self._offsets |= admin.offset_ranges([(topics.tallies, 0)])
        tally_end = self._offsets[topics.tallies, 0].stop
        for partition, offsets in admin.offset_ranges(shards).items():
            newest = range(self._offsets[partition].stop, offsets.stop)
            self._offsets[partition] = range(offsets.start, self._end_within(partition, newest, tally_end))
        commits = [committed.get(partition, (0, "")) for partition in shards]
        self.extent = Extent(
            tally_end,
            [self._offsets[partition].stop for partition in shards],
            [position if topic_id == facts[topics.shards].id else 0 for position, topic_id in commits],
            atomic=False,
            savepoint=savepoint,
        )
        logs = list(zip([(topics.tallies, 0), *shards], self.extent.positions, strict=True))
        if may_be_cut and any(self._offsets[partition].start > kept.start for partition, kept in logs):
            self._check_savepoint()
        self._heads: dict[Partition, list[Entry]] = {}
        for partition, kept in logs:
            self._offsets[partition] = range(max(self._offsets[partition].start, kept.start), kept.stop)
            if may_be_cut:
                self._heads[partition] = _head(self._read(partition), HEAD_BYTES // len(logs))

    def read(self, log: LogName, shard: int = 0) -> Iterator[Entry]:
        if log == "decisions":
            _ = self._kept_from  # fills the spool
            return (entry for _, entry in self._spool.read(shard))
        topics = self._deployment.settings.topics
        if log == "savepoint":
            prefix, partition = prefix_of(self.extent.tally_positions.start - 1), (topics.snapshots, shard)
            return entries_of_parts(self._deployment.snapshot_parts(shard, prefix, self._offsets[partition]))
        return self._read(
            ({"shard": topics.shards, "tally": topics.tallies, "policies": topics.policies}[log], shard)
        )

    def read_from(self, log: Literal["shard", "tally"], shard: int, start: int) -> Iterator[Entry]:
        topics = self._deployment.settings.topics
        return self._read((topics.shards if log == "shard" else topics.tallies, shard), start)

    def _read(self, partition: Partition, start: int = 0) -> Iterator[Entry]:
        head = self._heads.get(partition, [])
        yield from (entry for entry in head if entry.position >= start)
        rest = self._offsets[partition][len(head) :]
        try:
            for record in self._deployment.read(partition, range(max(start, rest.start), rest.stop)):
                yield Entry(record.offset, record.value or b"", (record.key or b"").decode(errors="replace"))
        except FormatError:
            self._check_savepoint()
            raise

    def _check_savepoint(self) -> None:
        if self._deployment.savepoint()[0] != self.extent.savepoint:
            raise CutWhileReadingError(_CUT)

    def decisions_kept_from(self, shard: int) -> Place:
        return self._kept_from[shard]

    def _end_within(self, partition: Partition, newest: range, tally_end: int) -> int:
        """The two logs feed each other, so a shard's extent ends before any epoch made after `tally_end`."""
        for raw in self._deployment.read(partition, newest):
            with suppress(FormatError):  # the replay reports it
                record = read_shard_record(raw.value or b"", partition[1], raw.offset)
                if isinstance(record, Epochs | Erasure) and record.position >= tally_end:
                    return raw.offset
        return newest.stop

    @cached_property
    def _kept_from(self) -> list[Place]:
        """Spools every decision, and returns the place from which each shard's are all still there."""
        oldest: dict[int, Place] = {}
        expired, done, total = False, 0, sum(len(self._offsets[each]) for each in self._decisions)
        for partition in self._decisions:
            firsts: dict[int, Place] = {}
            stop = self._offsets[partition].stop
            for opened in self._surviving(partition, stop):
                if opened is None:
                    expired, firsts = True, {}
                    continue
                for chunk in chunks([opened]):
                    records = chunk.values.take(np.arange(chunk.offset.searchsorted(stop)))
                    for shard, row, entry in _runs(records, chunk.offset, partition, self.extent):
                        if not 0 <= entry.position < self.extent.shard_positions(shard).start:
                            self._spool.add(entry.position, entry, shard)
                        firsts.setdefault(shard, (entry.position, row))
                    done += len(records)
                self._sorting(done, total)
            # A shard moves to another partition when the topic gains some, and each expires by itself.
            oldest |= {shard: max(place, oldest.get(shard, place)) for shard, place in firsts.items()}
        return [
            oldest.get(shard, (acknowledged, 0)) if expired else (0, 0)
            for shard, acknowledged in enumerate(self.extent.acknowledged)
        ]

    def _surviving(self, partition: Partition, stop: int) -> Iterator[Opened | None]:
        """None stands for records that have expired, which may happen at any moment."""
        position, failure = 0, None
        while position < stop:
            start = self._deployment.admin.offset_ranges([partition])[partition].start
            if start > position:
                yield None
            elif failure:
                raise failure
            try:
                for opened in self._deployment.read_batches(partition, range(start, stop)):
                    yield opened
                    position = opened.next_offset
                return
            except FormatError as error:
                position, failure = max(position, start), error


def _head(entries: Iterator[Entry], most_bytes: int) -> list[Entry]:
    head = []
    for entry in entries:
        head.append(entry)
        if (most_bytes := most_bytes - len(entry.data)) < 0:
            break
    return head


def _runs(
    records: Spans, offsets: Integers, partition: Partition, extent: Extent
) -> Iterator[tuple[int, int, Entry]]:
    """Each run's shard, its first row and its lines. What names no shard goes to the first."""
    text, bounds = _as_lines(records.text, records.bounds)
    id_offset = extent.savepoint.id_offset if extent.savepoint else 0
    plain = np.count_nonzero(text == _NEWLINE) == len(records)
    for first, stop in pairwise([*np.flatnonzero(_starts_run(text, bounds)).tolist(), len(records)]):
        if plain:
            lines = text[bounds[first] : bounds[stop]].tobytes()
        else:  # a record is one line, whatever it holds
            lines = b"".join(records[n].replace(b"\n", b"\\n") + b"\n" for n in range(first, stop))
        label = f"partition {partition[1]} of {partition[0]}, from offset {offsets[first]}"
        if (named := _ID.match(lines)) and int(named[1]) < extent.shards:
            # A restored deployment may share the topic with its forerunners, whose ids are before its logs.
            yield int(named[1]), int(named[3]), Entry(max(int(named[2]) - id_offset, 0), lines, label)
        else:
            yield 0, 0, Entry(NOWHERE, lines, label)


@compiled
def _as_lines(buffer: bytes, spans: Integers) -> tuple[Bytes, Integers]:
    """And their bounds."""
    records, bounds = np.frombuffer(buffer, np.uint8), np.zeros(len(spans) + 1, np.int64)
    bounds[1:] = (spans[:, 1] - spans[:, 0] + 1).cumsum()
    text = np.full(bounds[-1], _NEWLINE, np.uint8)
    for row in range(len(spans)):
        copy_bytes(text, bounds[row], records, spans[row, 0], spans[row, 1])
    return text, bounds


@compiled
def _starts_run(text: Bytes, bounds: Integers) -> NDArray[np.bool_]:
    """The decisions of one block are alike through their second dash."""
    starts = np.ones(len(bounds) - 1, np.bool_)
    for line in range(1, len(starts)):
        before, start, dashes = bounds[line - 1], bounds[line], 0
        for step in range(min(start - before, bounds[line + 1] - start)):
            if text[start + step] != text[before + step]:
                break
            dashes += text[start + step] == _DASH
            if dashes == 2:
                starts[line] = False
                break
    return starts
