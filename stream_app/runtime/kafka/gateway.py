"""Carries HTTP events into the logs, and a shard's decisions back to the worker that was asked."""

import asyncio
import itertools
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence

from aiokafka.errors import KafkaError

from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Exposures
from stream_app.engine.route.blocks import Origins, route_exposures
from stream_app.engine.route.decoding import decode_exposures
from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.admin import Partition
from stream_app.runtime.kafka.catalog import Catalog
from stream_app.runtime.kafka.stage import Context, Stage
from stream_app.runtime.kafka.wire.batches import batches_of_values
from stream_app.runtime.kafka.wire.connection import ENDLESS, Connection, MissingOffsetError, connect

WRITE_TIMEOUT_S = 5.0
REPLY_TIMEOUT_S = 2.0


class Gateway(Stage):
    def __init__(self, context: Context, catalog: Catalog) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._connection: Connection | None = None
        self._worker_id = secrets.token_bytes(8)
        self._numbers = itertools.count()
        self._waiting: dict[bytes, asyncio.Future[bytes]] = {}

    @property
    def ready(self) -> bool:
        return self._connection is not None

    async def run(self) -> None:
        topics, partition = self.topics, (self.topics.replies, 0)
        end = (await asyncio.to_thread(self.context.admin.offset_ranges, [partition]))[partition].stop
        async with connect(
            self.context.settings, [topics.replies, topics.shards, topics.outcomes]
        ) as connection:
            self._connection = connection
            try:
                async for records in connection.follow(partition, range(end, ENDLESS)):
                    for record in records:
                        self.deliver(record.key, record.value)
            except MissingOffsetError as error:  # replies expire, and nobody waits for old ones
                raise UnavailableError(str(error)) from None
            finally:
                self._connection = None

    def deliver(self, reply_to: bytes, lines: bytes) -> bool:
        """Whether the reply was meant for this worker."""
        if (future := self._waiting.get(reply_to)) and not future.done():
            future.set_result(lines)
        return reply_to.startswith(self._worker_id)

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes | None]:
        context = self.context
        decoded = decode_exposures(exposures, self._catalog.table.experiments)
        logged: dict[tuple[str, int | None], list[bytes]] = defaultdict(list)
        asked = {}
        for routed in route_exposures(
            decoded, Origins.direct(len(exposures), context.clock.now_ms()), context.shards
        ):
            assert isinstance(routed.block, Exposures)
            reply_to = routed.block.reply_to = self._worker_id + next(self._numbers).to_bytes(8)
            asked[reply_to] = routed.picked.tolist()
            self._waiting[reply_to] = asyncio.get_running_loop().create_future()
            logged[self.topics.shards, routed.shard].append(pack(routed.block))
        try:
            await self._write(logged)
            context.has_news = True
            context.health.events.labels("exposure").inc(len(exposures))
            if asked:
                await asyncio.wait([self._waiting[reply_to] for reply_to in asked], timeout=REPLY_TIMEOUT_S)
        finally:
            replies = {reply_to: self._waiting.pop(reply_to) for reply_to in asked}
        decisions: list[bytes | None] = [None] * len(exposures)
        for reply_to, future in replies.items():
            if future.done():
                for place, line in zip(asked[reply_to], future.result().splitlines(), strict=True):
                    decisions[place] = line
        return decisions

    async def record(self, outcomes: Sequence[bytes]) -> None:
        await self._write({(self.topics.outcomes, None): outcomes})

    async def _write(self, values: Mapping[tuple[str, int | None], Sequence[bytes]]) -> None:
        """Never retried here: a repeat of an outcome with no id would count twice."""
        if (connection := self._connection) is None:
            raise UnavailableError("the worker is not connected to Kafka; retry shortly")
        try:
            batches: dict[Partition, list[bytes]] = {}
            for (topic, number), some in values.items():
                if number is None:
                    number = next(self._numbers) % connection.partition_count(topic)
                batches[topic, number] = batches_of_values(some, self.context.clock.now_ms())
            await asyncio.wait_for(connection.write(batches, retry=False), WRITE_TIMEOUT_S)
        except (KafkaError, TimeoutError) as error:
            raise UnavailableError(
                f"Kafka did not acknowledge the events ({error!r}); a retry is safe for exposures, "
                "and for outcomes that have an id"
            ) from None
