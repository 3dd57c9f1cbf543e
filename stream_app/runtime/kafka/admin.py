"""Creates and inspects a deployment's topics, through kafka-python. Every call blocks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import KafkaError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka.settings import DEFAULT_SHARDS, KafkaSettings

CONNECT_TIMEOUT_MS = 6_000
REQUEST_TIMEOUT_MS = 15_000
MAX_RECORD_BYTES = 8 * 1024 * 1024
SAFE_REPLICAS = 3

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
        with self.translating("connect to"):
            self._client = KafkaAdminClient(
                **settings.connection(),
                bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
                request_timeout_ms=REQUEST_TIMEOUT_MS,
                reconnect_backoff_max_ms=1_000,
            )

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
        facts = {}
        with self.translating("describe topics of"):
            for topic in self._client.describe_topics(list(topics)):
                if not topic["error_code"]:
                    facts[topic["name"]] = TopicFacts(str(topic["topic_id"]), len(topic["partitions"]))
                elif topic["error_code"] != UnknownTopicOrPartitionError.errno:
                    raise for_code(topic["error_code"])(topic["name"])
        return facts

    def offset_ranges(self, partitions: Iterable[Partition]) -> dict[Partition, range]:
        """From each partition's first retained offset to its end."""
        asked = [TopicPartition(*partition) for partition in partitions]
        if not asked:
            return {}
        with self.translating("list offsets of"):
            first, end = (
                self._client.list_partition_offsets(dict.fromkeys(asked, spec))
                for spec in (OffsetSpec.EARLIEST, OffsetSpec.LATEST)
            )
        return {(each.topic, each.partition): range(first[each].offset, end[each].offset) for each in asked}

    def committed(self) -> dict[Partition, tuple[int, str]]:
        """The workers' committed offsets, each with the id of the topic that it was taken on."""
        with self.translating("read committed offsets from"):
            offsets = self._client.list_group_offsets({self.settings.group: None})[self.settings.group]
        return {
            tuple(partition): (at.offset, at.metadata) for partition, at in offsets.items() if at.offset >= 0
        }

    def create_missing_topics(self, shards: int | None = None, replicas: int | None = None) -> int:
        """Create what a deployment needs, check what was there, and return the number of shards."""
        topics = self.settings.topics
        # The shard log goes first: if two workers race with different counts, it decides for both.
        self._create({topics.shards: (shards or DEFAULT_SHARDS, _FOREVER | _STAMPED | _LARGE)}, replicas)
        count = self.describe([topics.shards])[topics.shards].partitions
        if shards not in (None, count):
            raise ArmstreamError(
                f"this deployment was created with {count} shards, and cannot change to {shards}"
            )
        self._create({topics.exposures: (count, _STAMPED), topics.outcomes: (count, _STAMPED)}, replicas)
        largest_event = self._largest_record_bytes([topics.exposures, topics.outcomes])
        fixed = {
            topics.snapshots: (count, _COMPACTED),
            topics.tallies: (1, _FOREVER | _LARGE),
            topics.policies: (1, _COMPACTED),
            topics.replies: (1, _LARGE | {"retention.ms": 600_000, "segment.ms": 600_000}),
        }
        free: dict[str, tuple[int, Configs]] = {
            topics.decisions: (count, {}),
            topics.dead_letters: (1, _FOREVER | {"max.message.bytes": max(MAX_RECORD_BYTES, largest_event)}),
        }
        self._create(fixed | free, replicas)
        for name, facts in self.describe(fixed).items():
            if facts.partitions != fixed[name][0]:
                raise ArmstreamError(
                    f"topic {name} has {facts.partitions} partitions and must have {fixed[name][0]} "
                    f"({topics.shards} has {count}); the partitions of armstream's own topics cannot change"
                )
        return count

    def _largest_record_bytes(self, topics: list[str]) -> int:
        key = "max.message.bytes"
        with self.translating("describe topics of"):
            resources = [ConfigResource("topic", topic, {key: None}) for topic in topics]
            configs = self._client.describe_configs(resources, config_filter="all")["topic"]
        return max(int(config[key]["value"]) for config in configs.values())

    def _create(self, wanted: dict[str, tuple[int, Configs]], replicas: int | None) -> None:
        present = self.describe(wanted)
        for name, (partitions, configs) in wanted.items():
            if name in present:
                continue
            with self.translating(f"create topic {name} on"):
                replicas = replicas or min(SAFE_REPLICAS, len(self._client.describe_cluster()["brokers"]))
                safety = {
                    "min.insync.replicas": max(1, replicas - 1),
                    "unclean.leader.election.enable": "false",
                }
                texts = {key: str(value) for key, value in (configs | safety).items()}
                with suppress(TopicAlreadyExistsError):
                    self._client.create_topics(
                        {
                            name: {
                                "num_partitions": partitions,
                                "replication_factor": replicas,
                                "configs": texts,
                            }
                        }
                    )
        if len(present) < len(wanted):
            with self.translating("create topics on"):
                self._client.wait_for_topics(list(wanted))
