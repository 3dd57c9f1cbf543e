"""Finds dead letters that are piling up, from the tail of their topic.

The topic is the only state, so every worker and the command line agree, and the logs know nothing of it.
"""

import asyncio
import logging
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from stream_app.engine.writes import Partition
from stream_app.errors import ArmstreamError
from stream_app.model.events import Exposure, Outcome
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.dead_letters import DEAD_LETTER_VERSION, facts_of
from stream_app.runtime.kafka.loop import Loop
from stream_app.runtime.kafka.wire.connection import MissingOffsetError, connect
from stream_app.runtime.kafka.wire.records import KafkaRecord
from stream_app.views.piles import LATELY_MINUTES, Pile

log = logging.getLogger(__name__)

# A topic's letters are strays up to this many plus this share of its records.
STRAYS, STRAY_SHARE = 4, 0.02
# These pile up whatever their share. Most of a source's records match no rule, so its share says less.
MANY, MANY_OF_A_SOURCE = 1_000, 100
SAMPLE_LETTERS = 500
SAMPLE_BYTES = 8 * 1024 * 1024
READ_TIMEOUT_S = 10
PAUSE_S = 10

_FIELDS = {*Exposure.__struct_fields__, *Outcome.__struct_fields__}
_PATHS = re.compile(r"[\w.$@-]+( or [\w.$@-]+)*")
_CAUSES = {
    "malformed": "they cannot be decoded",
    "oversized": "they are too large",
    "unknown_experiment": "they name an experiment that does not exist",
}


class _Cause(NamedTuple):
    text: str
    is_of_shape: bool


class _Letter(NamedTuple):
    partition: Partition
    offset: int
    source: str | None
    cause: _Cause
    at_ms: int


class PileWatch(Loop):
    async def run(self) -> None:
        health, said = self.context.health, None
        while True:
            try:
                health.piles, said = await find_piles(self.context.admin, self.topics.dead_letters), None
            except Exception as error:  # a warning is not worth a worker
                health.piles = [pile for pile in health.piles if pile.latest_ms >= _since_ms()]
                if str(error) != said:
                    said = str(error)
                    log.warning("cannot tell whether dead letters are piling up: %s", said)
            await asyncio.sleep(PAUSE_S)


async def find_piles(admin: Admin, topic: str) -> list[Pile]:
    """The largest first."""
    since_ms, partition = _since_ms(), (topic, 0)
    if not await asyncio.to_thread(admin.describe, [topic], or_forbidden=True):
        return []
    recent = (await asyncio.to_thread(admin.ranges_from, [partition], since_ms))[partition]
    if len(recent) <= STRAYS:
        return []
    sample = await _read(admin, partition, recent[-SAMPLE_LETTERS:])
    # By origin, since a worker that restarts may write a letter again.
    by_topic: dict[str, dict[tuple[Partition, int], _Letter]] = defaultdict(dict)
    for letter in filter(None, sample):
        by_topic[letter.partition[0]][letter.partition, letter.offset] = letter
    piles = []
    for name, by_origin in by_topic.items():
        letters = list(by_origin.values())
        count = round(len(letters) * len(recent) / len(sample))
        if len(letters) > STRAYS or len(letters) == len(sample):  # fewer would give a wild estimate
            records = await asyncio.to_thread(_records_lately, admin, name, letters, since_ms)
            many = MANY_OF_A_SOURCE if letters[-1].source else MANY
            if count >= many or count > STRAYS + STRAY_SHARE * records:
                piles.append(_pile(name, letters, count, len(sample) < len(recent)))
    return sorted(piles, key=lambda pile: -pile.letters)


def _since_ms() -> int:
    return wall_ms() - LATELY_MINUTES * 60_000


async def _read(admin: Admin, partition: Partition, offsets: range) -> list[_Letter | None]:
    letters, size = [], 0
    try:
        async with asyncio.timeout(READ_TIMEOUT_S), connect(admin.settings, [partition[0]]) as connection:
            async for opened in connection.follow(partition, offsets):
                for record in opened.records():
                    letters.append(_letter(record))
                    size += len(record.value or b"")
                    if record.offset >= offsets[-1] or size > SAMPLE_BYTES:
                        return letters
    except (MissingOffsetError, TimeoutError) as error:  # a cut may have come in between
        raise ArmstreamError(f"cannot read topic {partition[0]}: {str(error) or 'no answer'}") from None
    return letters


def _letter(record: KafkaRecord) -> _Letter | None:
    """None for a record that someone else wrote to the topic."""
    facts = facts_of(record)
    try:
        if int(facts["version"]) != DEAD_LETTER_VERSION:
            return None
        partition, source = (facts["topic"], int(facts["partition"])), facts.get("source")
        cause = _cause(facts["reason"], facts["error"], source)
        return _Letter(partition, int(facts["offset"]), source, cause, record.timestamp_ms)
    except (KeyError, ValueError):
        return None


def _cause(reason: str, error: str, source: str | None) -> _Cause:
    """An error may quote the record, so all that is kept of it is a field of an event or a rule's path."""
    if reason in _CAUSES:
        return _Cause(_CAUSES[reason], reason == "malformed")
    field, _, problem = error.partition(": ")
    if not (problem and (_PATHS.fullmatch(field) if source else field in _FIELDS)):
        return _Cause("they do not have the fields of an event", True)
    if re.match("this field is (required|missing)", problem):
        return _Cause(f"they lack the field {field}", True)
    return _Cause(f"their field {field} is not valid", False)


def _records_lately(admin: Admin, topic: str, letters: list[_Letter], since_ms: int) -> int:
    """A backlog's records have old stamps, so those from the first that was refused count too."""
    facts = admin.describe([topic], or_forbidden=True).get(topic)
    partitions = [(topic, number) for number in range(facts.partitions if facts else 0)]
    spans = admin.ranges_from(partitions, since_ms)
    for letter in letters:
        span = spans.get(letter.partition, range(letter.offset, letter.offset))
        spans[letter.partition] = range(min(span.start, letter.offset), max(span.stop, letter.offset + 1))
    return sum(map(len, spans.values()))


def _pile(topic: str, letters: list[_Letter], count: int, is_estimate: bool) -> Pile:
    ((cause, _),) = Counter(letter.cause for letter in letters).most_common(1)
    source, latest_ms = letters[-1].source, max(letter.at_ms for letter in letters)
    return Pile(topic, source, count, is_estimate, latest_ms, cause.text, cause.is_of_shape and not source)
