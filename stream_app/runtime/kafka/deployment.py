"""A deployment on Kafka, seen from outside its workers."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing
from functools import cached_property

from aiokafka.errors import KafkaError
from kafka import KafkaProducer

from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Command
from stream_app.engine.log.rows import PolicyTable
from stream_app.errors import ArmstreamError, FormatError, UnavailableError
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.kafka.admin import MAX_RECORD_BYTES, REQUEST_TIMEOUT_MS, Admin, Partition
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.batches import Opened, RawRecord
from stream_app.runtime.kafka.wire.connection import MissingOffsetError, connect

STALL_TIMEOUT_S = 30


class KafkaDeployment(Deployment):
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.admin = Admin(settings)
        self._table, self._table_position = PolicyTable(), 0

    @cached_property
    def shards(self) -> int:
        topic = self.settings.topics.shards
        facts = self.admin.describe([topic])
        if topic not in facts:
            raise ArmstreamError(
                f"there is no deployment at {','.join(self.settings.brokers)}: topic {topic} does not exist; "
                "start a worker, or check --topic-prefix"
            )
        return facts[topic].partitions

    def table(self) -> PolicyTable:
        _ = self.shards  # says so if there is no deployment
        partition = self.settings.topics.policies, 0
        end = self.admin.offset_ranges([partition])[partition].stop
        for records in self.read(partition, range(self._table_position, end)):
            for record in records:
                self._table.offer(record.key.decode(), record.value)
        self._table_position = end
        return self._table

    def read(self, partition: Partition, offsets: range) -> Iterator[list[RawRecord]]:
        """Committed records, a fetch at a time. The last fetch may run past the end of `offsets`."""
        return (opened.records for opened in self.read_batches(partition, offsets))

    def read_batches(self, partition: Partition, offsets: range) -> Iterator[Opened]:
        if not offsets:
            return
        with asyncio.Runner() as runner:
            fetches = self._fetches(partition, offsets)
            try:
                while (
                    opened := runner.run(asyncio.wait_for(anext(fetches, None), STALL_TIMEOUT_S))
                ) is not None:
                    yield opened
            except (KafkaError, TimeoutError) as error:
                raise UnavailableError(f"cannot read topic {partition[0]}: {error!r}") from None
            except MissingOffsetError as error:
                raise FormatError(str(error)) from None
            finally:
                runner.run(fetches.aclose())

    async def _fetches(self, partition: Partition, offsets: range) -> AsyncGenerator[Opened, None]:
        async with connect(self.settings, [partition[0]]) as connection:
            async for opened in connection.follow_batches(partition, offsets):
                yield opened

    def append(self, command: Command) -> int:
        with self.admin.translating("write a command to"):
            producer = KafkaProducer(
                **self.settings.connection(), acks="all", max_request_size=MAX_RECORD_BYTES
            )
            with closing(producer):
                sent = producer.send(self.settings.topics.tallies, pack(command), partition=0)
                return int(sent.get(REQUEST_TIMEOUT_MS / 1000).offset)

    def close(self) -> None:
        self.admin.close()
