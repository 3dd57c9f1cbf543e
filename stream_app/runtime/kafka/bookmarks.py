"""A copy of the inputs' committed offsets that does not expire.

Kafka forgets an idle group's offsets, by default as soon as its records. Without a copy, input that expired
unread would look like a topic that starts there.
"""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from stream_app.engine.writes import Commit, Partition
from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.loop import Context, Loop
from stream_app.runtime.kafka.wire.batches import batches_of
from stream_app.runtime.kafka.wire.connection import Connection, connect
from stream_app.runtime.kafka.wire.records import Message

# They share the first shard's partition of the snapshots topic, which is compacted.
KEY_PREFIX = b"bookmark/"
WRITE_TIMEOUT_S = 2.0


def parts_of(commits: Mapping[Partition, Commit]) -> dict[bytes, bytes]:
    return {
        b"%s%s/%d" % (KEY_PREFIX, topic.encode(), number): msgspec.json.encode(commit)
        for (topic, number), commit in commits.items()
    }


def commits_of(records: Iterable[tuple[bytes | None, bytes | None]]) -> dict[Partition, Commit]:
    """From keys and values of the snapshots topic, oldest first."""
    found = {}
    for key, value in records:
        if key and value and key.startswith(KEY_PREFIX):
            topic, number = key.removeprefix(KEY_PREFIX).decode().split("/")
            found[topic, int(number)] = msgspec.json.decode(value, type=tuple[int, str])
    return found


class Bookmarks(Loop):
    _connection: Connection

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._partition = self.topics.snapshots, 0
        self._saved: dict[Partition, Commit] = {}

    async def run(self) -> None:
        async with connect(self.context.settings, [self.topics.snapshots]) as connection:
            self._connection, self.ready = connection, True
            await asyncio.Future()

    async def save(self, commits: Mapping[Partition, Commit]) -> bool:
        moved = {
            partition: commit
            for partition, commit in commits.items()
            if partition[0] != self.topics.shards and commit != self._saved.get(partition)
        }
        messages: list[Message] = [(*part, []) for part in parts_of(moved).items()]
        if self.ready:
            with suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(WRITE_TIMEOUT_S):
                    await self._connection.write({self._partition: batches_of(messages)}, retry=False)
                self._saved |= moved
                return True
        return False

    async def load(self) -> dict[Partition, Commit]:
        offsets = await asyncio.to_thread(self.context.admin.offset_ranges, [self._partition])
        found: dict[Partition, Commit] = {}
        async with connect(self.context.settings, [self.topics.snapshots]) as connection:
            async for opened in connection.follow(self._partition, offsets[self._partition]):
                found |= commits_of((record.key, record.value) for record in opened.records())
        return found
