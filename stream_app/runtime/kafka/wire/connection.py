"""fetch, write and ends, on aiokafka's client. An error that is not retried is an UnavailableError.

aiokafka's consumer and producer build an object and a future for each record, and hide what a
watermark needs: when a fetch was asked for, and where its partition ended.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import aiokafka.client
import aiokafka.consumer.consumer
from aiokafka import AIOKafkaClient, TopicPartition
from aiokafka.client import ConnectionGroup
from aiokafka.errors import (
    KafkaError,
    LeaderNotAvailableError,
    OffsetOutOfRangeError,
    for_code,
)
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from stream_app.engine.writes import Partition
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.batches import Opened, open_batches, record_count
from stream_app.runtime.kafka.wire.login import client_options
from stream_app.runtime.kafka.wire.messages import Fetch, Produce
from stream_app.runtime.kafka.wire.probe import ask_witnesses, find_brokers

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_MS = 15_000
# A leader that goes silent gives no error that would prompt a look for the new one.
METADATA_AGE_MS = 5_000
# Each connection that fails asks for metadata, and asking connects again.
METADATA_PAUSE_S = 0.1
RETRY_PAUSE_S = 0.25
LONG_WAIT_MS = 5_000
BULK_BYTES = 4 * 1024 * 1024
ENDLESS = 2**62
NO_LEADER = -1
LATEST = -1
# A consumer is told the high watermark, and Kafka's DEBUGGING_REPLICA_ID the log's end.
CONSUMER, ANY_REPLICA = -1, -2
WARNING_INTERVAL_S = 10
# They pass with a change of leader. aiokafka takes the first for final, and does not know the others.
PASSING_ERRORS = {
    9: "REPLICA_NOT_AVAILABLE",
    74: "FENCED_LEADER_EPOCH",
    75: "UNKNOWN_LEADER_EPOCH",
    78: "OFFSET_NOT_AVAILABLE",
}
# A socket of its own for fetches: a broker answers in order, so a write would wait behind a long poll.
FETCH_SOCKET = ConnectionGroup.COORDINATION

# aiokafka has no setting for this, and would have the broker make a deleted topic anew, with its defaults.
aiokafka.client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)


class MissingOffsetError(Exception):
    def __init__(self, partition: Partition, offset: int) -> None:
        super().__init__(f"offset {offset} is not in partition {partition[1]} of topic {partition[0]}")


class _PassingError(KafkaError):  # type: ignore[misc]
    retriable = True


@dataclass(slots=True)
class Fetched:
    partition: Partition
    opened: Opened
    end_offset: int  # the high watermark, which is beyond any open transaction
    asked_at_s: float  # on the monotonic clock, before the request left


@dataclass(slots=True)
class Acknowledged:
    offset: int  # of the batch's first record
    record_count: int
    timestamp_ms: int  # -1 unless the broker stamps this topic


_Asked = tuple[int, dict[Partition, int], float]  # of which broker, from which positions, and when


class _Client(AIOKafkaClient):  # type: ignore[misc]
    """aiokafka's believes any one broker, and waits out a whole timeout for each request to a silent one."""

    # With one lock for all, each connection would queue behind the attempts to reach a silent broker.
    _get_conn_lock = nullcontext()

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._connecting: dict[tuple[int, Any], asyncio.Task[Any]] = {}  # by broker and socket
        self._next_update_s = 0.0

    async def _get_conn(self, node_id: int, **options: Any) -> Any:
        key = node_id, options.get("group", ConnectionGroup.DEFAULT)
        if key not in self._conns or not self._conns[key].connected():
            if key not in self._connecting or self._connecting[key].done():
                self._connecting[key] = asyncio.create_task(super()._get_conn(node_id, **options))
            await asyncio.wait([self._connecting[key]])
        connection = self._conns.get(key)
        if connection is None or not connection.connected():
            return None
        # Under uvloop a write just after a reset raises RuntimeError, which aiokafka does not expect.
        if connection._writer.transport.is_closing():
            connection.close()
            return None
        return connection

    async def _metadata_update(self, cluster_metadata: Any, topics: Any) -> bool:
        known = {each.nodeId for each in self.cluster.brokers()}
        if not known:
            return bool(await super()._metadata_update(cluster_metadata, topics))
        await asyncio.sleep(self._next_update_s - time.monotonic())
        self._next_update_s = time.monotonic() + METADATA_PAUSE_S
        metadata = (await ask_witnesses(self, list(topics) if topics else None)).believed()
        if metadata is None:
            return False
        cluster_metadata.update_metadata(metadata)
        _hang_up(self, known - {each.nodeId for each in self.cluster.brokers()})
        return True

    async def close(self) -> None:
        _hang_up(self, {broker for broker, _ in self._conns.keys() | self._connecting.keys()})
        self._conns.clear()  # one that timed out would be waited for until its broker reads again
        await super().close()


def _hang_up(client: _Client, brokers: Container[int]) -> None:
    """Whatever waits for these brokers fails at once."""
    for (broker, _), attempt in client._connecting.items():
        if broker in brokers:
            attempt.cancel()
    for (broker, _), connection in client._conns.items():
        if broker in brokers and connection._writer:
            connection._writer.transport.abort()  # closing TLS politely waits for the broker
            connection.close()


# Faust's consumer needs it too, or its heartbeats stay with a silent coordinator until its session is over.
aiokafka.consumer.consumer.AIOKafkaClient = _Client


@asynccontextmanager
async def connect(settings: KafkaSettings, topics: Iterable[str]) -> AsyncIterator["Connection"]:
    client = _Client(
        **client_options(settings),
        bootstrap_servers=(await find_brokers(settings))[:1],
        request_timeout_ms=REQUEST_TIMEOUT_MS,
        metadata_max_age_ms=METADATA_AGE_MS,
    )
    connection = Connection(client)
    try:
        await client.bootstrap()
        await client.set_topics(list(topics))
        yield connection
    except KafkaError as error:
        raise UnavailableError(str(error)) from None
    finally:
        connection.cancel_fetches()
        await client.close()


class Connection:
    def __init__(self, client: AIOKafkaClient) -> None:
        self._client = client
        self._muted_until_s: dict[tuple[int, Any], float] = {}  # by broker and socket
        self.failures = 0
        self._quiet_until_s = 0.0
        self._fetching: dict[asyncio.Task[Any], _Asked] = {}
        self._leaders: dict[Partition, int] = {}
        client.cluster.add_listener(lambda _: self._leaders.clear())

    def partition_count(self, topic: str) -> int:
        partitions = self._client.cluster.partitions_for_topic(topic)
        if not partitions:
            raise UnavailableError(f"topic {topic} does not exist")
        return len(partitions)

    async def write(
        self, batches: Mapping[Partition, Sequence[bytes]], *, retry: bool = True
    ) -> dict[Partition, list[Acknowledged]]:
        """Append batches, and return each one's acknowledgement.

        A partition's next batch leaves only after the one before is acknowledged, so a retry can repeat a
        batch but never lets a later one pass it.
        """
        waiting = {partition: list(reversed(queue)) for partition, queue in batches.items() if queue}
        acknowledged: dict[Partition, list[Acknowledged]] = defaultdict(list)
        while waiting:
            by_leader = self._by_leader({partition: queue[-1] for partition, queue in waiting.items()})
            failures = []
            sends = [self._produce(leader, some) for leader, some in by_leader.items()]
            for results in [await sends[0]] if len(sends) == 1 else await asyncio.gather(*sends):
                for partition, result in results.items():
                    if isinstance(result, Acknowledged):
                        acknowledged[partition].append(result)
                        waiting[partition].pop()
                    else:
                        failures.append(result)
            waiting = {partition: queue for partition, queue in waiting.items() if queue}
            if failures:
                await self._recover(failures, retry)
        return acknowledged

    async def fetch(
        self, positions: Mapping[Partition, int], wait_ms: int, max_bytes: int, partition_bytes: int
    ) -> list[Fetched]:
        """What the first brokers to answer have. Partitions are served in the order of `positions`.

        A slower broker's answer comes with a later call, so move a position only by what this returns.
        """
        fetched: list[Fetched] = []
        failures = []
        for (leader, some, asked_at_s), response in await self._ask(
            positions, wait_ms, max_bytes, partition_bytes
        ):
            if isinstance(response, KafkaError):
                failures.append(response)
                continue
            for partition, code, end_offset, aborted, data in response.parts:
                if not code:
                    opened = _open(partition, data, some[partition], aborted)
                    fetched.append(Fetched(partition, opened, end_offset, asked_at_s))
                elif code != OffsetOutOfRangeError.errno:
                    failures.append(_error(code, partition[0]))
                elif leader in await self._members():
                    raise MissingOffsetError(partition, some[partition])
                else:
                    failures.append(_PassingError(f"broker {leader} is cut off from its cluster"))
        if failures:
            await self._recover(failures, retry=True)
        return fetched

    async def _ask(
        self, positions: Mapping[Partition, int], wait_ms: int, max_bytes: int, partition_bytes: int
    ) -> list[tuple[_Asked, Any]]:
        busy = {leader for leader, _, _ in self._fetching.values()}
        if busy:
            asked = {partition for _, some, _ in self._fetching.values() for partition in some}
            positions = {partition: at for partition, at in positions.items() if partition not in asked}
        by_leader = self._by_leader(positions)
        for leader in by_leader.keys() - busy:
            asking = leader, by_leader[leader], time.monotonic()
            send = self._send(leader, Fetch(asking[1], wait_ms, max_bytes, partition_bytes), FETCH_SOCKET)
            if not busy and len(by_leader) == 1:  # a task would take three more turns of the loop
                return [(asking, await send)]
            self._fetching[asyncio.create_task(send)] = asking
        if not self._fetching:
            await asyncio.sleep(wait_ms / 1000)
            return []
        done, _ = await asyncio.wait(self._fetching, return_when=asyncio.FIRST_COMPLETED)
        return [(self._fetching.pop(task), task.result()) for task in done]

    async def ends(self, partitions: Iterable[Partition], *, readable: bool = False) -> dict[Partition, int]:
        """Where each leader's log ends. Unless `readable`, that counts records that wait for a slow replica.

        A partition is left out if its leader does not answer, or may have been replaced without knowing it.
        """
        by_leader = self._by_leader(dict.fromkeys(sorted(partitions)))
        # Any replica answers for its own log's end, but only a leader answers a consumer.
        askers = [CONSUMER] if readable else [CONSUMER, ANY_REPLICA]
        members, answers = await asyncio.gather(
            self._members(), asyncio.gather(*(self._ends(by_leader, asker) for asker in askers))
        )
        ends = {
            partition: answers[-1][partition]
            for leader in members & by_leader.keys()
            for partition in by_leader[leader]
            if all(partition in answer for answer in answers)
        }
        if len(ends) < sum(map(len, by_leader.values())):
            self._client.force_metadata_update()
        return ends

    async def _ends(self, by_leader: Mapping[int, Iterable[Partition]], asker: int) -> dict[Partition, int]:
        asking = []
        for leader, some in by_leader.items():
            topics = _by_runs_of_topic((topic, (number, LATEST)) for topic, number in some)
            asking.append(self._send(leader, OffsetRequest(asker, 0, topics), ConnectionGroup.DEFAULT))
        return {
            (topic, number): offset
            for response in await asyncio.gather(*asking)
            if not isinstance(response, KafkaError)
            for topic, answers in response.topics
            for number, code, _, offset, *_ in answers
            if not code
        }

    async def follow(self, partition: Partition, offsets: range) -> AsyncIterator[Opened]:
        """One partition, a fetch at a time, until the end of `offsets` is passed."""
        position = offsets.start
        while position < offsets.stop:
            for fetched in await self.fetch({partition: position}, LONG_WAIT_MS, BULK_BYTES, BULK_BYTES):
                position = fetched.opened.next_offset
                yield fetched.opened

    def cancel_fetches(self) -> None:
        for task in self._fetching:
            task.cancel()

    def _by_leader(self, items: Mapping[Partition, Any]) -> dict[int, dict[Partition, Any]]:
        grouped: dict[int, dict[Partition, Any]] = defaultdict(dict)
        for partition, item in items.items():
            if (leader := self._leaders.get(partition)) is None:
                leader = self._client.cluster.leader_for_partition(TopicPartition(*partition))
                leader = self._leaders[partition] = NO_LEADER if leader is None else leader
            grouped[leader][partition] = item
        return grouped

    async def _produce(
        self, leader: int, batches: dict[Partition, bytes]
    ) -> dict[Partition, Acknowledged | KafkaError]:
        response = await self._send(leader, Produce(batches, REQUEST_TIMEOUT_MS), ConnectionGroup.DEFAULT)
        if isinstance(response, KafkaError):
            return dict.fromkeys(batches, response)
        return {
            partition: _error(code, partition[0])
            if code
            else Acknowledged(offset, record_count(batches[partition]), timestamp_ms)
            for partition, code, offset, timestamp_ms in response.parts
        }

    async def _send(self, leader: int, request: Any, socket: Any) -> Any:
        """The response, or the error."""
        if leader == NO_LEADER:
            await asyncio.sleep(RETRY_PAUSE_S)
            return LeaderNotAvailableError()
        # A broker reads nothing while it throttles, so a request would time out and then land twice.
        if (muted_s := self._muted_until_s.get((leader, socket), 0) - time.monotonic()) > 0:
            await asyncio.sleep(muted_s)
        try:
            response = await self._client.send(leader, request, group=socket)
        except KafkaError as error:
            return error
        if throttle_ms := response.throttle_time_ms:
            self._muted_until_s[leader, socket] = time.monotonic() + throttle_ms / 1000
            self._warn(
                f"broker {leader} holds this worker back for {throttle_ms} ms, since it is over a quota"
            )
        return response

    async def _members(self) -> set[int]:
        """The brokers that are in the cluster now, by the word of others."""
        known = {each.nodeId for each in self._client.cluster.brokers()}
        if len(known) == 1:
            return known
        return set(filter((await ask_witnesses(self._client, [])).vouches_for, known))

    async def _recover(self, failures: list[KafkaError], retry: bool) -> None:
        self.failures += 1
        refreshed = self._client.force_metadata_update()
        for failure in failures:
            if not (retry and failure.retriable):
                raise UnavailableError(str(failure))
        self._warn(f"retrying after a Kafka error: {failures[0]}")
        await asyncio.gather(refreshed, asyncio.sleep(RETRY_PAUSE_S))

    def _warn(self, message: str) -> None:
        if time.monotonic() > self._quiet_until_s:
            self._quiet_until_s = time.monotonic() + WARNING_INTERVAL_S
            log.warning("%s", message)


def _error(code: int, topic: str) -> KafkaError:
    return (
        _PassingError(f"{PASSING_ERRORS[code]}: {topic}") if code in PASSING_ERRORS else for_code(code)(topic)
    )


def _open(
    partition: Partition, data: memoryview, position: int, aborted: Sequence[tuple[int, int]]
) -> Opened:
    try:
        return open_batches(data, position, aborted)
    except ArmstreamError as error:
        raise type(error)(f"partition {partition[1]} of topic {partition[0]}: {error}") from None


def _by_runs_of_topic(entries: Iterable[tuple[str, Any]]) -> list[tuple[str, list[Any]]]:
    return [(topic, [entry for _, entry in run]) for topic, run in groupby(entries, itemgetter(0))]
