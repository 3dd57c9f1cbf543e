"""Which records of which topics a retention removes."""

import logging

from stream_app.engine.log.savepoints import Savepoint
from stream_app.engine.writes import Partition
from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.settings import KafkaSettings, Topics

log = logging.getLogger(__name__)

# A broker looks for segments to delete every five minutes, and keeps the files of each open until then.
SHORTEST_SEGMENT_MS = 10_000


def own_inputs(settings: KafkaSettings) -> list[str]:
    """An input with another name is the user's, and may have other readers."""
    usual, topics = Topics.named(settings.group), settings.topics
    return [name for name in (topics.exposures, topics.outcomes) if name in (usual.exposures, usual.outcomes)]


def removable_ends(admin: Admin) -> dict[str, list[int]]:
    """Outputs go up to their ends, and inputs as far as they have been read."""
    inputs, outputs = own_inputs(admin.settings), _outputs(admin.settings)
    facts, committed = admin.describe([*inputs, *outputs]), admin.committed()
    partitions = [(name, number) for name, topic in facts.items() for number in range(topic.partitions)]
    offsets = admin.offset_ranges(partition for partition in partitions if partition[0] in outputs)
    ends = committed | {partition: (kept.stop, facts[partition[0]].id) for partition, kept in offsets.items()}
    found: dict[str, list[int]] = {topic.id: [] for topic in facts.values()}
    for partition in partitions:
        (end, its_id), topic_id = ends.get(partition, (0, "")), facts[partition[0]].id
        found[topic_id].append(end if its_id == topic_id else 0)
    return found


def remove_before(admin: Admin, savepoint: Savepoint) -> None:
    topics = admin.settings.topics
    starts: dict[Partition, int] = {(topics.tallies, 0): savepoint.position}
    starts |= {(topics.shards, shard): barrier for shard, barrier in enumerate(savepoint.barriers)}
    for name, topic in admin.describe([*own_inputs(admin.settings), *_outputs(admin.settings)]).items():
        starts |= {(name, number): end for number, end in enumerate(savepoint.ends.get(topic.id, ()))}
    retained = admin.offset_ranges(starts)
    admin.remove_records({each: start for each, start in starts.items() if start > retained[each].start})


def shorten_segments(admin: Admin, most_ms: int) -> None:
    settings, topics, most_ms = admin.settings, admin.settings.topics, max(most_ms, SHORTEST_SEGMENT_MS)
    present = admin.describe([topics.shards, topics.tallies, *own_inputs(settings), *_outputs(settings)])
    for name, found in admin.configs(present).items():
        if int(found.get("segment.ms") or 0) > most_ms:
            try:
                admin.alter(name, {"segment.ms": most_ms})
            except UnavailableError as error:
                log.warning("%s; what is cut stays in the brokers' files until its segment ends", error)


def _outputs(settings: KafkaSettings) -> list[str]:
    return [settings.topics.decisions, settings.topics.dead_letters, settings.topics.replies]
