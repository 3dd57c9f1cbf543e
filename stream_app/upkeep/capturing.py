"""Brings stored rows and snapshots to the end of the logs, as workers that started now would."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from stream_app.audit.findings import unbroken
from stream_app.audit.logs import Logs
from stream_app.audit.starting import first_rows, first_state
from stream_app.engine.assign.shard import Shard
from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.records import (
    Exposures,
    ShardRecord,
    Tallies,
    read_shard_record,
    read_tally_record,
)
from stream_app.engine.log.rows import pack_row
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError


class Capture:
    """The table and the snapshots must have been read before the logs' extent was measured.

    Rows are written after their epochs, and snapshots after their tallies, so the extent has all of those.
    """

    def __init__(self, table: PolicyTable, logs: Logs) -> None:
        self.table = PolicyTable({key: pack_row(row) for key, row in table.rows.items()})
        self.uncounted: list[Tallies] = []  # by the table, which is as of the last tick
        self.unconfirmed_decisions = 0
        self.logs = logs
        # What learn has made and a shard may lack. A shard passes over what it has had.
        self._for_all: list[ShardRecord] = []
        self._for_one: dict[int, list[ShardRecord]] = defaultdict(list)
        after_last_tick = self._run_learn()
        self._taken_through = dict(self.table.checkpoint.counted_through)
        self._take(after_last_tick)

    def shard(self, number: int, snapshot: Mapping[bytes, bytes]) -> Shard:
        """Ask for each once. It adds to `uncounted`."""
        shard = DurableShard(number, snapshot).shard
        del snapshot
        if shard.header.position < self.logs.extent.shard_positions(number).start:
            shard = Shard(*first_state(self.logs, number))
        for record in self._records_after(shard):
            self._take(shard.apply(shard.header.position, record, silent=True).tallies)
        return shard

    def _run_learn(self) -> list[Tallies]:
        table, extent = self.table, self.logs.extent
        in_shards_through = table.checkpoint.position
        if extent.savepoint and table.is_behind(extent.savepoint):
            table.raise_to(first_rows(self.logs))
        learn = Learn(table, extent.tally_positions.start - 1)
        if in_shards_through >= extent.tally_end:
            raise FormatError("records were removed from the end of the tally log")
        since_tick: list[Tallies] = []
        entries = self.logs.read_from("tally", 0, learn.position)
        for entry in unbroken(entries, range(learn.position, extent.tally_end), "the tally log"):
            record = read_tally_record(entry.data, entry.position)
            learned = learn.apply(entry.position, record)
            if isinstance(record, Tallies):
                since_tick.append(record)
                continue
            since_tick = []
            for key, row in learned.rows.items():
                table.offer(key, row)
            if entry.position > in_shards_through:
                self._for_all += learned.epochs
                for number, erasure in learned.erasures.items():
                    self._for_one[number].append(erasure)
        return since_tick

    def _records_after(self, shard: Shard) -> Iterator[ShardRecord]:
        number, extent = shard.header.shard, self.logs.extent
        tail = range(shard.header.position, extent.shard_ends[number])
        if max(tail.start - 1, self._taken_through.get(number, (-1, 0))[0]) >= tail.stop:
            raise FormatError(f"records were removed from the end of shard {number}")
        for entry in unbroken(self.logs.read_from("shard", number, tail.start), tail, f"shard {number}"):
            record = read_shard_record(entry.data, number, entry.position)
            if isinstance(record, Exposures) and entry.position >= extent.acknowledged[number]:
                self.unconfirmed_decisions += len(record.rows)
            yield record
        yield from self._for_all
        yield from self._for_one[number]

    def _take(self, records: list[Tallies]) -> None:
        for record in records:
            if (place := (record.position, record.part)) > self._taken_through.get(record.shard, (-1, 0)):
                self._taken_through[record.shard] = place
                self.uncounted.append(record)
