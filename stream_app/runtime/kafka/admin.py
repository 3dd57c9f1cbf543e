"""Inspects, creates and trims topics, through kafka-python. Every call blocks."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import (
    GroupAuthorizationFailedError,
    GroupIdNotFoundError,
    InvalidConfigurationError,
    InvalidReplicationFactorError,
    InvalidRequestError,
    KafkaError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)

from stream_app.engine.route.reading import TopicFacts
from stream_app.engine.writes import Commit, Partition
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.probe import CONNECT_TIMEOUT_MS, find_brokers

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_MS = 15_000
# By default a client can go five minutes without learning that a broker has come back.
METADATA_AGE_MS = 2_000
# Long enough for news of a topic or a leader to reach every broker. A worker's stages retry beyond it.
PATIENCE_S = 3.0
RETRY_PAUSE_S = 0.1
SAFE_REPLICAS = 3
# A deployment works without these, and managed services keep some of them for themselves.
OPTIONAL_KEYS = (
    "segment.bytes",
    "segment.ms",
    "min.cleanable.dirty.ratio",
    "min.insync.replicas",
    "unclean.leader.election.enable",
)
REFUSALS = (PolicyViolationError.errno, InvalidConfigurationError.errno, InvalidRequestError.errno)
# A worker's client id in its group names the newest format that it reads.
MEMBER_ID, OLDER_MEMBER_IDS = "armstream-format-2", ("armstream",)

T = TypeVar("T")
Configs = dict[str, object]


class Admin:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self._brokers: list[str] = []
        self._refused_keys: set[str] = set()
        with self.translating("connect to"):
            self._client = self._connect()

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

    def describe(self, topics: Iterable[str], *, or_forbidden: bool = False) -> dict[str, TopicFacts]:
        """Topics that do not exist are left out."""
        absent = [UnknownTopicOrPartitionError.errno, *[TopicAuthorizationFailedError.errno] * or_forbidden]
        return self._retrying("describe topics of", partial(self._facts, list(topics), absent))

    def offset_ranges(self, partitions: Iterable[Partition]) -> dict[Partition, range]:
        """From each partition's first retained offset to its end."""
        asked = [TopicPartition(*partition) for partition in partitions]
        if not asked:
            return {}
        first, end = self._with_new_client(
            "list offsets of",
            lambda client: [
                client.list_partition_offsets(dict.fromkeys(asked, spec))
                for spec in (OffsetSpec.EARLIEST, OffsetSpec.LATEST)
            ],
        )
        return {(each.topic, each.partition): range(first[each].offset, end[each].offset) for each in asked}

    def offsets_from(self, partitions: Sequence[Partition], since_ms: int) -> dict[Partition, int]:
        return {partition: span.start for partition, span in self.ranges_from(partitions, since_ms).items()}

    def ranges_from(self, partitions: Sequence[Partition], since_ms: int) -> dict[Partition, range]:
        """From each one's first record that is stamped then or later, or else from its end, to its end."""
        asked = [TopicPartition(*partition) for partition in partitions]
        if not asked:
            return {}
        # The ends first, so that a record that comes meanwhile is not passed.
        ends, found = self._with_new_client(
            "list offsets of",
            lambda client: [
                client.list_partition_offsets(dict.fromkeys(asked, spec))
                for spec in (OffsetSpec.LATEST, since_ms)
            ],
        )
        starts = ends | {each: at for each, at in found.items() if at and at.offset >= 0}
        return {(each.topic, each.partition): range(starts[each].offset, ends[each].offset) for each in asked}

    def commit(self, commits: Mapping[Partition, Commit]) -> None:
        """For the workers, of which none may be running."""
        group = self.settings.group
        offsets = {TopicPartition(*each): OffsetAndMetadata(*commit, -1) for each, commit in commits.items()}

        def alter(client: Any) -> Any:
            for partition, error in client.alter_group_offsets(group, offsets).items():
                if error.errno:
                    raise error(partition.topic)
            return {group: None}

        self._ask_coordinator("set the offsets of", alter)

    def committed(self) -> dict[Partition, Commit]:
        """The workers' committed offsets."""
        group = self.settings.group
        offsets = self._ask_coordinator(
            "read the offsets of", lambda client: client.list_group_offsets({group: None})
        )
        return {
            tuple(partition): (at.offset, at.metadata) for partition, at in offsets.items() if at.offset >= 0
        }

    def older_workers(self) -> int:
        """How many of the group's members could not read what this release writes."""
        return sum(member in OLDER_MEMBER_IDS for member in self.members())

    def members(self) -> list[str]:
        """The client ids of the group's members."""
        name = self.settings.group

        def describe(client: Any) -> Any:
            try:
                groups = client.describe_groups([name])
            except GroupAuthorizationFailedError:  # Faust would ask to join for ever, in silence
                raise ArmstreamError(f"Kafka's ACLs do not allow Read on group {name}") from None
            # kafka-python gives the error as text. A group that nobody has joined yet is not found.
            if (error := groups[name]["error"]) and GroupIdNotFoundError.__name__ not in error:
                raise _RetriableError(error)
            return groups

        return [member["client_id"] for member in self._ask_coordinator("describe", describe)["members"]]

    def _ask_coordinator(self, action: str, ask: Callable[[Any], Any]) -> Any:
        group = self.settings.group
        return self._with_new_client(f"{action} group {group} on", ask)[group]

    def _with_new_client(self, action: str, ask: Callable[[Any], T]) -> T:
        """An old one may not know a broker that has come back, may believe one that is cut off, and never
        sees the group's coordinator move."""

        def connect_and_ask() -> T:
            with self._connect() as client:
                return ask(client)

        return self._retrying(action, connect_and_ask)

    def client_options(self) -> dict[str, Any]:
        """For a new client of kafka-python. Its bootstrap would wait its whole time for a silent broker, and
        believe one that is cut off, so it is given one that is neither."""
        with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop
            self._brokers = thread.submit(asyncio.run, find_brokers(self.settings, self._brokers)).result()
        return self.settings.connection() | {"bootstrap_servers": self._brokers[:1]}

    def _connect(self) -> Any:
        return KafkaAdminClient(
            **self.client_options(),
            bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
            request_timeout_ms=REQUEST_TIMEOUT_MS,
            metadata_max_age_ms=METADATA_AGE_MS,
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

    def _facts(self, topics: list[str], absent: Sequence[int] = ()) -> dict[str, TopicFacts]:
        facts = {}
        for topic in self._client.describe_topics(topics):
            if not topic["error_code"]:
                if not topic.get("topic_id"):
                    raise ArmstreamError(
                        "this broker gives topics no ids; armstream needs Kafka 2.8 or later"
                    )
                facts[topic["name"]] = TopicFacts(str(topic["topic_id"]), len(topic["partitions"]))
            elif topic["error_code"] not in absent:
                raise for_code(topic["error_code"])(topic["name"])
        return facts

    def configs(self, topics: Iterable[str]) -> dict[str, dict[str, str]]:
        resources = [ConfigResource("topic", topic) for topic in topics]

        def ask() -> dict[str, dict[str, str]]:
            found = self._client.describe_configs(resources, config_filter="all")["topic"]
            # kafka-python hides the error of a topic that is refused, or that this broker does not know yet.
            if hidden := [name for name, configs in found.items() if not configs]:
                raise _RetriableError(f"{hidden[0]} shows none; is DescribeConfigs allowed on it?")
            return {name: {key: each["value"] for key, each in found[name].items()} for name in found}

        return self._retrying("read topic settings from", ask)

    def alter(self, topic: str, configs: Configs) -> None:
        """None gives a setting back to the broker's default."""
        changes = {key: ("DELETE", None) if value is None else str(value) for key, value in configs.items()}
        resource = ConfigResource("topic", topic, changes)
        action = f"set {', '.join(configs)} of topic {topic} on"
        answer = self._retrying(
            action, lambda: self._client.alter_configs([resource], raise_on_unknown=False)
        )
        if (result := answer["topic"][topic]) != "OK":
            raise UnavailableError(f"cannot {action} Kafka: {result}")

    def remove_records(self, starts: Mapping[Partition, int]) -> None:
        """Those before these offsets."""
        asked = {TopicPartition(*partition): start for partition, start in starts.items()}
        self._retrying("delete records on", lambda: self._client.delete_records(asked))

    def create(self, wanted: dict[str, tuple[int, Configs]], replicas: int | None) -> dict[str, TopicFacts]:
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
        return self._retrying("create topics on", lambda: self._facts(list(wanted)))

    def _create_topic(self, name: str, partitions: int, configs: Configs, replicas: int | None) -> None:
        """The controller is asked for the most replicas first: it also counts brokers that are down now."""
        for copies in [replicas] if replicas else range(SAFE_REPLICAS, 0, -1):
            safety = {"min.insync.replicas": max(1, copies - 1), "unclean.leader.election.enable": "false"}
            ask, wanted = partial(self._ask_to_create, name, partitions, copies), configs | safety
            if (answer := ask(wanted))["error_code"] in REFUSALS:
                self._find_refused_keys(partial(ask, validate_only=True), wanted)
                answer = ask(wanted)
            if not answer["error_code"]:
                log.info("created topic %s: partitions %d, replicas %d", name, partitions, copies)
            if answer["error_code"] in (0, TopicAlreadyExistsError.errno):
                return
            if answer["error_code"] != InvalidReplicationFactorError.errno:
                break
        raise for_code(answer["error_code"])(answer["error_message"])

    def _ask_to_create(
        self, name: str, partitions: int, copies: int, configs: Configs, *, validate_only: bool = False
    ) -> Any:
        texts = {key: str(value) for key, value in configs.items() if key not in self._refused_keys}
        layout = {"num_partitions": partitions, "replication_factor": copies, "configs": texts}
        answers = self._client.create_topics({name: layout}, validate_only=validate_only, raise_errors=False)
        return answers["topics"][0]

    def _find_refused_keys(self, validate: Callable[[Configs], Any], wanted: Configs) -> None:
        """By trying each, since every service words its refusal in its own way."""
        needed = {key: value for key, value in wanted.items() if key not in OPTIONAL_KEYS}
        if (answer := validate(needed))["error_code"] in REFUSALS:
            raise for_code(answer["error_code"])(answer["error_message"])
        for key in sorted(wanted.keys() - needed.keys() - self._refused_keys):
            if validate(needed | {key: wanted[key]})["error_code"] in REFUSALS:
                log.warning("Kafka refuses %s=%s, so new topics have its own value", key, wanted[key])
                self._refused_keys.add(key)


class _RetriableError(KafkaError):  # type: ignore[misc]
    retriable = True
