"""The Faust app: the consumer group, its rebalances, and the global table that holds the policies.

Faust decides who owns which partition. It never sees an event: the loops fetch whole batches of the
partitions that it assigns. Every private name of Faust that we use is in this file.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, Protocol, cast

import faust
from aiokafka import TopicPartition
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    InconsistentGroupProtocolError,
    InvalidSessionTimeoutError,
    KafkaError,
)
from aiokafka.structs import OffsetAndMetadata
from faust.app.base import BootStrategy as DefaultBootStrategy
from faust.assignor import PartitionAssignor
from faust.assignor.client_assignment import ClientAssignment
from faust.auth import OAuthCredentials
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, EventT, TransportT
from faust.types.auth import CredentialsT
from mode.threads import WorkerThread

from stream_app.engine.log.rows import Row
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.writes import Commit, Partition
from stream_app.errors import ArmstreamError
from stream_app.runtime.kafka.admin import MEMBER_ID
from stream_app.runtime.kafka.loop import until_one_ends
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.topics import MAX_RECORD_BYTES
from stream_app.runtime.kafka.wire.login import AsyncTokens
from stream_app.runtime.kafka.wire.records import Headers

log = logging.getLogger(__name__)

# Subclasses would otherwise log Faust's routine lines as ours.
FAUST_LOG = logging.getLogger("faust.subclassed")
HEARTBEAT_S = 1.0
COMMIT_TIMEOUT_S = 2.0
METADATA_AGE_MS = 2_000
FINAL_ERRORS = InvalidSessionTimeoutError, InconsistentGroupProtocolError, GroupAuthorizationFailedError
_RAW: dict[str, Any] = {"key_type": bytes, "value_type": bytes}


class Member(Protocol):
    async def on_revoked(self) -> None: ...

    async def on_assigned(self, partitions: list[Partition]) -> None: ...


class Follower(Protocol):
    table: PolicyTable

    def take(self, offset: int, key: bytes, value: bytes, headers: Headers) -> None: ...


class _DaemonThread(WorkerThread):
    """With no broker to take its leave, the thread never ends, and must not keep the process alive."""

    def start(self) -> None:
        self.daemon = True
        super().start()

    def run(self) -> None:
        try:
            super().run()
        except asyncio.CancelledError:
            pass  # aiokafka lets it out when it stops a fetch that is waiting to try again
        except RuntimeError:
            if not self.service.parent_loop.is_closed():
                raise


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    logger = FAUST_LOG
    Worker = _DaemonThread

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        changelogs = self.app.tables.changelog_topics
        self._ensure_consumer().pause(*(TopicPartition(*tp) for tp in assigned if tp.topic not in changelogs))
        await super().on_partitions_assigned(assigned, generation_id)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would take partitions that it does not fetch for stuck ones."""

    async def take_error(self) -> tuple[KafkaError | None, bool]:
        """And whether it has ended aiokafka's part in the group.

        aiokafka waits with an error until the next fetch, which Faust does not make without partitions.
        """
        coordinator = self._ensure_consumer()._coordinator
        try:
            coordinator.check_errors()
        except KafkaError as error:
            return error, coordinator._coordination_task.done()
        return None, False

    async def commit_with_notes(self, offsets: Mapping[Partition, Commit]) -> None:
        """The consumer's own commit refuses the partitions of sources, which the group does not assign."""
        noted = {TopicPartition(*partition): OffsetAndMetadata(*at) for partition, at in offsets.items()}
        # It would try for ever if one of the topics was deleted.
        await asyncio.wait_for(
            self._ensure_consumer()._coordinator.commit_offsets(None, noted), COMMIT_TIMEOUT_S
        )


class _Consumer(driver.Consumer):
    logger = FAUST_LOG

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)


class _Assignor(PartitionAssignor):
    """Faust's starts from what each member had, and fails if that no longer fits a topic's partitions."""

    def _perform_assignment(self, cluster: Any, member_metadata: Any) -> Any:
        members = {member: self._get_client_metadata(each) for member, each in member_metadata.items()}
        fits = all(
            set(numbers) <= (cluster.partitions_for_topic(topic) or set())
            for each in members.values()
            for topic, numbers in each.assignment.actives.items()
        )
        if fits:
            with suppress(AssertionError):  # as when a topic has grown to the size of another
                return super()._perform_assignment(cluster, member_metadata)
        afresh = {}
        for member, each in member_metadata.items():
            members[member].assignment = ClientAssignment(actives={}, standbys={})
            afresh[member] = type(each)(each.version, each.subscription, members[member].dumps())
        return super()._perform_assignment(cluster, afresh)


class _Transport(driver.Transport):
    Consumer = _Consumer


class FaustApp(faust.App):
    logger = FAUST_LOG

    class BootStrategy(DefaultBootStrategy):
        enable_kafka_producer = False

    def _new_transport(self) -> TransportT:
        return _Transport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """A worker keeps nothing on disk."""


class _PolicyChangelog(faust.GlobalTable):
    """Rows reach its store through the engine's table, which keeps a zombie's from replacing a newer one."""

    logger = FAUST_LOG
    follower: Follower

    def apply_changelog_batch(self, batch: Iterable[EventT[Any]]) -> None:
        for event in batch:
            message = event.message
            headers = list(dict(message.headers or ()).items())
            self.follower.take(message.offset, message.key or b"", message.value or b"", headers)

    def persisted_offset(self, tp: TP) -> int | None:
        return self.follower.table.next_offset - 1

    def _changelog_topic_name(self) -> str:
        """Faust's assignor forgets that a global table may be given its topic."""
        return self.changelog_topic_name


class Group:
    def __init__(self, settings: KafkaSettings, session_timeout_s: float, member: Member) -> None:
        topics = settings.topics
        self._app = app = FaustApp(
            settings.group,
            broker=[f"kafka://{broker}" for broker in settings.brokers],
            broker_credentials=_credentials(settings),
            broker_client_id=MEMBER_ID,
            broker_session_timeout=session_timeout_s,
            broker_request_timeout=max(30.0, session_timeout_s),
            broker_rebalance_timeout=max(20.0, session_timeout_s),
            broker_heartbeat_interval=HEARTBEAT_S,
            broker_max_poll_records=1_000,
            consumer_metadata_max_age_ms=METADATA_AGE_MS,
            consumer_max_fetch_size=MAX_RECORD_BYTES,
            recovery_consistency_check=False,  # a new leader may be behind what was read from the last
            store="memory://",
            stream_recovery_delay=0.0,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
            PartitionAssignor=_Assignor,
        )
        self._shared_out = app.topic(topics.exposures, topics.outcomes, topics.shards, topics.tallies, **_RAW)
        changelog = app.topic(
            topics.policies, acks=False, key_serializer="raw", value_serializer="raw", **_RAW
        )
        # With a larger buffer, Faust would stop following the changelog once it had recovered.
        self._policies = _PolicyChangelog(
            app,
            name="policies",
            is_global=True,
            partitions=1,
            recovery_buffer_size=1,
            changelog_topic=changelog,
            **_RAW,
        )
        app.tables.add(self._policies)

        async def on_revoked(*_: Any, **__: Any) -> None:
            await member.on_revoked()

        async def on_assigned(*arguments: Any, **_: Any) -> None:
            _app, assigned = arguments
            await member.on_assigned(sorted((tp.topic, tp.partition) for tp in assigned))

        app.on_partitions_revoked.connect(on_revoked)
        app.on_partitions_assigned.connect(on_assigned)

    @property
    def policy_rows(self) -> MutableMapping[str, Row]:
        return cast(MutableMapping[str, Row], self._policies.data)

    async def run(self, follower: Follower) -> None:
        """Join the group. Returns when stopped, and raises if Faust crashes."""
        self._policies.follower = follower
        # It was made before this loop, and a task of its own on another would hold up every stop.
        self._policies.loop = asyncio.get_running_loop()
        self._app.topics.add(self._shared_out)  # not earlier: this binds Faust to the current event loop
        try:
            await until_one_ends(self._run_app(), self._watch())
        except KafkaError as error:
            raise self._explained(error) from None

    async def _run_app(self) -> None:
        await self._app.start()
        await self._app.wait_until_stopped()
        if self._app.crash_reason:
            raise self._app.crash_reason

    async def _watch(self) -> None:
        said = None
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if (thread := self._thread)._consumer is None or self._app.should_stop:
                continue
            error, has_ended = await thread.call_thread(thread.take_error)
            if error and (has_ended or isinstance(error, FINAL_ERRORS)):
                raise error
            if error and str(error) != said:
                said = str(error)
                log.warning("%s; trying again", self._explained(error))

    def _explained(self, error: KafkaError) -> ArmstreamError:
        conf = self._app.conf
        match error:
            case InvalidSessionTimeoutError():
                cause = (
                    f"--session-timeout {conf.broker_session_timeout:g} is not between the broker's "
                    "group.min.session.timeout.ms and its group.max.session.timeout.ms"
                )
            case InconsistentGroupProtocolError():
                cause = "a consumer that is not an armstream worker is in it; give that one another group.id"
            case GroupAuthorizationFailedError():
                cause = "Kafka's ACLs do not allow Read on it"
            case _:
                cause = str(error)
        return ArmstreamError(f"cannot take part in group {conf.id}: {cause}")

    @property
    def _thread(self) -> _ConsumerThread:
        return cast(_ConsumerThread, cast(_Consumer, self._app.consumer)._thread)

    async def stop(self) -> None:
        await self._app.stop()

    async def commit(self, offsets: Mapping[Partition, Commit]) -> bool:
        """One that fails costs only repeats, which readers drop."""
        thread = self._thread
        try:
            await thread.call_thread(thread.commit_with_notes, offsets)
        except (KafkaError, TimeoutError):
            return False
        return True


def _credentials(settings: KafkaSettings) -> CredentialsT | None:
    security, context = settings.security, settings.security.ssl_context()
    if security.tokens:
        return OAuthCredentials(oauth_cb=AsyncTokens(security.tokens), ssl_context=context)
    if security.uses_sasl:
        return faust.SASLCredentials(
            username=security.username,
            password=security.password,
            ssl_context=context,
            mechanism=security.sasl_mechanism,
        )
    return faust.SSLCredentials(context) if context else None
