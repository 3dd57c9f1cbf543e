"""Runs learn, on the worker that owns the tally log."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from stream_app.engine import pacing
from stream_app.engine.learn.publishing import Budget
from stream_app.engine.learn.slices import Sliced
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.log.savepoints import prefix_of, rows_of_parts
from stream_app.engine.writes import Writes
from stream_app.errors import UnavailableError
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.loop import Context, Loop
from stream_app.runtime.kafka.policies import Policies
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.connection import BULK_BYTES, Connection, connect

IDLE_WAIT_MS = 2_000
HOLDING_WAIT_MS = 500
# Longer than a change of leader takes, since until then decisions do not wait for learn.
STALL_S = 30.0
FLUSH_TIMEOUT_S = 2.0
# One fetch may hold minutes of ticks, as after a crash. Decisions get their turn between steps of it.
STEP_S = 0.1
BEHIND_RECORDS = 1_000
# A tick of 50 experiments with segments takes a quarter of a second, which no decision should wait for.
TURN_S = 0.003
# Ticks are spaced so that the rows which each one writes at once leave most of the budget to the others.
PROMPT_BYTES_A_SECOND = 2_500
# Unlike an embedded worker's, these ticks carry no watermark, so costly ones can be rarer.
MAX_COSTLY_TICK_S = 5.0


def tick_interval_s(last_cost_s: float, prompt_bytes: int) -> float:
    by_bytes_s = min(prompt_bytes / PROMPT_BYTES_A_SECOND, pacing.MAX_TICK_S)
    return max(pacing.tick_interval_s(last_cost_s, MAX_COSTLY_TICK_S), by_bytes_s)


class LearnLoop(Loop):
    def __init__(self, context: Context, policies: Policies) -> None:
        super().__init__(context)
        self._policies = policies
        self._next_tick_s = self._stepped_at_s = 0.0
        self._acknowledged: LearnStage | None = None  # the stage, while all that it wrote is acknowledged

    @property
    def is_stalled(self) -> bool:
        """Even when idle it takes a step for each fetch."""
        return self._task is not None and time.monotonic() - self._stepped_at_s > STALL_S

    def start(self) -> None:
        self._stepped_at_s = time.monotonic()
        super().start()

    async def stop(self) -> None:
        """Publishes the rows that wait. If it cannot, the next learn remakes them."""
        await super().stop()
        stage, self._acknowledged = self._acknowledged, None
        if stage and stage.is_holding_rows:
            with suppress(TimeoutError, UnavailableError):
                async with (
                    asyncio.timeout(FLUSH_TIMEOUT_S),
                    connect(self.context.settings, [self.topics.policies]) as connection,
                ):
                    await self.carrier.carry_out(connection, stage.flush())

    async def run(self) -> None:
        context, topics = self.context, self.topics
        await self._policies.catch_up()
        table, saved = self._policies.table, -1
        if table.savepoint and table.is_behind(table.savepoint):
            saved = table.savepoint.position
            parts = await asyncio.to_thread(_saved_parts, context.settings, saved)
            table.raise_to(rows_of_parts(parts))
        stage = LearnStage(context.shards, table, saved, Budget())
        async with connect(context.settings, [topics.tallies, topics.shards, topics.policies]) as connection:
            while True:
                await self._step(connection, stage)

    async def _step(self, connection: Connection, stage: LearnStage) -> None:
        partition = self.topics.tallies, 0
        until_tick_ms = max(1, int((self._next_tick_s - time.monotonic()) * 1000))
        idle_wait_ms = HOLDING_WAIT_MS if stage.is_holding_rows else IDLE_WAIT_MS
        wait_ms = until_tick_ms if stage.needs_tick else idle_wait_ms
        for part in await connection.fetch({partition: stage.position}, wait_ms, BULK_BYTES, BULK_BYTES):
            records = deque((record.offset, record.value or b"") for record in part.opened.records())
            await self._take(connection, stage, records)
            while records:
                await asyncio.sleep(0)
                await self._take(connection, stage, records)
            self.context.health.lag[partition] = max(0, part.end_offset - stage.position)

    async def _take(
        self, connection: Connection, stage: LearnStage, records: deque[tuple[int, bytes]]
    ) -> None:
        async with self.busy:
            now_s, started_s = time.monotonic(), time.thread_time()
            self._acknowledged = None
            tick_at_ms = wall_ms() if now_s >= self._next_tick_s else None
            work = stage.stepping(_until(started_s + STEP_S, records), tick_at_ms)
            writes, cost_s = await self._in_turns(work, is_behind=len(records) > BEHIND_RECORDS)
            if stage.prompt_bytes or any(each.tally_records for each in writes.rounds):
                self._next_tick_s = now_s + tick_interval_s(cost_s, stage.prompt_bytes)
            await self.carrier.carry_out(connection, writes)
            self._acknowledged = stage
        self._stepped_at_s = time.monotonic()

    async def _in_turns(self, work: Sliced[Writes], *, is_behind: bool) -> tuple[Writes, float]:
        """Its result and its CPU time. Unless it has to catch up, it rests for as long as it works."""
        cost_s, started_s = 0.0, time.thread_time()
        try:
            while True:
                next(work)
                if (turn_s := time.thread_time() - started_s) >= TURN_S and not is_behind:
                    self._stepped_at_s = time.monotonic()
                    await asyncio.sleep(turn_s)
                    cost_s, started_s = cost_s + turn_s, time.thread_time()
        except StopIteration as end:
            return end.value, cost_s + time.thread_time() - started_s


def _until(cpu_time_s: float, records: deque[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    while records and time.thread_time() < cpu_time_s:
        yield records.popleft()


def _saved_parts(settings: KafkaSettings, position: int) -> dict[bytes, bytes]:
    with KafkaDeployment(settings, check_topics=False) as deployment:
        return deployment.snapshot_parts(0, prefix_of(position))
