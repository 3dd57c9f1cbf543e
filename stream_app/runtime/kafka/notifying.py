"""Notifications on Kafka: their topic, and their ledger. The worker that runs learn sends them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import msgspec

from stream_app.errors import UnavailableError
from stream_app.model.notification import Notification
from stream_app.runtime.kafka.loop import Context, Loop
from stream_app.runtime.kafka.policies import Policies
from stream_app.runtime.kafka.topics import LEDGER_PREFIX
from stream_app.runtime.kafka.wire.batches import batches_of
from stream_app.runtime.kafka.wire.connection import Connection, connect
from stream_app.runtime.kafka.wire.records import Message
from stream_app.runtime.notify.courier import DeliveryError, Sink
from stream_app.runtime.notify.ledger import Ledger
from stream_app.runtime.notify.notifier import keep_notifying
from stream_app.runtime.notify.webhook import Webhook

log = logging.getLogger(__name__)


class NotifyLoop(Loop):
    def __init__(self, context: Context, policies: Policies, webhook: Webhook | None) -> None:
        super().__init__(context)
        self._policies, self._webhook, self._ledger = policies, webhook, _TopicLedger(context)

    async def run(self) -> None:
        await keep_notifying(self._opening, self._webhook, lambda: self._policies.table, self.context.health)

    @asynccontextmanager
    async def _opening(self) -> AsyncIterator[tuple[Ledger, list[Sink]]]:
        topic = self.topics.notifications
        found = await asyncio.to_thread(self.context.admin.describe, [topic], or_forbidden=True)
        if not found:
            log.warning(
                "topic %s does not exist, or Kafka's ACLs hide it, so it gets no notifications; "
                "allow Create and Write on it, and restart the workers",
                topic,
            )
            if not self._webhook:
                await asyncio.Future()
        await self._policies.catch_up()  # rows older than the last worker's would look like changes
        async with connect(self.context.settings, [self.topics.snapshots, *found]) as connection:
            self._ledger.connection = connection
            yield self._ledger, [_TopicSink(connection, topic)] if found else []


class _TopicLedger:
    connection: Connection

    def __init__(self, context: Context) -> None:
        self._admin, self._partition = context.admin, (context.settings.topics.snapshots, 0)
        # Kept, so that a rebalance does not have it read the shard's whole snapshot again.
        self._entries: dict[str, bytes | None] = {}
        self._next_offset = 0

    async def load(self) -> Mapping[str, bytes]:
        retained = (await asyncio.to_thread(self._admin.offset_ranges, [self._partition]))[self._partition]
        unread = range(max(self._next_offset, retained.start), retained.stop)
        async for opened in self.connection.follow(self._partition, unread):
            for record in opened.records():
                if record.key and record.key.startswith(LEDGER_PREFIX):
                    name = record.key.removeprefix(LEDGER_PREFIX).decode(errors="replace")
                    self._entries[name] = record.value
            self._next_offset = opened.next_offset
        return {name: data for name, data in self._entries.items() if data}

    async def save(self, entries: Mapping[str, bytes | None]) -> None:
        messages: list[Message] = [
            (LEDGER_PREFIX + name.encode(), data, []) for name, data in entries.items()
        ]
        await self.connection.write({self._partition: batches_of(messages)})


class _TopicSink:
    name = "topic"

    def __init__(self, connection: Connection, topic: str) -> None:
        self._connection, self._partition = connection, (topic, 0)

    async def send(self, notification: Notification) -> None:
        message: Message = notification.experiment.encode(), msgspec.json.encode(notification), []
        try:
            await self._connection.write({self._partition: batches_of([message])}, retry=False)
        except UnavailableError as error:
            raise DeliveryError(str(error)) from None
