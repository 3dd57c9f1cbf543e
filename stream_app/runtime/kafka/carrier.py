"""Carries out the stages' writes on Kafka."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from stream_app.engine.log.rows import CHECKPOINT_KEY
from stream_app.engine.writes import Commit, DeadLetter, Partition, Round, Writes
from stream_app.errors import ArmstreamError
from stream_app.runtime.kafka.broker_clock import BrokerClock
from stream_app.runtime.kafka.pinning import pin
from stream_app.runtime.kafka.replies import reply_pieces
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.batches import batches_of, batches_of_values
from stream_app.runtime.kafka.wire.bulk import decision_batches
from stream_app.runtime.kafka.wire.connection import Connection
from stream_app.runtime.kafka.wire.records import Message

Letters = Callable[[list[DeadLetter]], list[Message]]


class Carrier:
    # Told the shard, the position and the records of each batch that is acknowledged.
    hand_over: Callable[[int, int, list[bytes]], None]
    # Told a request's decisions. It says whether that request was made to this worker.
    deliver: Callable[[bytes, bytes], bool]

    def __init__(self, settings: KafkaSettings, shard_log_id: str) -> None:
        self.clock = BrokerClock()
        self.finished: dict[Partition, Commit] = {}  # what may be committed
        self.shard_log_id, self._topics = shard_log_id, settings.topics
        self._pin = pin(settings)

    async def carry_out(
        self, connection: Connection, writes: Writes, letters: Letters | None = None, *, retry: bool = True
    ) -> None:
        topics = self._topics
        for round_ in writes.in_order(self.clock.now_ms):
            if not round_ or not (batches := self._batches(connection, round_, letters)):
                continue
            sent_at_s = time.monotonic()
            acknowledged = await connection.write(batches, retry=retry)
            stamps_ms = []
            for shard, records in round_.shard_records.items():
                remaining = iter(records)
                for batch in acknowledged[topics.shards, shard]:
                    self.hand_over(shard, batch.offset, list(islice(remaining, batch.record_count)))
                stamps_ms.append(batch.timestamp_ms)
            if stamps_ms:
                if min(stamps_ms) < 0:
                    raise ArmstreamError(f"topic {topics.shards} needs message.timestamp.type=LogAppendTime")
                self.clock.observe(min(stamps_ms), sent_at_s)
        writes.on_acknowledged()
        self.finished |= writes.input_commits
        for shard, position in writes.shard_commits.items():
            self.finished[topics.shards, shard] = position, self.shard_log_id

    def _batches(
        self, connection: Connection, round_: Round, letters: Letters | None
    ) -> dict[Partition, list[bytes]]:
        topics = self._topics
        batches: dict[Partition, list[bytes]] = defaultdict(list)
        replies: list[Message] = []
        for shard, records in round_.shard_records.items():
            batches[topics.shards, shard] = batches_of_values(records)
        partitions = connection.partition_count(topics.decisions) if round_.decisions else 0
        for shard, blocks in round_.decisions.items():
            batches[topics.decisions, shard % partitions] += decision_batches(blocks)
            # A caller need not wait for these writes: the block is in the log, so its decisions are settled.
            for each in blocks:
                if each.block.reply_to and not self.deliver(each.block.reply_to, each.lines.tobytes()):
                    replies += reply_pieces(each)
        for shard, parts in round_.snapshot_parts.items():
            batches[topics.snapshots, shard] = batches_of((*part, []) for part in parts)
        single: dict[str, list[Message]] = {
            topics.dead_letters: letters(round_.dead_letters) if letters else [],
            topics.tallies: [(None, record, []) for record in round_.tally_records],
            topics.policies: [
                (key.encode(), row, self._pin if key == CHECKPOINT_KEY else [])
                for key, row in round_.policy_rows
            ],
            topics.replies: replies,
        }
        return batches | {
            (topic, 0): batches_of(messages, compress=topic == topics.policies)
            for topic, messages in single.items()
            if messages
        }
