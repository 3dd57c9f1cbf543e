"""A deployment on Kafka, seen from outside its workers."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import astuple
from functools import cached_property

from kafka import KafkaProducer

from stream_app.engine.log.framing import ENVELOPE_VERSION, envelope_version
from stream_app.engine.log.records import Apply, Command, TopicStart
from stream_app.engine.log.rows import CHECKPOINT_KEY
from stream_app.engine.log.savepoints import PART_PREFIX, Savepoint
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.reading import TopicFacts
from stream_app.engine.writes import Partition
from stream_app.errors import ArmstreamError, FormatError, UnavailableError
from stream_app.model.sources import Source
from stream_app.runtime.deployment import POLL_S, Deployment, InputOffsets
from stream_app.runtime.kafka import bookmarks, inputs_read, trimming
from stream_app.runtime.kafka.admin import REQUEST_TIMEOUT_MS, Admin
from stream_app.runtime.kafka.piles import find_piles
from stream_app.runtime.kafka.pinning import check_pin, pin, pinned_topics
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.topics import LEDGER_PREFIX, MAX_RECORD_BYTES
from stream_app.runtime.kafka.wire.batches import Opened, batches_of
from stream_app.runtime.kafka.wire.connection import MissingOffsetError, connect
from stream_app.runtime.kafka.wire.records import KafkaRecord, Message
from stream_app.views.piles import Pile

STALL_TIMEOUT_S = 30
INPUTS_TIMEOUT_S = 10
# In the first partition of the snapshots topic, while a restore is under way: its backup's checksum.
RESTORE_KEY = b"restore"
OLDER_WORKERS = (
    "workers of an older release are running, and could not read what this one writes; stop them all"
)


class KafkaDeployment(Deployment):
    def __init__(self, settings: KafkaSettings, *, check_topics: bool = True, restores: bool = False) -> None:
        self.settings = settings
        self.admin = Admin(settings)
        self._table = PolicyTable()
        try:
            if checkpoint := self._last_checkpoint():
                if check_topics:
                    check_pin(settings, checkpoint.headers)
            elif not restores and self.unfinished_restore():
                raise ArmstreamError(
                    f"a restore into the topics of {settings.group} has not finished; "
                    "wait for it, or run it again"
                )
        except BaseException:
            self.close()
            raise

    def unfinished_restore(self) -> bytes | None:
        """The checksum of its backup."""
        if self._last_checkpoint() or not self.admin.describe([self.settings.topics.snapshots]):
            return None
        return self.snapshot_parts(0, RESTORE_KEY).get(b"")

    def change_topics(self) -> None:
        """Pin the topics that the settings name, by writing the same checkpoint again."""
        checkpoint, wanted = self._last_checkpoint(), pin(self.settings)
        if checkpoint and checkpoint.headers != wanted:
            if self.admin.members():
                raise ArmstreamError("--change-topics needs every other worker stopped")
            self.send((self.settings.topics.policies, 0), (checkpoint.key, checkpoint.value, wanted))

    def _last_checkpoint(self) -> KafkaRecord | None:
        """From the end, since learn writes it last and the table may be large."""
        partition, key = (self.settings.topics.policies, 0), CHECKPOINT_KEY.encode()
        if not self.admin.describe([partition[0]]):
            return None
        unread, count = self.admin.offset_ranges([partition])[partition], 1
        while unread:
            if found := [record for record in self.read(partition, unread[-count:]) if record.key == key]:
                return found[-1]
            unread, count = unread[:-count], count * 16
        return None

    @cached_property
    def shard_log(self) -> TopicFacts:
        """Says so if there is no deployment."""
        topic = self.settings.topics.shards
        facts = self.admin.describe([topic])
        if topic not in facts:
            raise ArmstreamError(
                f"there is no deployment at {','.join(self.settings.brokers)}: topic {topic} does not exist; "
                "start a worker, or check --topic-prefix"
            )
        return facts[topic]

    @property
    def shards(self) -> int:
        return self.shard_log.partitions

    def table(self) -> PolicyTable:
        _ = self.shard_log
        partition, table = (self.settings.topics.policies, 0), self._table
        for record in self.read(
            partition, range(table.next_offset, self.admin.offset_ranges([partition])[partition].stop)
        ):
            key, row = (record.key or b"").decode(errors="replace"), record.value or b""
            table.follow(record.offset, key, row)
            if key == CHECKPOINT_KEY:
                self.is_upgraded = envelope_version(row) == ENVELOPE_VERSION
        return table

    def savepoint(self) -> tuple[Savepoint | None, bool]:
        """And whether the logs were ever marked for a cut."""
        table = self.table()
        return table.savepoint, table.retention.position >= 0

    def snapshot_parts(self, shard: int, prefix: bytes, offsets: range | None = None) -> dict[bytes, bytes]:
        """Those whose keys have this prefix, without it."""
        parts = self._latest_parts(shard, lambda key: key.startswith(prefix), offsets)
        return {key.removeprefix(prefix): data for key, data in parts.items()}

    def live_snapshot(self, shard: int) -> dict[bytes, bytes]:
        others = PART_PREFIX, bookmarks.KEY_PREFIX, LEDGER_PREFIX, RESTORE_KEY
        return self._latest_parts(shard, lambda key: not key.startswith(others), None)

    def input_offsets(self) -> InputOffsets:
        # The group's offsets expire, and then the bookmarks have them.
        commits = self.admin.committed() or bookmarks.commits_of(self._snapshot_records(0, None))
        inputs = {each: commit for each, commit in commits.items() if each[0] != self.settings.topics.shards}
        return inputs_read.offsets_of(inputs, self.table().sources.starts)

    def read_until_ms(self, offsets: InputOffsets, watermark_ms: int) -> int:
        return inputs_read.read_until_ms(self.admin, self._inputs(), offsets, watermark_ms)

    def await_inputs(self) -> dict[str, int]:
        facts = self.admin.describe(self._inputs(), or_forbidden=True)
        waiting = self.admin.offset_ranges((name, n) for name in facts for n in range(facts[name].partitions))
        deadline_s = time.monotonic() + (INPUTS_TIMEOUT_S if self.admin.members() else 0)
        while True:
            read, unread = self.input_offsets(), Counter[str]()
            for (name, number), offsets in waiting.items():
                start = max(read.get(facts[name].id, {}).get(number, 0), offsets.start)
                unread[facts[name].id] += len(range(start, offsets.stop))
            if not unread.total() or time.monotonic() >= deadline_s:
                return dict(+unread)
            time.sleep(POLL_S)

    def _inputs(self) -> list[str]:
        return [self.settings.topics.exposures, self.settings.topics.outcomes, *self.table().sources.starts]

    def snapshot_keys(self, shard: int) -> list[bytes]:
        is_held = {key: bool(data) for key, data in self._snapshot_records(shard, None)}
        return [key for key, held in is_held.items() if held]

    def _latest_parts(
        self, shard: int, wanted: Callable[[bytes], bool], offsets: range | None
    ) -> dict[bytes, bytes]:
        found = {key: data for key, data in self._snapshot_records(shard, offsets) if wanted(key)}
        return {key: data for key, data in found.items() if data}

    def _snapshot_records(self, shard: int, offsets: range | None) -> Iterator[tuple[bytes, bytes | None]]:
        partition = self.settings.topics.snapshots, shard
        offsets = self.admin.offset_ranges([partition])[partition] if offsets is None else offsets
        return ((record.key or b"", record.value) for record in self.read(partition, offsets))

    def read(self, partition: Partition, offsets: range) -> Iterator[KafkaRecord]:
        """The committed records at these offsets."""
        for opened in self.read_batches(partition, offsets):
            yield from (record for record in opened.records() if record.offset < offsets.stop)

    def read_batches(self, partition: Partition, offsets: range) -> Iterator[Opened]:
        """A fetch at a time. The last may run past the end of `offsets`."""
        if not offsets:
            return
        with asyncio.Runner() as runner:
            fetches = self._fetches(partition, offsets)
            try:
                while (
                    opened := runner.run(asyncio.wait_for(anext(fetches, None), STALL_TIMEOUT_S))
                ) is not None:
                    yield opened
            except (UnavailableError, TimeoutError) as error:
                raise UnavailableError(
                    f"cannot read topic {partition[0]}: {str(error) or 'no answer'}"
                ) from None
            except MissingOffsetError as error:
                raise FormatError(str(error)) from None
            finally:
                runner.run(fetches.aclose())

    async def _fetches(self, partition: Partition, offsets: range) -> AsyncGenerator[Opened, None]:
        async with connect(self.settings, [partition[0]]) as connection:
            async for opened in connection.follow(partition, offsets):
                yield opened

    def submit(self, command: Command, table: PolicyTable) -> int:
        if not self.is_upgraded and self.admin.older_workers():
            raise ArmstreamError(OLDER_WORKERS)
        if isinstance(command, Apply):
            refusals = [
                self._find_start(source, command, table) for source in command.sources if source.topic
            ]
            command.refusal = "\n".join(filter(None, refusals)) or None
        return super().submit(command, table)

    def _find_start(self, source: Source, command: Apply, table: PolicyTable) -> str | None:
        """Or say why there is none."""
        topic, what = source.topic, f"source {source.name!r}: topic {source.topic}"
        if topic in astuple(self.settings.topics):
            return f"{what} is one of this deployment's own"
        if facts := self.admin.describe([topic], or_forbidden=True).get(topic):
            retained = self.admin.offset_ranges(
                (topic, number) for number in range(facts.partitions)
            ).values()
            offsets = [each.start if source.start == "earliest" else each.stop for each in retained]
            command.starts[topic] = TopicStart(facts.id, offsets)
        elif (
            topic in table.sources.starts
        ):  # workers outlast its loss, so they have to restart without it too
            command.starts[topic] = table.sources.starts[topic]
        return None if topic in command.starts else f"{what} does not exist, or Kafka's ACLs hide it"

    def append(self, record: bytes) -> int:
        return self.send((self.settings.topics.tallies, 0), (None, record, []))

    def put_policy_row(self, key: str, data: bytes) -> None:
        self.send((self.settings.topics.policies, 0), (key.encode(), data, []))

    def put_snapshot_parts(self, shard: int, parts: Mapping[bytes, bytes | None]) -> None:
        self.write((self.settings.topics.snapshots, shard), [(*part, []) for part in parts.items()])

    def piles(self) -> list[Pile]:
        checkpoint = self._last_checkpoint()  # `status` needs no flags for renamed topics
        topics = pinned_topics(self.settings, checkpoint.headers if checkpoint else [])
        return asyncio.run(find_piles(self.admin, topics.dead_letters))

    def topics_left_alone(self) -> list[str]:
        return trimming.left_alone(self.admin, self.table().sources.by_topic())

    def removable_ends(self) -> dict[str, list[int]]:
        return trimming.removable_ends(self.admin)

    def fit_segments(self, old_ms: int, new_ms: int) -> None:
        trimming.fit_segments(self.admin, old_ms, new_ms)

    def remove_before(self, savepoint: Savepoint) -> None:
        trimming.remove_before(self.admin, savepoint)

    def send(self, partition: Partition, message: Message) -> int:
        """Once. Returns its offset."""
        (topic, number), (key, value, headers) = partition, message
        with self.admin.translating(f"write to topic {topic} of"):
            producer = KafkaProducer(
                **self.admin.client_options(), acks="all", max_request_size=MAX_RECORD_BYTES
            )
            with closing(producer):
                sent = producer.send(topic, value, key, list(headers), number)
                return int(sent.get(REQUEST_TIMEOUT_MS / 1000).offset)

    def write(self, partition: Partition, messages: Sequence[Message]) -> None:
        """In order, and perhaps some twice. It is for bulk, which kafka-python is slow to checksum."""

        async def write_batches() -> None:
            async with connect(self.settings, [partition[0]]) as connection:
                for batch in batches_of(messages):
                    await asyncio.wait_for(connection.write({partition: [batch]}), STALL_TIMEOUT_S)

        try:
            if messages:
                asyncio.run(write_batches())
        except (UnavailableError, TimeoutError) as error:
            raise UnavailableError(
                f"cannot write to topic {partition[0]}: {str(error) or 'no answer'}"
            ) from None

    def close(self) -> None:
        self.admin.close()
