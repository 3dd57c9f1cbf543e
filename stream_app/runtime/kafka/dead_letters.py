"""A dead letter is the refused record, whole, with headers that say why and where it was."""

from stream_app.engine.events import Problem
from stream_app.runtime.kafka.admin import Partition
from stream_app.runtime.kafka.batches import Message, RawRecord

HEADER_PREFIX = "armstream."
DEAD_LETTER_VERSION = 1


def dead_letter(record: RawRecord, partition: Partition, problem: Problem) -> Message:
    facts = {
        "version": DEAD_LETTER_VERSION,
        "reason": problem.reason,
        "error": problem.describe(),
        "topic": partition[0],
        "partition": partition[1],
        "offset": record.offset,
        "timestamp": record.timestamp,
    }
    headers = [(HEADER_PREFIX + name, str(value).encode()) for name, value in facts.items()]
    return record.key, record.value, [*record.headers, *headers]
