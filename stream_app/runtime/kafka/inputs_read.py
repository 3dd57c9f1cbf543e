"""How far a deployment has read its inputs: by offset, and by time, which also holds in a mirror."""

from bisect import bisect_left
from collections.abc import Mapping

from stream_app.engine.log.records import TopicStart
from stream_app.engine.writes import Commit, Partition
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.deployment import InputOffsets
from stream_app.runtime.kafka.admin import Admin


def offsets_of(commits: Mapping[Partition, Commit], starts: Mapping[str, TopicStart]) -> InputOffsets:
    offsets = {start.topic_id: dict(enumerate(start.offsets)) for start in starts.values()}
    for (_, number), (offset, topic_id) in commits.items():
        own = offsets.setdefault(topic_id, {})
        own[number] = max(offset, own.get(number, 0))
    return offsets


def read_until_ms(admin: Admin, inputs: list[str], offsets: InputOffsets, watermark_ms: int) -> int:
    """The time from which reading again would pass over no unread record, and repeat the fewest."""
    facts = admin.describe(inputs, or_forbidden=True)
    if len(facts) < len(inputs):
        return watermark_ms
    read = {
        (name, number): offsets.get(topic.id, {}).get(number, 0)
        for name, topic in facts.items()
        for number in range(topic.partitions)
    }

    def is_far_enough(since_ms: int) -> bool:
        """It repeats nothing, or a later time would pass over something."""
        now, later = (admin.offsets_from(list(read), ms) for ms in (since_ms, since_ms + 1))
        return all(now[p] >= read[p] for p in read) or any(later[p] > read[p] for p in read)

    if is_far_enough(watermark_ms):
        return watermark_ms
    return watermark_ms + bisect_left(range(watermark_ms, wall_ms()), True, key=is_far_enough)
