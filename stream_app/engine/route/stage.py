"""The route stage: fetches of input topics in; dead letters, blocks and watermarks out."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stream_app.engine import pacing
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import InputTopic, Watermark
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.admission import may_be_outdated
from stream_app.engine.route.blocks import Routed, split_into_blocks
from stream_app.engine.route.columns import Columns, exposure_columns, outcome_columns
from stream_app.engine.route.decoded import DecodedExposures, DecodedOutcomes
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.formats.framing import SchemaId, Schemas
from stream_app.engine.route.formats.holds import Hold, Missing
from stream_app.engine.route.formats.transcoding import Transcoder
from stream_app.engine.route.mapping import Mapped, Mappers
from stream_app.engine.route.origins import Origins
from stream_app.engine.route.progress import REPLICATION_MARGIN_MS, InputProgress
from stream_app.engine.route.reading import Chunk, Fetch, Share, Survey, TopicFacts
from stream_app.engine.route.sending import ask_for_reports, packed_by_shard, to_shards
from stream_app.engine.writes import Commit, DeadLetter, Partition, Round, Writes
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.model.sources import Source

log = logging.getLogger(__name__)

# Records are mapped only by a table that was complete this recently, so all workers change rules within it.
MAX_TABLE_AGE_MS = 1_000
# No rebalance tells a worker that a source's topic has changed, so it looks this often even when idle.
SOURCE_SURVEY_MS = 2_000

Counts = Counter[tuple[str, ...]]  # by a metric's name and its labels


@dataclass(slots=True)
class _Routed:
    blocks: list[Routed] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    counts: Counts = field(default_factory=Counter)
    holds: dict[Partition, Hold] = field(default_factory=dict)


class InputsChangedError(UnavailableError):
    """The stage has to start again, and can do so at once."""


class RouteStage:
    def __init__(
        self,
        pacer: pacing.Pacer,
        own_topics: tuple[str, str],
        table: PolicyTable,
        share: Share,
        published: Callable[[int], int | None],
        schemas: Schemas | None = None,
    ) -> None:
        """`own_topics` are those of exposures and of outcomes. `published` is the worker's assign stage's.

        The runtime adds to `schemas` those that `holds` lack, and then calls `release`.
        """
        self.counts: Counts = Counter()
        self.holds: dict[Partition, Hold] = {}
        self._missing: dict[Partition, Missing] = {}
        self._schemas = {} if schemas is None else schemas
        self._transcoders: dict[str, Transcoder] = {}  # by source
        self._shards, self._own_topics, self._table, self._share = pacer.shards, own_topics, table, share
        self._pacer, self._published = pacer, published
        self._mappers = Mappers()
        self._facts: dict[str, TopicFacts] = {}
        self._inputs: dict[Partition, InputProgress] = {}
        # A source is an input once its row is in the table. So the changelog holds back every mark.
        self._changelog = InputProgress(0)
        self._surveyed_at_ms = 0
        self._starts = table.sources.starts
        self.topics = list(dict.fromkeys([*own_topics, *self._starts]))

    def owned(self, topics: Mapping[str, TopicFacts]) -> list[Partition]:
        """A source's partitions go with the shards, so that no other team's topic can upset the group."""
        assigned, shards = self._share
        existing = [(name, number) for name, facts in topics.items() for number in range(facts.partitions)]
        return [
            (name, number)
            for name, number in existing
            if ((name, number) in assigned if name in self._own_topics else self._shard_of(number) in shards)
        ]

    def start(
        self,
        topics: Mapping[str, TopicFacts],
        retained: Mapping[Partition, range],
        committed: Mapping[Partition, Commit],
    ) -> Writes:
        """`retained` has the offsets of each partition that it owns."""
        self._facts = dict(topics)
        for name in (name for name in self.topics if name not in topics):
            if name in self._own_topics:
                raise UnavailableError(f"topic {name} does not exist")
            log.error(
                "topic %s cannot be seen; no window closes until it is back or its source is removed", name
            )
        for partition, offsets in retained.items():
            self._inputs[partition] = InputProgress(self._first_offset(partition, offsets, committed))
        everywhere = range(self._shards)
        self._pacer.note_unreported(list(everywhere))
        # The first round's acknowledgement sets the clock. No request is taken before the outage is logged.
        writes = Writes([to_shards(everywhere, Watermark(0, self._declared(), published=0))])

        def outage(now_ms: int) -> Round:
            writes.on_acknowledged = partial(self._pacer.note_attendance, now_ms)
            return to_shards(everywhere, self._pacer.outage(now_ms))

        writes.last_round = outage
        return writes

    def positions(self) -> dict[Partition, int]:
        """Inputs that are furthest behind in time go first, so that none runs far ahead in a backlog."""
        by_time = sorted(self._inputs.items(), key=lambda item: item[1].mark_ms)
        return {partition: progress.position for partition, progress in by_time}

    def to_fetch(self) -> dict[Partition, int]:
        return {partition: at for partition, at in self.positions().items() if partition not in self.holds}

    def has_only_outcomes(self, topic: str) -> bool:
        if topic in self._own_topics:
            return topic == self._own_topics[1]
        source = self._table.sources.by_topic().get(topic)
        return source is not None and not source.exposures

    def release(self, partition: Partition, hold: Hold, missing: Collection[SchemaId]) -> None:
        """Have it fetched again. The hold's records of the `missing` ids will be dead letters."""
        if self.holds.get(partition) is hold:
            del self.holds[partition]
            self._missing[partition] = Missing(frozenset(missing), hold.end_offset)

    def watermark_is_due(self, now_ms: int) -> bool:
        return bool(self._pacer.due(now_ms, self._table, REPLICATION_MARGIN_MS)) and self._has_loaded()

    def needs_survey(self, fetches: Iterable[Fetch], now_ms: int, *, after_failure: bool = False) -> bool:
        """Fetches go by a topic's name, so records may be those of a topic that replaced it."""
        age_ms = now_ms - self._surveyed_at_ms
        if self._starts and age_ms > SOURCE_SURVEY_MS:
            return True
        in_doubt = after_failure or age_ms > pacing.BUSY_WATERMARK_MS
        return self.watermark_is_due(now_ms) or (in_doubt and any(fetch.reads for fetch in fetches))

    def step(
        self, fetches: list[Fetch], survey: Survey | None, now_ms: int, *, serving: bool = True
    ) -> Writes | None:
        """None asks for the same fetches again, with a survey whose `changelog_end` the table has reached.

        While the worker is not `serving`, it is in an outage, and time waits.
        """
        if self._table.sources.starts != self._starts:
            raise InputsChangedError("a source was added or removed")
        table_is_complete = False
        if survey:
            self._check(survey.topics)
            if survey.changelog_end is not None:
                self._changelog.position = self._table.next_offset
                self._changelog.advance(survey.changelog_end, survey.at_ms)
                table_is_complete = self._changelog.position >= survey.changelog_end
            if not table_is_complete and survey.at_ms - self._changelog.mark_ms > MAX_TABLE_AGE_MS:
                return None
        routed = _Routed()
        if not all(self._route(fetch, now_ms, table_is_complete, routed) for fetch in fetches if fetch.reads):
            return None
        self.counts += routed.counts
        self._hold(routed.holds)
        commits = {}
        for fetch in fetches:
            for read in (*fetch.reads, *fetch.empty_reads):
                progress = self._inputs[fetch.topic, read.number]
                if hold := routed.holds.get((fetch.topic, read.number)):
                    progress.position = hold.offset
                else:
                    progress.fetched(
                        read.next_offset, read.high_watermark, read.asked_at_ms, read.broker_stamp_ms
                    )
                commits[fetch.topic, read.number] = progress.position, self._facts[fetch.topic].id
        if survey:
            self._surveyed_at_ms = survey.at_ms
            for partition in survey.log_ends.keys() & self._inputs.keys():
                self._inputs[partition].advance(survey.log_ends[partition], survey.at_ms)
        serving = serving and self._has_loaded()
        # A report, like a watermark, tells a shard that some worker was serving.
        silent = (
            ask_for_reports(routed.blocks, self._pacer, now_ms)
            if serving
            else [b.shard for b in routed.blocks]
        )
        self._pacer.note_unreported(silent)
        records = packed_by_shard(routed.blocks)
        # Dead letters go first: once a later row is in a shard, a retry of theirs is dropped as a repeat.
        writes = Writes([Round(dead_letters=routed.dead_letters), Round(shard_records=records)], commits)
        if serving:
            if outage := self._pacer.outage(now_ms):
                writes.rounds.insert(1, to_shards(range(self._shards), outage))
            writes.on_acknowledged = partial(self._pacer.note_attendance, now_ms)
            for shard, watermark in self._watermarks(now_ms).items() if survey else ():
                records[shard].append(pack(watermark))
        return writes

    def _hold(self, new: dict[Partition, Hold]) -> None:
        """A changed source may no longer need what its partitions waited for."""
        if self.holds or new:
            sources = self._table.sources.by_topic()
            self.holds = {at: hold for at, hold in self.holds.items() if hold.source == sources[at[0]]} | new

    def _has_loaded(self) -> bool:
        return all(self._published(shard) is not None for shard in self._share.shards)

    def _watermarks(self, now_ms: int) -> dict[int, Watermark]:
        due = self._pacer.due(now_ms, self._table, REPLICATION_MARGIN_MS)
        self._pacer.note_watermarks(due, now_ms)
        topics = self._declared() if due else []
        return {n: Watermark(self._changelog.mark_ms, topics, self._published(n) or 0) for n in due}

    def _route(self, fetch: Fetch, now_ms: int, table_is_complete: bool, routed: _Routed) -> bool:
        """False if an experiment or an arm is unknown, and may only just have been created."""
        topic, counts = fetch.topic, routed.counts
        source = None if topic in self._own_topics else self._table.sources.by_topic()[topic]
        inputs = [(self._facts[topic].id, read.number) for read in fetch.reads]
        earliest_ms = np.array([self._inputs[topic, read.number].earliest_arrival_ms for read in fetch.reads])
        columns: dict[str, list[Columns]] = {"exposure": [], "outcome": []}
        holds: dict[int, Hold] = {}  # by read
        decodeds: list[DecodedExposures | DecodedOutcomes]
        for chunk in fetch.chunks():
            if source:
                mapped = self._map(source, fetch, chunk, holds)
                decodeds, problems = [mapped.exposures, mapped.outcomes], mapped.problems
                counts.update(mapped.counts(source.name))
            else:
                decode = decode_exposures if topic == self._own_topics[0] else decode_outcomes
                decodeds = [decode(chunk.values, self._table.experiments)]
                problems = decodeds[0].problems
            if not table_is_complete and any(may_be_outdated(p, of_a_source=bool(source)) for p in problems):
                return False
            origins = Origins.of(chunk, earliest_ms, now_ms)
            self._pacer.has_slow_producer |= origins.slowest_ms > pacing.SLOW_PRODUCER_WATERMARK_MS
            for decoded in filter(len, decodeds):
                if isinstance(decoded, DecodedExposures):
                    kind, made = "exposure", exposure_columns(decoded, origins, self._shards)
                else:
                    kind, made = "outcome", outcome_columns(decoded, origins, self._shards)
                columns[kind].append(made)
                counts["events", kind] += len(decoded)
            for problem in problems:
                partition, offset = (
                    (topic, inputs[chunk.read[problem.index]][1]),
                    int(chunk.offset[problem.index]),
                )
                routed.dead_letters.append(
                    DeadLetter(partition, offset, problem, source.name, source.format)
                    if source
                    else DeadLetter(partition, offset, problem, None)
                )
                counts["dead_letters", problem.reason] += 1
        for parts in filter(None, columns.values()):
            routed.blocks += split_into_blocks(parts, inputs, may_lag=True)
        routed.holds |= {(topic, fetch.reads[read].number): hold for read, hold in holds.items()}
        return True

    def _map(self, source: Source, fetch: Fetch, chunk: Chunk, holds: dict[int, Hold]) -> Mapped:
        mapper = self._mappers.of(source)
        if source.format == "json":
            return mapper.map(chunk.values, self._table.experiments)
        transcoder = self._transcoders.get(source.name)
        if transcoder is None or transcoder.mapper is not mapper:
            transcoder = self._transcoders[source.name] = Transcoder(mapper, self._schemas)
        missing = [self._missing.get((fetch.topic, read.number), Missing()) for read in fetch.reads]
        return transcoder.map(chunk, self._table.experiments, missing, holds)

    def _declared(self) -> list[InputTopic]:
        """Every input that there was at the changelog's mark, and no mark is past that time."""
        at_ms = self._changelog.mark_ms
        # A source's topic that cannot be seen holds every window open, until the source is removed.
        topics = {name: InputTopic(s.topic_id, len(s.offsets), {}) for name, s in self._starts.items()}
        topics |= {name: InputTopic(facts.id, facts.partitions, {}) for name, facts in self._facts.items()}
        for (name, number), progress in self._inputs.items():
            if mark_ms := min(progress.mark_ms, at_ms):
                topics[name].marks_ms[number] = mark_ms
        declared = {name: InputTopic.of(t.id, t.partitions, t.marks_ms, at_ms) for name, t in topics.items()}
        for name, topic in declared.items():
            topic.only_outcomes = self.has_only_outcomes(name)
        return list(declared.values())

    def _check(self, topics: Mapping[str, TopicFacts]) -> None:
        """A partition that is not described was created after every mark so far."""
        for name in self.topics:
            if getattr(topics.get(name), "id", None) != getattr(self._facts.get(name), "id", None):
                raise InputsChangedError(f"topic {name} was deleted or created")
        if new := [partition for partition in self.owned(topics) if partition not in self._inputs]:
            raise InputsChangedError(f"topic {new[0][0]} has a new partition")
        self._facts = dict(topics)

    def _shard_of(self, partition: int) -> int:
        """From both ends in turn, so that a few partitions are spread whether workers hold runs of shards or
        every other one."""
        step, from_the_end = divmod(partition % self._shards, 2)
        return self._shards - 1 - step if from_the_end else step

    def _first_offset(
        self, partition: Partition, retained: range, committed: Mapping[Partition, Commit]
    ) -> int:
        (name, number), topic_id = partition, self._facts[partition[0]].id
        known = [committed.get(partition, (0, ""))]
        if (start := self._starts.get(name)) and number < len(start.offsets):
            known.append((start.offsets[number], start.topic_id))
        position = max((offset for offset, id_ in known if id_ == topic_id), default=retained.start)
        if position > retained.stop:
            raise ArmstreamError(
                f"partition {number} of {name} ends at {retained.stop}, but was read up to {position}; "
                "the broker lost records and would reuse their offsets, so recreate the topic"
            )
        if position < retained.start:
            log.error("%s[%d] lost offsets %d to %d unread", name, number, position, retained.start - 1)
            self.counts["expired_records",] += retained.start - position
        return max(position, retained.start)
