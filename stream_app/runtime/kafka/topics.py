"""The topics that a deployment needs, and their settings."""

import logging

from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka.admin import Admin, Configs
from stream_app.runtime.kafka.settings import DEFAULT_SHARDS

log = logging.getLogger(__name__)

MAX_RECORD_BYTES = 8 * 1024 * 1024
MIN_OUTPUT_RECORD_BYTES = 1_000_000
# Of the notifications' ledger, in the first partition of the snapshots topic.
LEDGER_PREFIX = b"notified/"
_STAMPED: Configs = {"message.timestamp.type": "LogAppendTime"}
_LARGE: Configs = {"max.message.bytes": MAX_RECORD_BYTES}
_FOREVER: Configs = {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
# Small, short-lived segments, because the cleaner never touches the newest and a restart reads it all.
_COMPACTED = _LARGE | {
    "cleanup.policy": "compact",
    "segment.bytes": 50 * 1024 * 1024,  # the least that Confluent Cloud takes
    "segment.ms": 600_000,
    "min.cleanable.dirty.ratio": 0.1,
}


def create_snapshots_topic(admin: Admin, shards: int, replicas: int | None) -> None:
    admin.create({admin.settings.topics.snapshots: (shards, _COMPACTED)}, replicas)


def create_missing_topics(
    admin: Admin, shards: int | None = None, replicas: int | None = None, *, continues_ids: bool = False
) -> int:
    """Create what a deployment needs, check what was there, and return the number of shards.

    One that `continues_ids` of another's decisions may also have its decisions topic.
    """
    topics = admin.settings.topics
    if not continues_ids:
        _refuse_inherited_decisions(admin)
    _refuse_compaction(admin)
    # The shard log goes first: if two workers race with different counts, it decides for both.
    shard_log = _FOREVER | _STAMPED | _LARGE
    created = admin.create({topics.shards: (shards or DEFAULT_SHARDS, shard_log)}, replicas)
    count = created[topics.shards].partitions
    if shards not in (None, count):
        raise ArmstreamError(
            f"this deployment was created with {count} shards, and cannot change to {shards}"
        )
    inputs = dict.fromkeys([topics.exposures, topics.outcomes], (count, _STAMPED))
    admin.create(inputs, replicas)
    of_inputs = admin.configs(inputs).values()
    largest_event = max(int(each["max.message.bytes"]) for each in of_inputs)
    # A dead letter is a copy of a record, personal data and all, so it expires as the records do.
    expiries_ms = [ms for each in of_inputs if (ms := int(each["retention.ms"])) >= 0]
    letters: Configs = {
        "cleanup.policy": "delete",
        "retention.ms": min(expiries_ms, default=-1),
        "max.message.bytes": max(MAX_RECORD_BYTES, largest_event),
    }
    fixed = {
        topics.shards: (count, shard_log),
        topics.snapshots: (count, _COMPACTED),
        topics.tallies: (1, _FOREVER | _LARGE),
        topics.policies: (1, _COMPACTED),
        topics.replies: (1, _LARGE | {"retention.ms": 600_000, "segment.ms": 600_000}),
    }
    free: dict[str, tuple[int, Configs]] = {
        topics.decisions: (count, _LARGE),
        topics.dead_letters: (1, letters),
    }
    facts = admin.create(fixed | free, replicas)
    for name, found in admin.configs(fixed).items():
        partitions, wanted = fixed[name]
        if facts[name].partitions != partitions:
            raise ArmstreamError(
                f"topic {name} has {facts[name].partitions} partitions and must have {partitions} "
                f"({topics.shards} has {count}); the partitions of armstream's own topics cannot change"
            )
        _check_configs(name, found, wanted)
    for name, found in admin.configs(free).items():
        _check_record_size(name, found, MIN_OUTPUT_RECORD_BYTES)
        if name == topics.dead_letters and expiries_ms and found["retention.ms"] == "-1":
            log.warning(
                "topic %s has retention.ms=-1, so unless --retention cuts it, it keeps copies of refused "
                "records after the inputs have expired; set its retention.ms to %d",
                name,
                min(expiries_ms),
            )
    _create_notifications_topic(admin, replicas)
    return count


def _create_notifications_topic(admin: Admin, replicas: int | None) -> None:
    """A deployment works without it, as one must whose ACLs name only the other topics."""
    topic = admin.settings.topics.notifications
    try:
        admin.create({topic: (1, {})}, replicas)
    except UnavailableError as error:
        log.warning("going on without topic %s: %s", topic, error)


def _refuse_compaction(admin: Admin) -> None:
    topics = admin.settings.topics
    harms = {
        topics.exposures: "lose exposures that share a key, and refuse those that have none",
        topics.outcomes: "lose outcomes that share a key, and refuse those that come by HTTP",
        topics.decisions: "keep only a unit's last decision",
        topics.dead_letters: "lose or refuse dead letters",
    }
    if present := admin.describe(harms):
        for name, found in admin.configs(present).items():
            if "compact" in found["cleanup.policy"]:
                raise ArmstreamError(
                    f"topic {name} is compacted, so it would {harms[name]}; it needs cleanup.policy=delete"
                )


def _refuse_inherited_decisions(admin: Admin) -> None:
    topics = admin.settings.topics
    facts = admin.describe([topics.shards, topics.decisions])
    if topics.shards in facts or topics.decisions not in facts:
        return
    partitions = [(topics.decisions, number) for number in range(facts[topics.decisions].partitions)]
    if any(offsets.stop for offsets in admin.offset_ranges(partitions).values()):
        raise ArmstreamError(
            f"topic {topics.decisions} has been written to before; a new deployment's decision ids start "
            "again, and readers would take them for repeats, so give it a new decisions topic"
        )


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
