"""Runs learn, on the worker that owns the tally log."""

import asyncio
import time

from stream_app.engine import pacing
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.log.savepoints import prefix_of, rows_of_parts
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.loop import Context, Loop
from stream_app.runtime.kafka.policies import Policies
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.connection import BULK_BYTES, Connection, connect

IDLE_WAIT_MS = 2_000
# Longer than a change of leader takes, since decisions do not wait for learn.
STALL_S = 30.0


class LearnLoop(Loop):
    def __init__(self, context: Context, policies: Policies) -> None:
        super().__init__(context)
        self._policies = policies
        self._next_tick_s = self._stepped_at_s = 0.0

    @property
    def is_stalled(self) -> bool:
        """Even when idle it takes a step for each fetch."""
        return self._task is not None and time.monotonic() - self._stepped_at_s > STALL_S

    def start(self) -> None:
        self._stepped_at_s = time.monotonic()
        super().start()

    async def run(self) -> None:
        context, topics = self.context, self.topics
        await self._policies.catch_up()
        table = self._policies.table
        stage = LearnStage(context.shards, table)
        if table.savepoint and stage.position <= (saved := table.savepoint.position):
            parts = await asyncio.to_thread(_saved_parts, context.settings, saved)
            table.raise_to(rows_of_parts(parts))
            stage = LearnStage(context.shards, table, saved)
        async with connect(context.settings, [topics.tallies, topics.shards, topics.policies]) as connection:
            while True:
                await self._step(connection, stage)

    async def _step(self, connection: Connection, stage: LearnStage) -> None:
        partition = self.topics.tallies, 0
        until_tick_ms = max(1, int((self._next_tick_s - time.monotonic()) * 1000))
        wait_ms = until_tick_ms if stage.needs_tick else IDLE_WAIT_MS
        for part in await connection.fetch({partition: stage.position}, wait_ms, BULK_BYTES, BULK_BYTES):
            async with self.busy:
                now_s, started_s = time.monotonic(), time.thread_time()
                records = [(record.offset, record.value or b"") for record in part.opened.records()]
                writes = stage.step(records, wall_ms() if now_s >= self._next_tick_s else None)
                if any(each.policy_rows or each.tally_records for each in writes.rounds):
                    self._next_tick_s = now_s + pacing.tick_interval_s(time.thread_time() - started_s)
                await self.carrier.carry_out(connection, writes)
            self._stepped_at_s = time.monotonic()
            self.context.health.lag[partition] = max(0, part.end_offset - stage.position)


def _saved_parts(settings: KafkaSettings, position: int) -> dict[bytes, bytes]:
    with KafkaDeployment(settings, check_topics=False) as deployment:
        return deployment.snapshot_parts(0, prefix_of(position))
