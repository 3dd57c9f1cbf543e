"""The learn stage: records of the tally log in; epochs, then rows of the policy table, then a tick out."""

from collections import defaultdict
from collections.abc import Iterable

from stream_app.engine.learn.learning import Learn
from stream_app.engine.learn.publishing import Budget, Publisher
from stream_app.engine.learn.slices import Sliced, at_once
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Tick, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY, RESTART_KEY, pack_row
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.writes import Round, Writes
from stream_app.model.published import POLICY_PREFIX, RECEIPT_PREFIX, LivePolicy


class LearnStage:
    def __init__(
        self, shards: int, table: PolicyTable, saved_through: int = -1, budget: Budget | None = None
    ) -> None:
        """Starts from the table as it is now. The table goes on following what this writes.

        With no `budget`, every row is published as soon as it changes.
        """
        self._shards, self._table, self._learn = shards, table, Learn(table, saved_through)
        self._publisher = Publisher(table, budget) if budget else None
        self._in_shards_through = table.checkpoint.position  # a checkpoint is written after its epochs
        # Live policies that an older release never wrote, or that compaction has left a zombie's of.
        self._unpublished = {
            POLICY_PREFIX + name: pack_row(row.live_policy())
            for name, row in table.stored_experiments().items()
            if not (
                isinstance(live := table.rows.get(POLICY_PREFIX + name), LivePolicy)
                and live.epoch >= row.epoch
            )
        }

    @property
    def position(self) -> int:
        """Of the next record."""
        return self._learn.position

    @property
    def needs_tick(self) -> bool:
        return self._learn.needs_tick or self._learn.has_own_commands

    @property
    def is_holding_rows(self) -> bool:
        return self._publisher is not None and self._publisher.is_holding_rows

    @property
    def prompt_bytes(self) -> int:
        """Of the rows in the last step that no budget can hold back. Only fewer ticks make them fewer."""
        return self._publisher.prompt_bytes if self._publisher else 0

    def step(self, records: Iterable[tuple[int, bytes]], tick_at_ms: int | None = None) -> Writes:
        """Given a time, it gives its own commands, and asks for a tick if it holds tallies."""
        return at_once(self.stepping(records, tick_at_ms))

    def stepping(self, records: Iterable[tuple[int, bytes]], tick_at_ms: int | None) -> Sliced[Writes]:
        table, shard_records = self._table, defaultdict[int, list[bytes]](list)
        repairs = self._unpublished | {key: pack_row(table.rows[key]) for key in sorted(table.overwritten)}
        self._unpublished, table.overwritten = {}, set()
        rows: dict[str, bytes] = {}
        is_saved = False
        for position, data in records:
            learned = yield from self._learn.applying(position, read_tally_record(data, position))
            rows |= learned.rows
            is_saved |= learned.barrier is not None
            if position <= self._in_shards_through:
                continue
            to_all = [pack(each) for each in (*learned.epochs, learned.barrier) if each]
            for shard in range(self._shards) if to_all else ():
                shard_records[shard] += to_all
            for shard, erasure in learned.erasures.items():
                shard_records[shard].append(pack(erasure))
        asked: list[Tick] = [] if tick_at_ms is None else [*self._learn.own_commands(tick_at_ms)]
        if tick_at_ms is not None and (self._learn.needs_tick or self._learn.wake_ms <= tick_at_ms):
            asked.append(Tick(tick_at_ms))
        if self._publisher:
            self._publisher.take(rows)
            rows = self._publisher.release(tick_at_ms, everything=is_saved)
        ordered, ticks = _in_order(repairs | rows), list(map(pack, asked))
        return Writes([Round(shard_records=shard_records), Round(policy_rows=ordered, tally_records=ticks)])

    def flush(self) -> Writes:
        """Every row that it holds, so that the next learn has nothing to remake."""
        rows = self._publisher.release(None, everything=True) if self._publisher else {}
        return Writes([Round(policy_rows=_in_order(rows))])


def _in_order(rows: dict[str, bytes]) -> list[tuple[str, bytes]]:
    """A receipt comes before any row that its command changed, and a checkpoint after all that it lists."""
    return sorted(
        rows.items(),
        key=lambda row: (
            not row[0].startswith(RECEIPT_PREFIX),
            row[0] == CHECKPOINT_KEY,
            row[0] == RESTART_KEY,
        ),
    )
