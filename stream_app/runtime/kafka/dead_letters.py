"""A dead letter is the refused record, whole, with headers that say why and where it was."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from operator import attrgetter

from aiokafka.record.util import decode_varint

from stream_app.model.events import MAX_EVENT_BYTES, Problem
from stream_app.runtime.kafka.admin import Partition
from stream_app.runtime.kafka.wire.batches import MAX_BATCH_BYTES, Batch, Message, Opened, batches_of

HEADER_PREFIX = "armstream."
DEAD_LETTER_VERSION = 1


def dead_letters(
    opened: Opened, partition: Partition, problems: Mapping[int, Problem], max_bytes: int
) -> Iterator[Message]:
    """`problems` is by offset, and `max_bytes` is the most that the dead-letter topic takes."""
    holding = {
        bisect_right(opened.batches, offset, key=attrgetter("first_offset")) - 1 for offset in problems
    }
    for number in sorted(holding):
        for offset, timestamp_ms, size, (key, value, headers) in _messages(opened.batches[number], problems):
            facts = {
                "version": DEAD_LETTER_VERSION,
                "reason": problems[offset].reason,
                "error": problems[offset].describe(),
                "topic": partition[0],
                "partition": partition[1],
                "offset": offset,
                "timestamp": timestamp_ms,
            }
            ours = [(HEADER_PREFIX + name, str(fact).encode()) for name, fact in facts.items()]
            letter: Message = key, value, [*headers, *ours]
            # Waiting for room that will never come would stop every window from closing.
            if size > MAX_BATCH_BYTES and len(batches_of([letter])[0]) > max_bytes:
                cut = HEADER_PREFIX + "truncated", b"%d" % size
                letter = None, (value or b"")[:MAX_EVENT_BYTES], [*ours, cut]
            yield letter


def _messages(batch: Batch, offsets: Mapping[int, Problem]) -> Iterator[tuple[int, int, int, Message]]:
    """Offset, timestamp, size and contents. aiokafka's reader fails on a header name that is not UTF-8."""
    data, at, end = bytearray(batch.payload()), 0, 0

    def number() -> int:
        nonlocal at
        value, at = decode_varint(data, at)
        return int(value)

    def sized() -> bytes | None:
        nonlocal at
        size = number()
        at += max(size, 0)
        return None if size < 0 else bytes(data[at - size : at])

    for _ in range(batch.record_count):
        at = end
        size = number()
        end, at = at + size, at + 1
        delay_ms, offset = number(), batch.first_offset + number()
        if offset in offsets:
            key, value = sized(), sized()
            headers = [((sized() or b"").decode(errors="backslashreplace"), sized()) for _ in range(number())]
            timestamp_ms = batch.timestamp_ms + (0 if batch.stamped_by_broker else delay_ms)
            yield offset, timestamp_ms, size, (key, value, headers)
