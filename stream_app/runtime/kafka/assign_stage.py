"""Runs assign: reads this worker's shards, and writes decisions, tallies, replies and snapshots."""

import asyncio
import logging
from collections import defaultdict

from stream_app.engine.assign.snapshots import DurableShard, Snapshot
from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Exposures
from stream_app.runtime.kafka.admin import Partition
from stream_app.runtime.kafka.gateway import Gateway
from stream_app.runtime.kafka.stage import Context, Stage
from stream_app.runtime.kafka.wire.batches import Message, batches_of, batches_of_values
from stream_app.runtime.kafka.wire.connection import LONG_WAIT_MS, Connection, Fetched, connect
from stream_app.runtime.kafka.wire.decision_batches import DecisionBatches

log = logging.getLogger(__name__)

FETCH_BYTES = 16 * 1024 * 1024
PARTITION_BYTES = 1024 * 1024


class AssignStage(Stage):
    def __init__(self, context: Context, gateway: Gateway) -> None:
        super().__init__(context)
        self.numbers: list[int] = []
        self.ready = False
        self._gateway = gateway
        self._shards: dict[int, DurableShard] = {}  # kept through a rebalance, if they stay here
        self._published: dict[int, int] = {}  # output before this position is already acknowledged
        self._ahead_of_output = False
        self._framer = DecisionBatches()
        self._snapshotting: asyncio.Task[None] | None = None

    async def run(self) -> None:
        context, topics = self.context, self.topics
        outputs = [topics.decisions, topics.tallies, topics.replies]
        if self._ahead_of_output:
            self._shards, self._ahead_of_output, self._framer = {}, False, DecisionBatches()
        self._shards = {number: shard for number, shard in self._shards.items() if number in self.numbers}
        async with (
            connect(context.settings, [topics.shards, *outputs]) as connection,
            connect(context.settings, [topics.snapshots]) as snapshots,
        ):
            try:
                await self._recover(snapshots)
                while True:
                    self.ready = all(
                        shard.position >= self._published[n] for n, shard in self._shards.items()
                    )
                    positions = {(topics.shards, n): shard.position for n, shard in self._shards.items()}
                    fetched = await connection.fetch(positions, LONG_WAIT_MS, FETCH_BYTES, PARTITION_BYTES)
                    async with self.busy:
                        await self._process(connection, fetched)
                    self._snapshot_if_due(snapshots)
            finally:
                self.ready = False
                if self._snapshotting:
                    self._snapshotting.cancel()
                    self._snapshotting = None

    async def _recover(self, connection: Connection) -> None:
        admin, topics = self.context.admin, self.topics
        self._topic_id = (await asyncio.to_thread(admin.describe, [topics.shards]))[topics.shards].id
        committed = await asyncio.to_thread(admin.committed) | self.context.finished
        for number in self.numbers:
            position, topic_id = committed.get((topics.shards, number), (0, ""))
            self._published[number] = position if topic_id == self._topic_id else 0
        missing = [(topics.snapshots, number) for number in self.numbers if number not in self._shards]
        for partition, offsets in (await asyncio.to_thread(admin.offset_ranges, missing)).items():
            stored = {}
            async for records in connection.follow(partition, offsets):
                for record in records:
                    stored[record.key] = record.value
            shard = DurableShard(
                partition[1], {key: data for key, data in stored.items() if data is not None}
            )
            for reason in shard.skipped:
                log.warning("%s; replaying the log instead", reason)
            log.info("shard %d starts at record %d", shard.number, shard.position)
            self._shards[shard.number] = shard

    async def _process(self, connection: Connection, fetched: list[Fetched]) -> None:
        context, topics = self.context, self.topics
        decision_partitions = connection.partition_count(topics.decisions)
        batches: dict[Partition, list[bytes]] = defaultdict(list)
        tallies: list[bytes] = []
        replies: list[Message] = []
        arrivals_ms = []
        self._ahead_of_output = True
        for part in fetched:
            number = part.partition[1]
            for raw in part.opened.records:
                silent = raw.offset < self._published[number]
                record, output = self._shards[number].apply(raw.offset, raw.value, silent=silent)
                if silent:
                    continue
                tallies += map(pack, output.tallies)
                if output.decisions and isinstance(record, Exposures):
                    self._framer.add(output.decisions)
                    arrivals_ms.append(int(record.rows[0]["arrival"]))
                    if record.reply_to:
                        lines = output.decisions.lines.tobytes()
                        if not self._gateway.deliver(record.reply_to, lines):
                            replies.append((record.reply_to, lines, []))
            batches[topics.decisions, number % decision_partitions] += self._framer.take()
        batches[topics.tallies, 0] = batches_of_values(tallies)
        batches[topics.replies, 0] = batches_of(replies)
        await connection.write(batches)
        self._ahead_of_output = False
        for part in fetched:
            durable = self._shards[part.partition[1]]
            context.finished[part.partition] = (
                max(durable.position, self._published[durable.number]),
                self._topic_id,
            )
            context.health.lag[part.partition] = max(0, part.end_offset - durable.position)
            context.health.watermarks_ms[durable.number] = durable.shard.header.sources.watermark_ms
        now_ms = context.clock.now_ms()
        for arrival_ms in arrivals_ms:
            context.health.decision_latency.observe(max(0, now_ms - arrival_ms) / 1000)

    def _snapshot_if_due(self, connection: Connection) -> None:
        if self._snapshotting:
            if not self._snapshotting.done():
                return
            finished, self._snapshotting = self._snapshotting, None
            finished.result()
        for durable in self._shards.values():
            if durable.snapshot_is_due():
                self._snapshotting = asyncio.create_task(self._store(connection, durable, durable.snapshot()))
                return

    async def _store(self, connection: Connection, durable: DurableShard, snapshot: Snapshot) -> None:
        partition = self.topics.snapshots, durable.number
        while snapshot.chunks:
            await connection.write({partition: batches_of([(*snapshot.chunks.popitem(), [])])})
        removals: list[Message] = [(key, None, []) for key in snapshot.obsolete]
        await connection.write({partition: batches_of([(*snapshot.manifest, []), *removals])})
        durable.stored(snapshot)
