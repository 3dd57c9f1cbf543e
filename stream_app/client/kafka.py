"""Sends events and reads decisions through Kafka. Other keyword arguments go to kafka-python."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import CommitFailedError, KafkaError, RebalanceInProgressError
from kafka.structs import OffsetAndMetadata

from stream_app.client.base import Connection, Tracker
from stream_app.client.events import Decision, Outcome
from stream_app.errors import ArmstreamError, FormatError, UnavailableError
from stream_app.model.encoding import Arm, Attributes, Number, Time, Unit, encode_exposures, encode_outcome
from stream_app.model.events import encode

# Starts the metadata of a committed offset, and gives its format's version.
METADATA_PREFIX = "armstream1:"
MAX_DECISIONS_A_POLL = 5_000

NewestIds = dict[int, tuple[int, int]]  # by shard: the position and row of its newest decision

_decode_decision = msgspec.json.Decoder(Decision).decode


@contextmanager
def _translating(action: str) -> Iterator[None]:
    try:
        yield
    except KafkaError as error:
        raise UnavailableError(f"cannot {action}: {error}") from None


class EventProducer(Tracker):
    """Sends in the background. `flush` and `close` raise if any event was not stored."""

    def __init__(
        self,
        bootstrap_servers: str | Sequence[str],
        *,
        topic_prefix: str = "armstream",
        exposures_topic: str | None = None,
        outcomes_topic: str | None = None,
        **options: Any,
    ) -> None:
        self._exposures_topic = exposures_topic or f"{topic_prefix}.exposures"
        self._outcomes_topic = outcomes_topic or f"{topic_prefix}.outcomes"
        self._failed, self._last_error = 0, ""
        defaults = {
            "acks": "all",
            "linger_ms": 5,
            # With it, one refused batch ends the producer for good. A repeated event counts once anyway.
            "enable_idempotence": False,
            # A topic that the broker made up for us would lack the settings that a worker gives it.
            "allow_auto_create_topics": False,
        }
        with _translating("connect to Kafka"):
            self._producer = KafkaProducer(bootstrap_servers=bootstrap_servers, **defaults | options)

    def expose(
        self,
        experiment: str,
        unit: Unit,
        *,
        ts: Time = None,
        arm: Arm = None,
        propensity: Number = None,
        attributes: Attributes = None,
    ) -> None:
        """The decision comes on the decisions topic. Only an external experiment takes an `arm`."""
        [exposure] = encode_exposures(experiment, [unit], ts, [arm], [propensity], [attributes])
        self.send(self._exposures_topic, exposure)

    def track_many(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self.send(self._outcomes_topic, encode_outcome(outcome))

    def send(self, topic: str, event: bytes) -> None:
        """An event that is JSON already."""
        with _translating(f"write to topic {topic}"):
            self._producer.send(topic, event).add_errback(self._note_failure)

    def flush(self, timeout: float | None = None) -> None:
        with _translating("flush events to Kafka"):
            self._producer.flush(timeout)
        if self._failed:
            failed, self._failed = self._failed, 0
            raise UnavailableError(f"Kafka did not acknowledge {failed:,} of the events: {self._last_error}")

    def close(self, timeout: float | None = None) -> None:
        try:
            self.flush(timeout)
        finally:
            self._producer.close(timeout)

    def _note_failure(self, error: BaseException) -> None:
        self._failed, self._last_error = self._failed + 1, str(error)


@dataclass
class _Progress:
    next_offset: int = -1
    newest: NewestIds = field(default_factory=dict)
    committed: bool = False


class DecisionReader(Connection):
    """Gives each decision once. Use it from one thread.

    A shard writes its decisions in the order of their ids, and after a crash goes back and writes some
    again. So a repeat is any id that is not above the shard's newest, and one id for each shard is all that
    is kept. With a `group_id` those ids are committed with the offsets, for whoever reads next.
    """

    def __init__(
        self,
        bootstrap_servers: str | Sequence[str],
        *,
        topic_prefix: str = "armstream",
        decisions_topic: str | None = None,
        group_id: str | None = None,
        **options: Any,
    ) -> None:
        self._topic = decisions_topic or f"{topic_prefix}.decisions"
        self._in_group = group_id is not None
        self._progress: dict[TopicPartition, _Progress] = {}
        self._undelivered: deque[Decision] = deque()  # the rest of a batch, when a loop was left early
        defaults = {"auto_offset_reset": "earliest", "allow_auto_create_topics": False}
        with _translating(f"read topic {self._topic}"):
            self._consumer = consumer = KafkaConsumer(
                self._topic,
                bootstrap_servers=bootstrap_servers,
                group_id=group_id,
                enable_auto_commit=False,
                **defaults | options,
            )
            if not consumer.partitions_for_topic(self._topic):
                self.close()
                raise ArmstreamError(
                    f"topic {self._topic} does not exist; start a worker, or check the prefix"
                )
            # So that "latest" means now, and an exposure that is sent next gets its decision.
            for partition in consumer.assignment():
                consumer.position(partition)

    def __iter__(self) -> Iterator[Decision]:
        """Decisions for ever. A batch is committed once the loop has handled all of it."""
        while True:
            while self._undelivered:
                yield self._undelivered.popleft()
            self.commit()
            self._undelivered += self.poll()

    def poll(self, timeout: float = 1.0) -> list[Decision]:
        """The next decisions, or none after `timeout` seconds."""
        decisions = list(self._undelivered)
        if decisions:
            self._undelivered.clear()
            return decisions
        with _translating(f"read topic {self._topic}"):
            fetched = self._consumer.poll(int(timeout * 1000), MAX_DECISIONS_A_POLL)
            try:
                # All that can fail comes before any id is noted as seen.
                batches = [self._open(partition, records) for partition, records in fetched.items()]
            except BaseException:
                for partition, records in fetched.items():
                    self._consumer.seek(partition, records[0].offset)
                raise
        for (progress, placed), records in zip(batches, fetched.values(), strict=True):
            for decision, shard, place in placed:
                if place > progress.newest.get(shard, (-1, -1)):
                    progress.newest[shard] = place
                    decisions.append(decision)
            progress.next_offset, progress.committed = records[-1].offset + 1, False
        return decisions

    def commit(self) -> None:
        """Record that every decision from `poll` so far is handled. It does nothing without a group."""
        if not self._in_group or self._undelivered:
            return
        owned = self._consumer.assignment()
        offsets = {
            partition: OffsetAndMetadata(
                progress.next_offset, METADATA_PREFIX + encode(progress.newest).decode(), -1
            )
            for partition, progress in self._progress.items()
            if partition in owned and progress.next_offset >= 0 and not progress.committed
        }
        if not offsets:
            return
        with _translating(f"commit offsets of topic {self._topic}"):
            try:
                self._consumer.commit(offsets)
            except (CommitFailedError, RebalanceInProgressError):
                return  # the group is changing: the next commit tries again, or a new owner reads them again
        for partition in offsets:
            self._progress[partition].committed = True

    def close(self) -> None:
        self._consumer.close(autocommit=False)

    def _open(
        self, partition: TopicPartition, records: list[Any]
    ) -> tuple[_Progress, list[tuple[Decision, int, tuple[int, int]]]]:
        # Kept by partition: when the topic grows, a shard's later decisions can be read first.
        progress = self._progress.setdefault(partition, _Progress())
        if self._in_group and records[0].offset != progress.next_offset:
            for shard, place in self._committed_newest(partition).items():
                progress.newest[shard] = max(place, progress.newest.get(shard, place))
        placed = []
        for record in records:
            try:
                decision = _decode_decision(record.value or b"")
                shard, position, row = map(int, (decision.id or "").split("-"))
            except ValueError as error:
                raise FormatError(
                    f"offset {record.offset} of {self._topic}[{partition.partition}] is no decision: {error}"
                ) from None
            placed.append((decision, shard, (position, row)))
        return progress, placed

    def _committed_newest(self, partition: TopicPartition) -> NewestIds:
        committed = self._consumer.committed(partition, metadata=True)
        if committed is None or not (committed.metadata or "").startswith(METADATA_PREFIX):
            return {}
        return msgspec.json.decode(committed.metadata.removeprefix(METADATA_PREFIX), type=NewestIds)
