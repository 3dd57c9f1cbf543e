"""The three stages in one thread. Each call is one transaction: its input and all that follows from it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.learn import commands
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Command, InputTopic, ShardRecord, Tick, Watermark, read_tally_record
from stream_app.engine.log.rows import PolicyTable
from stream_app.engine.route.blocks import Origins, route_exposures, route_outcomes
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.errors import FormatError
from stream_app.model.events import refuse_any
from stream_app.runtime.embedded.store import Store

log = logging.getLogger(__name__)

# Every event comes through this one process, so the clock alone is the watermark.
CLOCK_SOURCE = "clock"


class StoredDecisions(msgspec.Struct, array_like=True):
    """The decisions of the block at the same position of the shard log, as JSON lines."""

    lines: bytes


class Pipeline:
    def __init__(self, store: Store) -> None:
        store.lock()
        self.store = store
        self._sound = False
        with self._transaction():
            self._run_learn()

    @property
    def watermarks_ms(self) -> list[int]:
        return [durable.shard.header.sources.watermark_ms for durable in self._shards]

    def assign(self, exposures: Sequence[bytes], now_ms: int, stamp_ms: int | None = None) -> list[bytes]:
        """Each exposure's decision, as JSON. `stamp_ms`, or else `now_ms`, stands in for a missing `ts`."""
        decisions = [b""] * len(exposures)
        with self._transaction():
            decoded = decode_exposures(exposures, self.table.experiments)
            if not decoded.problems:
                for routed in route_exposures(
                    decoded, Origins.direct(len(exposures), now_ms, stamp_ms), len(self._shards)
                ):
                    lines = self._append(routed.shard, routed.block).splitlines()
                    for place, line in zip(routed.picked.tolist(), lines, strict=True):
                        decisions[place] = line
        refuse_any(decoded.problems)
        return decisions

    def record(self, outcomes: Sequence[bytes], now_ms: int, stamp_ms: int | None = None) -> None:
        decoded = decode_outcomes(outcomes)
        refuse_any(decoded.problems)
        with self._transaction():
            for routed in route_outcomes(
                decoded, Origins.direct(len(outcomes), now_ms, stamp_ms), len(self._shards)
            ):
                self._append(routed.shard, routed.block)

    def advance(self, now_ms: int) -> None:
        """Close the windows that are due, and learn from them."""
        watermark = Watermark(now_ms, [InputTopic(CLOCK_SOURCE, 1, {0: now_ms})])
        with self._transaction():
            for shard in range(len(self._shards)):
                self._append(shard, watermark)
            self._run_learn()
            if self._learn.needs_tick:
                self.store.append_to_tally_log(pack(Tick(now_ms)))
                self._run_learn()
            for durable in self._shards:
                if durable.snapshot_is_due():
                    snapshot = durable.snapshot()
                    self.store.put_snapshot(durable.number, snapshot)
                    durable.stored(snapshot)

    def execute(self, command: Command) -> None:
        self.catch_up()
        commands.check(command, self.table.experiments)
        with self._transaction():
            self.store.append_to_tally_log(pack(command))
            self._run_learn()

    def catch_up(self) -> None:
        """Take in commands that other processes logged."""
        with self.store.transaction(write=False):
            behind = self.store.end("tally") > self._learn.position
        if behind or not self._sound:
            with self._transaction():
                self._run_learn()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        # If the commit fails, memory is ahead of the store, and the next call starts from the store.
        was_sound, self._sound = self._sound, False
        self._learned_rows: dict[str, bytes] = {}
        with self.store.transaction():
            if not was_sound:
                self._load()
            yield
        self._sound = True
        for key, data in self._learned_rows.items():
            self.table.offer(key, data)

    def _load(self) -> None:
        rows = self.store.policy_rows()
        self.table, self._learn = PolicyTable(rows), Learn(PolicyTable(rows))
        self._shards: list[DurableShard] = []
        for number in range(self.store.shards):
            durable = DurableShard(number, self.store.snapshot_parts(number))
            for reason in durable.skipped:
                log.warning("%s; replaying the log instead", reason)
            for position, data in self.store.read("shard", number, durable.position):
                durable.apply(position, data, silent=True)
            self._shards.append(durable)
        self._check_ends()

    def _check_ends(self) -> None:
        """A log that is shorter than its readers remember would have its next records taken for repeats."""
        store, checkpoint = self.store, self.table.checkpoint
        ends = [store.end("shard", number) for number in range(store.shards)]
        if store.end("shard", store.shards) or (self.table.experiments and not all(ends)):
            raise FormatError(f"{store.path} is damaged: it does not hold the logs of {store.shards} shards")
        if (
            store.end("tally") <= checkpoint.position
            or any(ends[number] <= position for number, (position, _) in checkpoint.marks.items())
            or ends != [durable.position for durable in self._shards]
        ):
            raise FormatError(f"{store.path} is damaged: records were removed from the end of a log")

    def _append(self, shard: int, record: ShardRecord) -> bytes:
        """Log a record and its output, and return its decisions."""
        position, data = self._shards[shard].position, pack(record)
        self.store.put("shard", shard, position, data)
        _, output = self._shards[shard].apply(position, data)
        for tallies in output.tallies:
            self.store.append_to_tally_log(pack(tallies))
        if output.decisions is None:
            return b""
        lines = output.decisions.lines.tobytes()
        self.store.put("decisions", shard, position, pack(StoredDecisions(lines)))
        return lines

    def _run_learn(self) -> None:
        while records := list(self.store.read("tally", start=self._learn.position)):
            for position, data in records:
                learned = self._learn.apply(position, read_tally_record(data, position))
                for epochs in learned.epochs:
                    for shard in range(len(self._shards)):
                        self._append(shard, epochs)
                self.store.put_policy_rows(learned.rows)
                self._learned_rows |= learned.rows
