"""Runs learn, on the worker that owns the tally log. Its state is a Faust table."""

import asyncio
import time
from collections.abc import MutableMapping

from stream_app.engine.learn.learning import Learn, Learned
from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Tick, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY, PolicyTable
from stream_app.runtime import pacing
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka.catalog import Catalog
from stream_app.runtime.kafka.stage import Context, Stage
from stream_app.runtime.kafka.wire.batches import batches_of, batches_of_values
from stream_app.runtime.kafka.wire.connection import BULK_BYTES, Connection, connect

IDLE_WAIT_MS = 2_000
RECOVERY_TIMEOUT_S = 3.0


class LearnStage(Stage):
    def __init__(self, context: Context, catalog: Catalog, rows: MutableMapping[bytes, bytes]) -> None:
        """`rows` is the Faust table's store. Faust fills it from the changelog after each rebalance."""
        super().__init__(context)
        self.table_recovered = asyncio.Event()
        self._catalog, self._rows = catalog, rows
        self._next_tick_s = 0.0

    async def run(self) -> None:
        topics = self.topics
        await self._await_table()
        learn = Learn(PolicyTable({key.decode(): data for key, data in self._rows.items()}))
        async with connect(
            self.context.settings, [topics.tallies, topics.shards, topics.policies]
        ) as connection:
            while True:
                await self._step(connection, learn)

    async def _await_table(self) -> None:
        """Faust's recovery can be slow, or stuck behind a silent broker. This worker has the rows anyway."""
        try:
            await asyncio.wait_for(self.table_recovered.wait(), RECOVERY_TIMEOUT_S)
        except TimeoutError:
            await self._catalog.reach_end()
            table = self._catalog.table
            self._rows.update(
                {key.encode(): table.packed_row(key) for key in [*table.experiments, CHECKPOINT_KEY]}
            )

    async def _step(self, connection: Connection, learn: Learn) -> None:
        partition = self.topics.tallies, 0
        until_tick_ms = max(1, int((self._next_tick_s - time.monotonic()) * 1000))
        wait_ms = until_tick_ms if learn.needs_tick else IDLE_WAIT_MS
        for part in await connection.fetch({partition: learn.position}, wait_ms, BULK_BYTES, BULK_BYTES):
            async with self.busy:
                started_s, learned = time.thread_time(), Learned()
                for raw in part.opened.records:
                    learned.extend(learn.apply(raw.offset, read_tally_record(raw.value, raw.offset)))
                if learned.rows:
                    self._next_tick_s = time.monotonic() + pacing.tick_interval_s(
                        time.thread_time() - started_s
                    )
                await self._publish(connection, learned)
            self.context.health.lag[partition] = max(0, part.end_offset - learn.position)
            if learn.needs_tick and time.monotonic() >= self._next_tick_s:
                self._next_tick_s = time.monotonic() + pacing.MIN_TICK_S
                await connection.write({partition: batches_of_values([pack(Tick(wall_ms()))])})

    async def _publish(self, connection: Connection, learned: Learned) -> None:
        epochs = batches_of_values(map(pack, learned.epochs))
        await connection.write({(self.topics.shards, shard): epochs for shard in range(self.context.shards)})
        rows = {key.encode(): self._catalog.table.packed_row(key) for key in self._catalog.overwritten}
        self._catalog.overwritten.clear()
        rows |= {key.encode(): data for key, data in learned.rows.items()}
        # Faust's own producer only logs a failed send, so the changelog is written here and awaited.
        await connection.write({(self.topics.policies, 0): batches_of((*row, []) for row in rows.items())})
        self._rows.update(rows)
