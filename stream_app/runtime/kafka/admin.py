"""Creates and inspects a deployment's topics, through kafka-python. Every call blocks."""

import asyncio
import errno
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from aiokafka import errors as aiokafka_errors
from aiokafka.conn import create_conn, get_ip_port_afi
from aiokafka.protocol.metadata import MetadataRequest
from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import (
    GroupAuthorizationFailedError,
    InvalidReplicationFactorError,
    KafkaError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)

from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka.settings import DEFAULT_SHARDS, KafkaSettings, Security

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_MS = 6_000
REQUEST_TIMEOUT_MS = 15_000
# Long enough for news of a topic or a leader to reach every broker. A worker's stages retry beyond it.
PATIENCE_S = 3.0
RETRY_PAUSE_S = 0.1
MAX_RECORD_BYTES = 8 * 1024 * 1024
MIN_OUTPUT_RECORD_BYTES = 1_000_000
SAFE_REPLICAS = 3

T = TypeVar("T")
Partition = tuple[str, int]

Configs = dict[str, object]
_STAMPED: Configs = {"message.timestamp.type": "LogAppendTime"}
_LARGE: Configs = {"max.message.bytes": MAX_RECORD_BYTES}
_FOREVER: Configs = {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
# Small, short-lived segments, because the cleaner never touches the newest and a restart reads it all.
_COMPACTED = _LARGE | {
    "cleanup.policy": "compact",
    "segment.bytes": 32 * 1024 * 1024,
    "segment.ms": 600_000,
    "min.cleanable.dirty.ratio": 0.1,
}


@dataclass(frozen=True)
class TopicFacts:
    id: str
    partitions: int


class Admin:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop
            answered = thread.submit(asyncio.run, _find_broker(settings)).result()
        with self.translating("connect to"):
            # A bootstrap waits its whole time for one silent broker, so it is given one that answers.
            self._client = self._connect([answered])

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def translating(self, action: str) -> Iterator[None]:
        try:
            yield
        except KafkaError as error:
            raise UnavailableError(
                f"cannot {action} Kafka at {','.join(self.settings.brokers)}: {error}"
            ) from None

    def describe(self, topics: Iterable[str]) -> dict[str, TopicFacts]:
        """Topics that do not exist are left out."""
        names = list(topics)
        return self._retrying("describe topics of", lambda: self._facts(names, must_exist=False))

    def offset_ranges(self, partitions: Iterable[Partition]) -> dict[Partition, range]:
        """From each partition's first retained offset to its end."""
        asked = [TopicPartition(*partition) for partition in partitions]
        if not asked:
            return {}
        first, end = self._retrying(
            "list offsets of",
            lambda: [
                self._client.list_partition_offsets(dict.fromkeys(asked, spec))
                for spec in (OffsetSpec.EARLIEST, OffsetSpec.LATEST)
            ],
        )
        return {(each.topic, each.partition): range(first[each].offset, end[each].offset) for each in asked}

    def committed(self) -> dict[Partition, tuple[int, str]]:
        """The workers' committed offsets, each with the id of the topic that it was taken on."""
        group = self.settings.group

        def ask() -> Any:
            # A new client, since one that has found the group's coordinator never sees it move.
            brokers = self._client.describe_cluster()["brokers"]
            live = [_address(each["host"], each["port"]) for each in brokers if not each.get("is_fenced")]
            with self._connect(live) as client:
                return client.list_group_offsets({group: None})[group]

        offsets = self._retrying(f"read the offsets of group {group} from", ask)
        return {
            tuple(partition): (at.offset, at.metadata) for partition, at in offsets.items() if at.offset >= 0
        }

    def check_group(self) -> None:
        """Faust would ask for ever, in silence, to join a group that it may not."""
        try:
            self._client.list_group_offsets({self.settings.group: None})
        except GroupAuthorizationFailedError:
            raise ArmstreamError(f"Kafka's ACLs do not allow Read on group {self.settings.group}") from None
        except KafkaError as error:
            log.debug("the group has no coordinator yet: %s", error)

    def create_missing_topics(self, shards: int | None = None, replicas: int | None = None) -> int:
        """Create what a deployment needs, check what was there, and return the number of shards."""
        topics = self.settings.topics
        self._refuse_inherited_decisions()
        # The shard log goes first: if two workers race with different counts, it decides for both.
        shard_log = _FOREVER | _STAMPED | _LARGE
        created = self._create({topics.shards: (shards or DEFAULT_SHARDS, shard_log)}, replicas)
        count = created[topics.shards].partitions
        if shards not in (None, count):
            raise ArmstreamError(
                f"this deployment was created with {count} shards, and cannot change to {shards}"
            )
        inputs = dict.fromkeys([topics.exposures, topics.outcomes], (count, _STAMPED))
        self._create(inputs, replicas)
        largest_event = max(int(each["max.message.bytes"]) for each in self._configs(inputs).values())
        fixed = {
            topics.shards: (count, shard_log),
            topics.snapshots: (count, _COMPACTED),
            topics.tallies: (1, _FOREVER | _LARGE),
            topics.policies: (1, _COMPACTED),
            topics.replies: (1, _LARGE | {"retention.ms": 600_000, "segment.ms": 600_000}),
        }
        free: dict[str, tuple[int, Configs]] = {
            topics.decisions: (count, _LARGE),
            topics.dead_letters: (1, _FOREVER | {"max.message.bytes": max(MAX_RECORD_BYTES, largest_event)}),
        }
        facts = self._create(fixed | free, replicas)
        for name, found in self._configs(fixed).items():
            partitions, wanted = fixed[name]
            if facts[name].partitions != partitions:
                raise ArmstreamError(
                    f"topic {name} has {facts[name].partitions} partitions and must have {partitions} "
                    f"({topics.shards} has {count}); the partitions of armstream's own topics cannot change"
                )
            _check_configs(name, found, wanted)
        for name, found in self._configs(free).items():
            _check_record_size(name, found, MIN_OUTPUT_RECORD_BYTES)
            if name == topics.dead_letters and "compact" in found["cleanup.policy"]:
                raise ArmstreamError(f"topic {name} is compacted, so it would lose or refuse dead letters")
        return count

    def max_record_bytes(self, topic: str) -> int:
        return int(self._configs([topic])[topic]["max.message.bytes"])

    def _refuse_inherited_decisions(self) -> None:
        topics = self.settings.topics
        facts = self.describe([topics.shards, topics.decisions])
        if topics.shards in facts or topics.decisions not in facts:
            return
        partitions = [(topics.decisions, number) for number in range(facts[topics.decisions].partitions)]
        if any(offsets.stop for offsets in self.offset_ranges(partitions).values()):
            raise ArmstreamError(
                f"topic {topics.decisions} has been written to before; a new deployment's decision ids start "
                "again, and readers would take them for repeats, so give it a new decisions topic"
            )

    def _connect(self, brokers: list[str]) -> Any:
        return KafkaAdminClient(
            **self.settings.connection() | {"bootstrap_servers": brokers},
            bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
            request_timeout_ms=REQUEST_TIMEOUT_MS,
            reconnect_backoff_max_ms=1_000,
        )

    def _retrying(self, action: str, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + PATIENCE_S
        with self.translating(action):
            while True:
                try:
                    return call()
                except KafkaError as error:
                    if not error.retriable or time.monotonic() > deadline:
                        raise
                time.sleep(RETRY_PAUSE_S)

    def _facts(self, topics: list[str], *, must_exist: bool) -> dict[str, TopicFacts]:
        facts = {}
        for topic in self._client.describe_topics(topics):
            if not topic["error_code"]:
                if not topic.get("topic_id"):
                    raise ArmstreamError(
                        "this broker gives topics no ids; armstream needs Kafka 2.8 or later"
                    )
                facts[topic["name"]] = TopicFacts(str(topic["topic_id"]), len(topic["partitions"]))
            elif must_exist or topic["error_code"] != UnknownTopicOrPartitionError.errno:
                raise for_code(topic["error_code"])(topic["name"])
        return facts

    def _configs(self, topics: Iterable[str]) -> dict[str, dict[str, str]]:
        resources = [ConfigResource("topic", topic) for topic in topics]

        def ask() -> dict[str, dict[str, str]]:
            found = self._client.describe_configs(resources, config_filter="all")["topic"]
            # kafka-python hides the error of a topic that is refused, or that this broker does not know yet.
            if hidden := [name for name, configs in found.items() if not configs]:
                raise _HiddenConfigsError(f"{hidden[0]} shows none; is DescribeConfigs allowed on it?")
            return {name: {key: each["value"] for key, each in found[name].items()} for name in found}

        return self._retrying("read topic settings from", ask)

    def _create(self, wanted: dict[str, tuple[int, Configs]], replicas: int | None) -> dict[str, TopicFacts]:
        present = self.describe(wanted)
        for name in wanted:
            if name not in present:
                self._retrying(
                    f"create topic {name} on", partial(self._create_topic, name, *wanted[name], replicas)
                )
        if len(present) == len(wanted):
            return present
        with self.translating("create topics on"):
            self._client.wait_for_topics(list(wanted))
        return self._retrying("create topics on", lambda: self._facts(list(wanted), must_exist=True))

    def _create_topic(self, name: str, partitions: int, configs: Configs, replicas: int | None) -> None:
        """The controller is asked for the most replicas first: it also counts brokers that are down now."""
        for copies in [replicas] if replicas else range(SAFE_REPLICAS, 0, -1):
            safety = {"min.insync.replicas": max(1, copies - 1), "unclean.leader.election.enable": "false"}
            texts = {key: str(value) for key, value in (configs | safety).items()}
            layout = {"num_partitions": partitions, "replication_factor": copies, "configs": texts}
            answer = self._client.create_topics({name: layout}, raise_errors=False)["topics"][0]
            if not answer["error_code"]:
                log.info("created topic %s: partitions %d, replicas %d", name, partitions, copies)
            if answer["error_code"] in (0, TopicAlreadyExistsError.errno):
                return
            if answer["error_code"] != InvalidReplicationFactorError.errno:
                break
        raise for_code(answer["error_code"])(answer["error_message"])


class _HiddenConfigsError(KafkaError):  # type: ignore[misc]
    retriable = True


def _check_configs(topic: str, found: dict[str, str], wanted: Configs) -> None:
    """One of armstream's own topics may have been made by hand, with the broker's defaults."""
    for key in ("cleanup.policy", "message.timestamp.type"):
        if key in wanted and found[key] != wanted[key]:
            raise ArmstreamError(f"topic {topic} has {key}={found[key]} and must have {wanted[key]}")
    _check_record_size(topic, found, MAX_RECORD_BYTES)
    for key in ("retention.ms", "retention.bytes"):
        if wanted.get(key) == -1 and found[key] != "-1":
            log.warning("topic %s has %s=%s; what expires cannot be replayed", topic, key, found[key])


def _check_record_size(topic: str, found: dict[str, str], least: int) -> None:
    if int(size := found["max.message.bytes"]) < least:
        raise ArmstreamError(f"topic {topic} has max.message.bytes={size} and must have at least {least}")


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _find_broker(settings: KafkaSettings) -> str:
    """A broker that lets us in, or the reason why none does. The libraries' bootstraps drop that reason."""
    given = ",".join(settings.brokers)
    try:
        answered, advertised = await _first_to_answer(settings, settings.brokers)
    except UnavailableError as error:
        raise UnavailableError(f"cannot connect to Kafka at {given}: {error}") from None
    try:
        if advertised and answered not in advertised:
            await _first_to_answer(settings, advertised)
    except UnavailableError as error:
        raise UnavailableError(
            f"Kafka at {given} sends clients on to {','.join(advertised)} (its advertised.listeners): {error}"
        ) from None
    return answered


async def _first_to_answer(settings: KafkaSettings, brokers: Sequence[str]) -> tuple[str, list[str]]:
    causes = set()
    for attempt in asyncio.as_completed([_ask_for_brokers(settings, broker) for broker in brokers]):
        try:
            return await attempt
        except (OSError, aiokafka_errors.KafkaError) as error:
            causes.add(_cause(error, settings.security))
    raise UnavailableError("; ".join(sorted(causes)))


async def _ask_for_brokers(settings: KafkaSettings, broker: str) -> tuple[str, list[str]]:
    host, port, _ = get_ip_port_afi(broker)
    options = settings.connection()
    del options["bootstrap_servers"]
    async with asyncio.timeout(CONNECT_TIMEOUT_MS / 1000):
        connection = await create_conn(host, port, **options)
        try:
            metadata = await connection.send(MetadataRequest([]))
        finally:
            connection.close()
    return broker, [_address(host, port) for _, host, port, *_ in metadata.brokers]


def _cause(error: BaseException, security: Security) -> str:
    if isinstance(error, aiokafka_errors.KafkaConnectionError):
        error = error.__cause__ or error
    match error:
        case TimeoutError():
            return f"no answer in {CONNECT_TIMEOUT_MS // 1000} s"
        case ssl.SSLCertVerificationError() as refusal:
            return f"its certificate is not trusted ({refusal.verify_message.rstrip('.')}); see --tls-ca-file"
        case ssl.SSLError() as alert if "ALERT" in (alert.reason or ""):
            return f"it refused our side of TLS ({alert.reason}); see --tls-cert-file"
        case socket.gaierror() as lookup:
            return f"the host's name was not found ({lookup.strerror})"
        case OSError(errno=errno.ECONNREFUSED | errno.EHOSTUNREACH | errno.ENETUNREACH as number):
            return os.strerror(number).lower()
        case aiokafka_errors.SaslAuthenticationFailed():
            return f"it refused the username or password ({security.sasl_mechanism})"
        case aiokafka_errors.UnsupportedSaslMechanismError():
            return f"it does not offer {security.sasl_mechanism}; see --sasl-mechanism"
        case aiokafka_errors.IllegalSaslStateError():
            return "it does not use SASL; see --security-protocol"
        case OSError() if str(error).startswith("Multiple exceptions"):  # one for each address of a name
            return "none of the host's addresses takes a connection"
    also = ", and does it trust the client's certificate (--tls-cert-file)" if security.uses_tls else ""
    return f"it closed the connection; is it a {security.protocol} listener (--security-protocol){also}?"
