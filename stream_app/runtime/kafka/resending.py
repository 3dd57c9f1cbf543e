"""Dead letters as lines that a person can correct, and corrected lines as events again."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

import msgspec

from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.json_values import DECODE_ERRORS
from stream_app.engine.route.mapping import Mappers
from stream_app.engine.route.members import unframed
from stream_app.errors import ArmstreamError, FormatError
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS
from stream_app.runtime.kafka.dead_letters import DEAD_LETTER_VERSION, facts_of
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.registry.showing import RecordShower
from stream_app.runtime.kafka.settings import Topics
from stream_app.runtime.kafka.wire.records import KafkaRecord

MAX_PROBLEMS_SHOWN = 20

# Values stay as they were written, so a long integer keeps its digits and unknown fields survive.
_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Origin(msgspec.Struct, frozen=True):
    """Where and when the refused record was."""

    topic: str
    partition: int
    offset: int
    timestamp: int


class Letter(msgspec.Struct):
    """`event` is an object, or the record's text if it was not one. `offset` is in the dead-letter topic."""

    version: Literal[1]
    offset: int
    reason: str
    error: str
    event: msgspec.Raw
    origin: Origin = msgspec.field(name="source")


def read_letters(deployment: KafkaDeployment, start: int = 0) -> Iterator[Letter]:
    _ = deployment.shard_log
    partition = deployment.settings.topics.dead_letters, 0
    if not deployment.admin.describe([partition[0]]):
        raise ArmstreamError(f"topic {partition[0]} does not exist; see --dead-letters-topic")
    retained = deployment.admin.offset_ranges([partition])[partition]
    seen: set[Origin] = set()  # a worker that restarts may write a letter again
    letter_of = partial(_letter_of, RecordShower(deployment))
    for letter in map(
        letter_of, deployment.read(partition, range(max(start, retained.start), retained.stop))
    ):
        if letter.origin not in seen:
            seen.add(letter.origin)
            yield letter


def _letter_of(shower: RecordShower, record: KafkaRecord) -> Letter:
    facts = facts_of(record)
    if facts.get("version") != str(DEAD_LETTER_VERSION):
        raise FormatError(
            f"offset {record.offset} of the dead-letter topic is not a letter of version "
            f"{DEAD_LETTER_VERSION}; --from-offset {record.offset + 1} skips it"
        )
    stamp_ms = int(facts["timestamp"]) if facts["timestamp"].isdigit() else 0
    if not MIN_TS_MS <= stamp_ms < MAX_TS_MS:  # route would have used the time of reading too
        stamp_ms = record.timestamp_ms
    origin = Origin(facts["topic"], int(facts["partition"]), int(facts["offset"]), stamp_ms)
    format_ = facts.get("format")
    event = shower.show(record, origin.topic, format_) if format_ else _shown(record.value or b"")
    return Letter(1, record.offset, facts["reason"], facts["error"], event, origin)


def _shown(value: bytes) -> msgspec.Raw:
    value = unframed(value)
    try:
        _fields_of(value.decode())
        return msgspec.Raw(msgspec.json.format(value, indent=-1))
    except DECODE_ERRORS:
        return msgspec.Raw(msgspec.json.encode(value.decode(errors="backslashreplace")))


def corrected_events(
    lines: Iterable[bytes], topics: Topics, table: PolicyTable, now_ms: int
) -> list[tuple[str, bytes]]:
    """The lines' events, each with its topic. Raises, naming the lines, unless all of them can be sent."""
    events, problems, mappers = [], [], Mappers()
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                events += _corrected(line, topics, table, mappers, now_ms)
            except (ArmstreamError, *DECODE_ERRORS) as error:
                problems.append(f"line {number}: {error}")
                if len(problems) == MAX_PROBLEMS_SHOWN:
                    problems.append("later lines were not checked")
                    break
    if problems:
        raise ArmstreamError("\n".join(["nothing was sent; correct or remove these lines:", *problems]))
    return events


def _corrected(
    line: bytes, topics: Topics, table: PolicyTable, mappers: Mappers, now_ms: int
) -> list[tuple[str, bytes]]:
    """A source's record is sent as the events that it maps to, since its topic has other readers."""
    letter = msgspec.json.decode(line, type=Letter)
    origin, text, source = (
        letter.origin,
        bytes(letter.event),
        table.sources.by_topic().get(letter.origin.topic),
    )
    if source is None and origin.topic not in (topics.exposures, topics.outcomes):
        raise ArmstreamError(f"topic {origin.topic!r} is not an input of this deployment; see --topic-prefix")
    try:
        record = msgspec.json.encode(_fields_of(msgspec.json.decode(text) if text.startswith(b'"') else text))
    except DECODE_ERRORS as error:
        raise ArmstreamError(f"the event is not a JSON object: {error}") from None
    events = [(origin.topic, record)]
    if source:
        mapped = mappers.of(source).map([record], table.experiments)
        if mapped.problems or mapped.skipped:
            raise ArmstreamError(
                mapped.problems[0].describe()
                if mapped.problems
                else f"it matches no rule of source {source.name!r}"
            )
        events = [
            (topics.outcomes if "metric" in event else topics.exposures, msgspec.json.encode(event))
            for _, event in mapped.events_as_read()
        ]
    id_ = "dead-letter:" + ":".join(map(str, msgspec.structs.astuple(origin)))
    return [
        (
            topic,
            _completed(
                event,
                topic == topics.outcomes,
                f"{id_}:{number}" if number else id_,
                origin.timestamp,
                table,
                now_ms,
            ),
        )
        for number, (topic, event) in enumerate(events)
    ]


def _completed(
    event: bytes, is_outcome: bool, id_: str, ts_ms: int, table: PolicyTable, now_ms: int
) -> bytes:
    """It is checked as it stands, since a `ts` that is added would hide a time under another name."""
    decoded = (
        decode_outcomes([event], table.experiments)
        if is_outcome
        else decode_exposures([event], table.experiments)
    )
    if decoded.problems:
        raise ArmstreamError(decoded.problems[0].describe())
    read: Any = decoded.events[0]
    fields: dict[str, Any] = _fields_of(event)
    if read.ts is None:  # it happened when it was first written, and not now
        fields["ts"] = ts_ms
    if not is_outcome:
        at_ms = ts_ms if read.ts is None else decoded.ts_ms[0]
        _refuse_if_over(table.experiments[read.experiment], at_ms, now_ms)
    elif read.id is None:  # with one, sending the file twice counts an outcome once
        fields["id"] = id_
    return msgspec.json.encode(fields)


def _refuse_if_over(row: ExperimentRow, ts_ms: float, now_ms: int) -> None:
    if ts_ms + row.config.window_ms <= now_ms:
        raise ArmstreamError(
            "the exposure's window is over, so its unit would count for an arm that it never saw; "
            "remove the line, or give it the ts at which the unit will see its arm"
        )
