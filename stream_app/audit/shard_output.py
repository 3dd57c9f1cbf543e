"""Compares a shard's recomputed decisions and tallies with those that were published.

A shard's output is published in order. So what is absent is only awaited if nothing later is there, and
no worker has vouched for it.
"""

import re
from collections.abc import Iterable

import msgspec
import numpy as np

from stream_app.audit.findings import Compared, Difference, quoted
from stream_app.audit.forgotten import Forgotten
from stream_app.audit.logs import Entry, Logs
from stream_app.audit.spool import Queue
from stream_app.engine.assign.decisions import REPEAT, Decisions
from stream_app.engine.log.cells import cells_of
from stream_app.engine.log.records import SIGHTING_ROW, Detail, Sightings, Tallies, Tally

_ID = re.compile(rb'\{"id":"[^"]*"')


class DecisionCheck:
    def __init__(self, logs: Logs, shard: int, counts: Compared, forgotten: Forgotten) -> None:
        self._shard, self._counts, self._forgotten = shard, counts, forgotten
        self._acknowledged, self._kept_from = logs.extent.acknowledged[shard], logs.decisions_kept_from(shard)
        self._queue = Queue((entry.position, entry) for entry in logs.read("decisions", shard))

    def compare(self, position: int, decisions: Decisions | None) -> None:
        published = self._queue.take_through(position)
        if decisions is None:
            self._refuse_unexplained(published, {})
            return
        self._refuse_unexplained([entry for entry in published if entry.position < position], {})
        made, stored = decisions.reasons != REPEAT, b"".join([entry.data for entry in published])
        if len(stored) == len(decisions.lines) and stored.startswith(decisions.lines.data):  # with no copy
            self._counts.matched += int(np.count_nonzero(made))
            return
        text = decisions.lines.tobytes()
        rows = dict(zip(text.splitlines(keepends=True), np.flatnonzero(made).tolist(), strict=True))
        lines = self._refuse_unexplained(published, rows)
        seen = {rows[line] for line in lines}
        self._counts.matched += len(seen)
        self._counts.repeats += len(lines) - len(seen)
        absent = [line for line, row in rows.items() if row not in seen]
        awaited = [line for line in absent if (position, rows[line]) >= self._kept_from]
        self._counts.unchecked += len(absent) - len(awaited)
        if awaited:
            row = rows[awaited[0]]
            what = f"decision {self._shard}-{position}-{row}"
            if position < self._acknowledged or self._queue.head or row < max(seen, default=0):
                raise Difference(f"{what} is missing; the log gives {self._quoted(awaited[0])}")
            self._counts.await_publication(what, len(awaited))

    def finish(self) -> None:
        if self._queue.head:
            position, entry = self._queue.head
            self._refuse_unexplained([entry], {})
            raise Difference(f"shard {self._shard} has no record {position}, and decisions are stored for it")

    def _refuse_unexplained(self, published: list[Entry], rows: dict[bytes, int]) -> list[bytes]:
        """The published lines, all of which are among `rows`."""
        every = []
        for entry in published:
            lines = entry.data.splitlines(keepends=True)
            for line in lines:
                if line not in rows:
                    raise Difference(self._describe_unexplained(line, entry.label, rows))
            every += lines
        return every

    def _describe_unexplained(self, line: bytes, where: str, expected: Iterable[bytes]) -> str:
        found = f"a published decision ({quoted(where)[1:-1]}) is {self._quoted(line)}"
        id_ = _ID.match(line)
        for other in expected:
            if id_ and other.startswith(id_[0]):
                return f"{found}, and the log gives {self._quoted(other)}"
        return f"{found}, and no exposure in the log accounts for it"

    def _quoted(self, line: bytes) -> str:
        return quoted(self._forgotten.left_out_of(line).rstrip())


class LoggedTallies(msgspec.Struct, array_like=True):
    at: int  # in the tally log
    behind: bool  # its shard had come this far before, so learn takes it for a repeat
    record: Tallies


class TallyCheck:
    def __init__(
        self, logged: Iterable[tuple[int, LoggedTallies]], acknowledged: int, counts: Compared
    ) -> None:
        self._queue, self._acknowledged, self._counts = Queue(logged), acknowledged, counts

    def compare(self, position: int, records: list[Tallies]) -> None:
        published = self._queue.take_through(position)
        parts: set[int] = set()
        for logged in published:
            record = logged.record
            if record.position != position or not 0 <= record.part < len(records):
                raise _added(logged)
            if record != records[record.part]:
                raise Difference(
                    f"record {logged.at} of the tally log, {_name(record)}, "
                    + _describe_change(record, records[record.part])
                )
            if logged.behind and record.part not in parts:
                raise Difference(f"{_name(record)} is out of order in the tally log, so it was never counted")
            parts.add(record.part)
        self._counts.matched += len(parts)
        self._counts.repeats += len(published) - len(parts)
        for record in records:
            if record.part in parts:
                continue
            if position < self._acknowledged or self._queue.head or record.part < max(parts, default=0):
                raise Difference(f"{_name(record)} is missing from the tally log")
            self._counts.await_publication(_name(record))

    def finish(self) -> None:
        if self._queue.head:
            raise _added(self._queue.head[1])


def _name(record: Tallies) -> str:
    part = f" (part {record.part})" if record.part else ""
    return f"the tally of record {record.position} of shard {record.shard}{part}"


def _added(logged: LoggedTallies) -> Difference:
    return Difference(
        f"record {logged.at} of the tally log claims to be {_name(logged.record)}, and the log gives none"
    )


def _describe_change(published: Tallies, recomputed: Tallies) -> str:
    for found, wanted in zip(published.tallies, recomputed.tallies, strict=False):
        if found != wanted:
            return f"has {_describe_tally(found, wanted)}, and the log gives {_describe_tally(wanted, found)}"
    if len(published.tallies) != len(recomputed.tallies):
        return f"has {len(published.tallies)} parts of epochs, and the log gives {len(recomputed.tallies)}"
    for seen, made in zip(published.sightings, recomputed.sightings, strict=False):
        if seen != made:
            return (
                f"has {_describe_sightings(seen, made)}, and the log gives {_describe_sightings(made, seen)}"
            )
    if len(published.sightings) != len(recomputed.sightings):
        return (
            f"has {len(published.sightings)} sets of sightings, and the log gives {len(recomputed.sightings)}"
        )
    field = next(f for f in Tallies.__struct_fields__ if getattr(published, f) != getattr(recomputed, f))
    return (
        f"has {field} {quoted(getattr(published, field))}, "
        f"and the log gives {quoted(getattr(recomputed, field))}"
    )


def _describe_sightings(seen: Sightings, other: Sightings) -> str:
    name, size = f"in the sightings of {quoted(seen.experiment)}", len(seen.packed_rows)
    if size != len(other.packed_rows) or size % SIGHTING_ROW.itemsize:
        return f"{size} bytes {name}"
    for row in np.flatnonzero(seen.rows != other.rows)[:1]:
        return f"{quoted(seen.rows[row].tolist())} ({', '.join(SIGHTING_ROW.names or ())}) {name}"
    return f"unmatched {quoted(seen.unmatched)} and similar names {quoted(seen.similar_names)} {name}"


def _describe_tally(tally: Tally, other: Tally) -> str:
    name = f"epoch {tally.epoch} of {quoted(tally.experiment)}"
    if (tally.tickets, len(tally.packed_cells)) == (other.tickets, len(other.packed_cells)):
        for arm in np.flatnonzero((cells_of(tally) != cells_of(other)).any(axis=1))[:1]:
            return f"{quoted(cells_of(tally)[arm].tolist())} (entered, closed, sums) in arm {arm} of {name}"
    if (tally.metrics, tally.drawn_ms) != (other.metrics, other.drawn_ms):
        return f"metrics {quoted(tally.metrics)} of units drawn from {tally.drawn_ms} ms in {name}"
    if tally.detail != other.detail:
        return f"{_describe_detail(tally.detail, other.detail)} in {name}"
    return f"{len(tally.packed_cells)} bytes of counts with tickets {quoted(tally.tickets)} in {name}"


def _describe_detail(detail: Detail | None, other: Detail | None) -> str:
    if not (detail and other):
        return f"{'' if detail else 'no '}sums for segments, covariates or ratios"
    layout = (
        f"segments {quoted(list(detail.segments))}, {detail.arms} arms and metrics {quoted(detail.metrics)}"
    )
    if (detail.segments, detail.arms, detail.metrics) != (other.segments, other.arms, other.metrics):
        return layout
    if detail.extras.keys() != other.extras.keys():
        return f"the sums {quoted(sorted(detail.extras))}"
    arrays = [
        ("entered, closed, sums", "<i8", detail.packed_cells, other.packed_cells),
        ("tickets", "<u4", detail.packed_tickets, other.packed_tickets),
        ("sums over propensities", "<f8", detail.packed_inverse, other.packed_inverse),
        *((f"the sums {quoted(key)}", "<f8", own, other.extras[key]) for key, own in detail.extras.items()),
    ]
    what, dtype, own, others = next(each for each in arrays if each[2] != each[3])
    if len(own) != len(others):
        return f"{len(own)} bytes of {what}"
    size = len(own) // len(detail.segments)
    place = int(np.argmax(np.frombuffer(own, np.uint8) != np.frombuffer(others, np.uint8))) // size
    numbers = np.frombuffer(own[place * size :][:size], dtype).tolist()
    return f"{quoted(numbers)} ({what}) for segment {detail.segments[place]}"
