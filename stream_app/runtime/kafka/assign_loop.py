"""Runs assign on this worker's shards."""

import asyncio
import logging

from stream_app.engine.assign.stage import AssignStage
from stream_app.engine.writes import Writes
from stream_app.errors import FormatError
from stream_app.runtime.kafka import bookmarks
from stream_app.runtime.kafka.loop import Context, Loop, until_one_ends, wait_at_most
from stream_app.runtime.kafka.topics import LEDGER_PREFIX
from stream_app.runtime.kafka.wire.connection import LONG_WAIT_MS, Connection, connect

log = logging.getLogger(__name__)

FETCH_BYTES = 16 * 1024 * 1024
PARTITION_BYTES = 1024 * 1024
# How often a worker that is alone looks for records that it did not write itself.
ALONE_FETCH_INTERVAL_S = 0.25
FULL_PAUSE_S = 0.005


class AssignLoop(Loop):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.numbers: list[int] = []
        self.is_alone = False
        self._stage = AssignStage()  # it keeps the shards that stay here through a rebalance
        self.published = self._stage.published
        self._has_work, self._has_snapshot, self._has_gap = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._snapshot: Writes | None = None  # the one that is being stored

    def hand_over(self, shard: int, position: int, records: list[bytes]) -> None:
        """Records that this worker wrote go on from memory, if nothing unread is before them."""
        stage = self._stage
        if stage.has_room:
            for at, data in enumerate(records, position):
                stage.offer(shard, at, data)
        if stage.has_work:
            self._has_work.set()
        if stage.positions.get(shard, position + 1) <= position:
            self._has_gap.set()

    async def run(self) -> None:
        settings, topics = self.context.settings, self.topics
        async with (
            connect(
                settings, [topics.shards, topics.decisions, topics.tallies, topics.replies]
            ) as connection,
            connect(settings, [topics.snapshots]) as snapshots,
        ):
            await self._recover(snapshots)
            if not self.carrier.clock.is_set:
                await self.carrier.carry_out(connection, self._stage.ask_the_time())
            await until_one_ends(
                self._store_snapshots(snapshots), self._read(connection), self._step(connection)
            )

    async def _recover(self, connection: Connection) -> None:
        admin, topics = self.context.admin, self.topics
        committed = await asyncio.to_thread(admin.committed) | self.carrier.finished
        commits = {number: committed.get((topics.shards, number), (0, "")) for number in self.numbers}
        published = {n: at if id_ == self.carrier.shard_log_id else 0 for n, (at, id_) in commits.items()}
        missing = [(topics.snapshots, number) for number in self._stage.resume(published)]
        for partition, offsets in (await asyncio.to_thread(admin.offset_ranges, missing)).items():
            number, stored = partition[1], dict[bytes | None, bytes | None]()
            async for opened in connection.follow(partition, offsets):
                stored |= {record.key: record.value for record in opened.records()}
            parts = {
                key: data
                for key, data in stored.items()
                if key and data and not key.startswith((bookmarks.KEY_PREFIX, LEDGER_PREFIX))
            }
            for reason in self._stage.load(number, parts):
                log.warning("%s; replaying the log instead", reason)
            log.info("shard %d starts at record %d", number, self._stage.positions[number])

    async def _read(self, connection: Connection) -> None:
        stage, lag = self._stage, self.context.health.lag
        while True:
            positions = {(self.topics.shards, number): at for number, at in stage.positions.items()}
            fetched = await connection.fetch(positions, LONG_WAIT_MS, FETCH_BYTES, PARTITION_BYTES)
            for part in fetched:
                number = part.partition[1]
                if part.opened.next_offset > stage.positions[number]:
                    for record in part.opened.records():
                        stage.offer(number, record.offset, record.value or b"")
                    self._has_work.set()
                if part.opened.next_offset > stage.positions[number]:
                    raise FormatError(f"record {stage.positions[number]} of shard {number} was removed")
                lag[part.partition] = max(0, part.end_offset - stage.positions[number])
            if self.is_alone and not any(lag[part.partition] for part in fetched):
                await wait_at_most(self._has_gap, ALONE_FETCH_INTERVAL_S)
            while not stage.has_room:
                await asyncio.sleep(FULL_PAUSE_S)

    async def _step(self, connection: Connection) -> None:
        stage, health = self._stage, self.context.health
        while True:
            self.ready, health.watermarks_ms = stage.has_recovered, stage.watermarks_ms()
            if not stage.has_work:
                await self._has_work.wait()
            async with self.busy:
                self._has_work.clear()
                writes = stage.step(self.carrier.clock.now_ms())
                await self.carrier.carry_out(connection, writes)
            now_ms = self.carrier.clock.now_ms()
            for decisions in (each for blocks in writes.rounds[-1].decisions.values() for each in blocks):
                health.decision_latency.observe(
                    max(0, now_ms - int(decisions.block.rows["arrival"][0])) / 1000
                )
            if self._snapshot is None and (snapshot := stage.snapshot()):
                self._snapshot = snapshot
                self._has_snapshot.set()

    async def _store_snapshots(self, connection: Connection) -> None:
        """On a connection of its own, so that no decision waits for a snapshot."""
        while True:
            self._snapshot = None
            self._has_snapshot.clear()
            await self._has_snapshot.wait()
            assert self._snapshot
            await self.carrier.carry_out(connection, self._snapshot)
