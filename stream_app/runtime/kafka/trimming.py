"""Which records of which topics a retention removes."""

import logging
from collections.abc import Iterable

from stream_app.engine.log.savepoints import Savepoint
from stream_app.engine.writes import Partition
from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.pinning import NAMED_BY_USERS
from stream_app.runtime.kafka.settings import KafkaSettings, Topics

log = logging.getLogger(__name__)

# Kafka frees whole segments, so they must be short beside the time between cuts.
SEGMENTS_IN_A_RETENTION = 16
# A broker looks for segments to delete every five minutes, and keeps the files of each open until then.
SHORTEST_SEGMENT_MS = 10_000


def own_inputs(settings: KafkaSettings) -> list[str]:
    """An input with another name is the user's, and may have other readers."""
    usual, topics = Topics.named(settings.group), settings.topics
    return [name for name in (topics.exposures, topics.outcomes) if name in (usual.exposures, usual.outcomes)]


def left_alone(admin: Admin, sources: Iterable[str]) -> list[str]:
    """Topics with units' ids that no cut reaches: the user's, and those left behind by a change of topics."""
    settings, usual = admin.settings, Topics.named(admin.settings.group)
    former = admin.describe(getattr(usual, role) for role in NAMED_BY_USERS)
    having_ids = {settings.topics.exposures, settings.topics.outcomes, *sources, *former}
    return sorted(having_ids - {*own_inputs(settings), *_outputs(settings)})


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


def fit_segments(admin: Admin, old_ms: int, new_ms: int) -> None:
    """It lowers a topic's setting, and raises or removes only one that it made for the old retention."""
    settings, topics = admin.settings, admin.settings.topics
    made, wanted = (ms and max(ms // SEGMENTS_IN_A_RETENTION, SHORTEST_SEGMENT_MS) for ms in (old_ms, new_ms))
    cut = [topics.shards, topics.tallies, topics.decisions, topics.dead_letters, *own_inputs(settings)]
    for name, found in admin.configs(admin.describe(cut)).items():
        now = int(found.get("segment.ms") or 0)
        if now != wanted and (0 < wanted < now or 0 < made == now):
            try:
                admin.alter(name, {"segment.ms": wanted or None})
            except UnavailableError as error:
                log.warning("%s; what is cut stays in the brokers' files until its segment ends", error)


def _outputs(settings: KafkaSettings) -> list[str]:
    return [settings.topics.decisions, settings.topics.dead_letters, settings.topics.replies]
