"""A dead letter is the refused record, whole, with headers that say why and where it was."""

from stream_app.engine.writes import DeadLetter
from stream_app.model.events import MAX_EVENT_BYTES
from stream_app.runtime.kafka.wire.batches import MAX_BATCH_BYTES, batches_of
from stream_app.runtime.kafka.wire.records import KafkaRecord, Message

HEADER_PREFIX = "armstream."
DEAD_LETTER_VERSION = 1


def letter_for(letter: DeadLetter, record: KafkaRecord, max_bytes: int) -> Message:
    """`max_bytes` is the most that the dead-letter topic takes."""
    facts = {
        "version": DEAD_LETTER_VERSION,
        "reason": letter.problem.reason,
        "error": letter.problem.describe(),
        "topic": letter.partition[0],
        "partition": letter.partition[1],
        "offset": letter.offset,
        "timestamp": record.timestamp_ms,
        **({"source": letter.source} if letter.source else {}),
        **({"format": letter.format} if letter.format != "json" else {}),
    }
    ours = [(HEADER_PREFIX + name, str(fact).encode()) for name, fact in facts.items()]
    whole: Message = record.key, record.value, [*record.headers, *ours]
    size = len(record.key or b"") + len(record.value or b"") + len(record.packed_headers)
    # Waiting for room that will never come would stop every window from closing.
    if size > MAX_BATCH_BYTES and len(batches_of([whole])[0]) > max_bytes:
        return (
            None,
            (record.value or b"")[:MAX_EVENT_BYTES],
            [*ours, (HEADER_PREFIX + "truncated", b"%d" % size)],
        )
    return whole


def facts_of(record: KafkaRecord) -> dict[str, str]:
    # The worker's headers come last, so they win over any of the same name that the event had.
    return {
        name.removeprefix(HEADER_PREFIX): (value or b"").decode(errors="replace")
        for name, value in record.headers
        if name.startswith(HEADER_PREFIX)
    }
