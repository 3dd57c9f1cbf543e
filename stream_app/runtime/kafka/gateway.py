"""Carries HTTP events into the logs, and a shard's decisions back to the worker that was asked."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from stream_app.engine.pacing import MIN_OUTAGE_MS, Pacer
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.columns import exposure_columns
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.direct import BLOCK_NUMBER_BYTES, Request
from stream_app.engine.route.origins import Origins
from stream_app.errors import UnavailableError
from stream_app.model.events import refuse_any
from stream_app.runtime.kafka.loop import Context, Loop, wait_at_most
from stream_app.runtime.kafka.replies import first_row_of
from stream_app.runtime.kafka.wire.batches import batches_of
from stream_app.runtime.kafka.wire.bulk import BY_HTTP
from stream_app.runtime.kafka.wire.connection import ENDLESS, Connection, MissingOffsetError, connect

WRITE_TIMEOUT_S = 5.0
REPLY_TIMEOUT_S = 2.0
# A request's payloads may come to 80 MB, which takes longer.
SLOWEST_BYTES_A_SECOND = 4_000_000


class Gateway(Loop):
    _connection: Connection

    def __init__(self, context: Context, pacer: Pacer, table: PolicyTable) -> None:
        super().__init__(context)
        self._pacer, self._table = pacer, table
        self._worker_id = secrets.token_bytes(8)
        self._numbers = itertools.count()
        self._failing_until_s = 0.0
        self._waiting: dict[bytes, tuple[Request, asyncio.Event]] = {}

    @property
    def takes_events(self) -> bool:
        return self.ready and time.monotonic() >= self._failing_until_s

    async def run(self) -> None:
        topics, partition = self.topics, (self.topics.replies, 0)
        end = (await asyncio.to_thread(self.context.admin.offset_ranges, [partition]))[partition].stop
        async with connect(
            self.context.settings, [topics.replies, topics.shards, topics.outcomes]
        ) as connection:
            self._connection, self.ready = connection, True
            try:
                async for opened in connection.follow(partition, range(end, ENDLESS)):
                    for record in opened.records():
                        self.deliver(record.key or b"", record.value or b"", first_row_of(record))
            except MissingOffsetError as error:  # replies expire, and nobody waits for old ones
                raise UnavailableError(str(error)) from None

    def deliver(self, reply_to: bytes, lines: bytes, first_row: int = 0) -> bool:
        """Whether the reply was meant for this worker."""
        if waiting := self._waiting.get(reply_to[:-BLOCK_NUMBER_BYTES]):
            request, answered = waiting
            request.answer(reply_to, lines, first_row)
            if not request.unanswered:
                answered.set()
        return reply_to.startswith(self._worker_id)

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes | None]:
        origins = Origins.direct(len(exposures), self.carrier.clock.now_ms())
        id_, answered = self._worker_id + next(self._numbers).to_bytes(8), asyncio.Event()
        decoded = decode_exposures(exposures, self._table.experiments)
        refuse_any(decoded.problems)
        columns = exposure_columns(decoded, origins, self.context.shards)
        request = Request(columns, id_, self._pacer, may_lag=True)
        self._waiting[id_] = request, answered
        try:
            async with self._writing() as connection:
                await self.carrier.carry_out(connection, request.writes, retry=False)
            self.context.health.count({("events", "exposure"): len(exposures)})
            if request.unanswered:
                payloads_s = len(exposures) * columns.payload_bytes / SLOWEST_BYTES_A_SECOND
                await wait_at_most(answered, REPLY_TIMEOUT_S + payloads_s)
        finally:
            del self._waiting[id_]
        return request.decisions

    async def record(self, outcomes: Sequence[bytes]) -> None:
        async with self._writing() as connection:
            topic = self.topics.outcomes
            partition = topic, next(self._numbers) % connection.partition_count(topic)
            batches = batches_of(((None, each, BY_HTTP) for each in outcomes), self.carrier.clock.now_ms())
            await connection.write({partition: batches}, retry=False)

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[Connection]:
        """Never retried here: a repeat of an outcome with no id would count twice."""
        if not self.ready:
            raise UnavailableError("the worker is not connected to Kafka; retry shortly")
        try:
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                yield self._connection
            self._failing_until_s = 0.0
        except (UnavailableError, TimeoutError) as error:
            self._failing_until_s = time.monotonic() + MIN_OUTAGE_MS / 1_000
            raise UnavailableError(
                f"Kafka did not acknowledge the events ({str(error) or 'no answer'}); "
                "a retry is safe for exposures, and for outcomes that have an id"
            ) from None
