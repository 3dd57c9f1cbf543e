"""Topics that are being restored. A marker goes first and the checkpoint last. Any step may be repeated."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple

from stream_app.engine.log.records import TopicStart
from stream_app.engine.log.rows import CHECKPOINT_KEY
from stream_app.engine.route.reading import TopicFacts
from stream_app.engine.writes import Partition
from stream_app.errors import ArmstreamError
from stream_app.runtime.destination import Destination, Origin
from stream_app.runtime.kafka import bookmarks
from stream_app.runtime.kafka.deployment import RESTORE_KEY, KafkaDeployment
from stream_app.runtime.kafka.pinning import pin
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.topics import create_missing_topics, create_snapshots_topic

_ELSEWHERE = "restore under a new --topic-prefix"


class KafkaDestination(Destination):
    def __init__(self, settings: KafkaSettings, replicas: int | None) -> None:
        self._deployment = KafkaDeployment(settings, check_topics=False, restores=True)
        self._admin, self._topics, self._replicas = self._deployment.admin, settings.topics, replicas
        self._written: dict[Partition, range] = {}  # of armstream's own topics, before this run

    def begin(self, origin: Origin) -> dict[str, TopicStart]:
        admin, topics, deployment = self._admin, self._topics, self._deployment
        self._refuse_unless_free(origin)
        inputs = self._source_topics(origin)
        create_snapshots_topic(admin, origin.shards, self._replicas)
        deployment.put_snapshot_parts(0, {RESTORE_KEY: origin.checksum})
        create_missing_topics(admin, origin.shards, self._replicas, continues_ids=True)
        own = admin.describe([topics.exposures, topics.outcomes])
        starts = {name: self._start_of(name, facts, origin) for name, facts in (inputs | own).items()}
        commits = {
            (name, number): (offset, start.topic_id)
            for name, start in starts.items()
            for number, offset in enumerate(start.offsets)
        }
        admin.commit(commits)
        deployment.put_snapshot_parts(0, bookmarks.parts_of(commits))
        return {name: starts[name] for name in inputs}

    def put_shard(self, number: int, first_record: bytes, parts: Mapping[bytes, bytes]) -> None:
        self._begin_log((self._topics.shards, number), first_record)
        self._deployment.put_snapshot_parts(number, parts)

    def finish(self, tally_records: Sequence[bytes], policy_rows: Mapping[str, bytes]) -> None:
        deployment, tally_log = self._deployment, (self._topics.tallies, 0)
        self._begin_log(tally_log, tally_records[0])
        # learn drops those that an interrupted run has written too.
        deployment.write(tally_log, [(None, record, []) for record in tally_records[1:]])
        pinned = {CHECKPOINT_KEY: pin(deployment.settings)}
        rows = [(key.encode(), row, pinned.get(key, [])) for key, row in policy_rows.items()]
        deployment.write((self._topics.policies, 0), rows)
        deployment.put_snapshot_parts(0, {RESTORE_KEY: None})

    def close(self) -> None:
        self._deployment.close()

    def _refuse_unless_free(self, origin: Origin) -> None:
        topics, prefix = self._topics, self._deployment.settings.group
        found = self._admin.describe([topics.shards, topics.tallies, topics.policies, topics.snapshots])
        self._written = self._admin.offset_ranges(
            (name, number) for name, facts in found.items() for number in range(facts.partitions)
        )
        unfinished = self._deployment.unfinished_restore()
        if not unfinished and any(offsets.stop for offsets in self._written.values()):
            raise ArmstreamError(f"the topics of {prefix} hold a deployment; {_ELSEWHERE}")
        if unfinished not in (None, origin.checksum):
            raise ArmstreamError(
                f"the topics of {prefix} hold part of another backup; restore that one, or {_ELSEWHERE}"
            )
        if self._admin.members():
            raise ArmstreamError(f"group {prefix} has running workers; stop them, or {_ELSEWHERE}")
        for name in (topics.shards, topics.snapshots):
            if name in found and found[name].partitions != origin.shards:
                raise ArmstreamError(
                    f"topic {name} has {found[name].partitions} partitions, and the backup has "
                    f"{origin.shards} shards; delete the topic, or {_ELSEWHERE}"
                )

    def _source_topics(self, origin: Origin) -> dict[str, TopicFacts]:
        """One that came later would be read from its start, and a mirror's history would count again."""
        found: dict[str, TopicFacts] = {}
        for source in (each for each in origin.sources.sources.values() if each.topic):
            what = f"source {source.name!r}: topic {source.topic}"
            if source.topic in astuple(self._topics):
                raise ArmstreamError(f"{what} would be one of this deployment's own")
            found |= self._admin.describe([source.topic], or_forbidden=True)
            if source.topic not in found:
                raise ArmstreamError(f"{what} does not exist, or Kafka's ACLs hide it; create it first")
        return found

    def _start_of(self, name: str, facts: TopicFacts, origin: Origin) -> TopicStart:
        """A topic that the backup has not read may be a mirror, whose history must not count again."""
        partitions = [(name, number) for number in range(facts.partitions)]
        if (read := origin.input_offsets.get(facts.id)) is None:
            found = self._admin.offsets_from(partitions, origin.read_until_ms)
            return TopicStart(facts.id, [found[each] for each in partitions])
        retained = self._admin.offset_ranges(partitions)
        return TopicStart(facts.id, [read.get(each[1], retained[each].start) for each in partitions])

    def _begin_log(self, log: Partition, record: bytes) -> None:
        if self._written.get(log):
            is_first = [each.value for each in self._deployment.read(log, range(1))] == [record]
        else:
            is_first = self._deployment.send(log, (None, record, [])) == 0
        if not is_first:
            raise ArmstreamError(f"another process has written to topic {log[0]}; {_ELSEWHERE}")
