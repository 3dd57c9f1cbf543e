"""Runs route: reads this worker's input partitions, and writes blocks, watermarks and dead letters."""

import asyncio
import logging
import time
from collections import defaultdict
from typing import Any

from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import InputTopic, Watermark
from stream_app.engine.route.blocks import cut_blocks, exposure_columns, outcome_columns
from stream_app.engine.route.decoding import Decoded, decode_outcomes
from stream_app.engine.route.progress import InputProgress
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.model.events import Problem
from stream_app.runtime import pacing
from stream_app.runtime.kafka.admin import Partition, TopicFacts
from stream_app.runtime.kafka.catalog import Catalog
from stream_app.runtime.kafka.dead_letters import dead_letters
from stream_app.runtime.kafka.stage import Context, Stage
from stream_app.runtime.kafka.wire.batches import Message, batches_of, batches_of_values
from stream_app.runtime.kafka.wire.chunks import chunks
from stream_app.runtime.kafka.wire.connection import Connection, Fetched, MissingOffsetError, connect

log = logging.getLogger(__name__)

FETCH_BYTES = 3 * 1024 * 1024
PARTITION_BYTES = 768 * 1024
IDLE_WAIT_MS = 500
# Under a steady trickle, fetching no more often than this makes batches worth their fixed cost.
MIN_FETCH_INTERVAL_S = 0.004


class RouteStage(Stage):
    def __init__(self, context: Context, catalog: Catalog) -> None:
        super().__init__(context)
        self.partitions: list[Partition] = []
        self.start_position = 0  # routing waits for this command of the tally log, which applies the config
        self.ready = False
        self._catalog = catalog
        self._inputs = [self.topics.exposures, self.topics.outcomes]
        self._facts: dict[str, TopicFacts] = {}
        self._sources: dict[Partition, InputProgress] = {}
        self._watermark_at_ms = self._described_at_ms = self._failures_checked = self._letter_bytes = 0

    async def run(self) -> None:
        context = self.context
        await self._catalog.reach_command(self.start_position)
        topics = [self.topics.shards, self.topics.dead_letters, *self._inputs]
        async with connect(context.settings, topics) as connection:
            self._letter_bytes = await asyncio.to_thread(
                context.admin.max_record_bytes, self.topics.dead_letters
            )
            self._facts = await asyncio.to_thread(self._describe_inputs)
            self._sources = await asyncio.to_thread(self._find_starts)
            # This first watermark has no marks. Its acknowledgement sets the clock.
            await self._write(connection, [[self._watermark()]] * context.shards, [])
            self.ready = context.has_news = True
            try:
                while True:
                    started_s = time.monotonic()
                    await self._step(connection)
                    await asyncio.sleep(started_s + MIN_FETCH_INTERVAL_S - time.monotonic())
            finally:
                self.ready = False

    async def _step(self, connection: Connection) -> None:
        context = self.context
        # Sources that are furthest behind in time go first, so that none runs far ahead in a backlog.
        by_time = sorted(self._sources.items(), key=lambda item: item[1].mark_ms)
        wait_ms = pacing.BUSY_WATERMARK_MS if self._watermark_is_due(IDLE_WAIT_MS) else IDLE_WAIT_MS
        try:
            positions = {partition: source.position for partition, source in by_time}
            fetched = await connection.fetch(positions, wait_ms, FETCH_BYTES, PARTITION_BYTES)
        except MissingOffsetError as error:
            raise UnavailableError(str(error)) from None
        has_records = any(part.opened.batches for part in fetched)
        context.has_news |= has_records
        watermark_is_due = self._watermark_is_due(0)
        # Fetches go by a topic's name, so records may be those of a topic that replaced it.
        now_ms, log_ends = context.clock.now_ms(), dict[Partition, int]()
        unchecked_ms = now_ms - self._described_at_ms
        in_doubt = connection.failures != self._failures_checked or unchecked_ms > pacing.BUSY_WATERMARK_MS
        if watermark_is_due or (has_records and in_doubt):
            self._failures_checked = connection.failures
            log_ends, _ = await asyncio.gather(connection.log_ends(self._sources), self._check_inputs())
        async with self.busy:
            logged: list[list[bytes]] = [[] for _ in range(context.shards)]
            refused: list[Message] = []
            for topic in self._inputs:
                parts = [part for part in fetched if part.partition[0] == topic and part.opened.batches]
                if parts:
                    await self._route(topic, parts, logged, refused)
            for part in fetched:
                asked_at_ms = context.clock.at_ms(part.asked_at_s)
                self._sources[part.partition].fetched(part.opened.next_offset, part.end_offset, asked_at_ms)
            for partition, end_offset in log_ends.items():
                source = self._sources[partition]
                source.advance(source.position, end_offset, now_ms)
            if watermark_is_due:
                watermark, context.has_news = self._watermark(), False
                for records in logged:
                    records.append(watermark)
            await self._write(connection, logged, refused)
            for part in fetched:
                position = part.opened.next_offset
                context.finished[part.partition] = position, self._facts[part.partition[0]].id
                context.health.lag[part.partition] = max(0, part.end_offset - position)

    async def _route(
        self, topic: str, parts: list[Fetched], logged: list[list[bytes]], refused: list[Message]
    ) -> None:
        context = self.context
        sources = [(self._facts[topic].id, part.partition[1]) for part in parts]
        progress = [self._sources[part.partition] for part in parts]
        columns = []
        problems: dict[int, dict[int, Problem]] = defaultdict(dict)
        for values, origins in chunks([p.opened for p in parts], sources, progress, context.clock.now_ms()):
            decoded: Decoded[Any]
            if topic == self.topics.exposures:
                kind, decoded = "exposure", await self._catalog.decode_exposures(values)
                columns.append(exposure_columns(decoded, origins, context.shards))
            else:
                kind, decoded = "outcome", decode_outcomes(values)
                columns.append(outcome_columns(decoded, origins, context.shards))
            context.health.events.labels(kind).inc(len(decoded.events))
            for problem in decoded.problems:
                problems[origins.source[problem.index]][int(origins.offset[problem.index])] = problem
                context.health.dead_letters.labels(problem.reason).inc()
        for number, by_offset in problems.items():
            refused += dead_letters(
                parts[number].opened, parts[number].partition, by_offset, self._letter_bytes
            )
        for routed in cut_blocks(columns, sources) if columns else ():
            logged[routed.shard].append(pack(routed.block))

    async def _write(self, connection: Connection, logged: list[list[bytes]], refused: list[Message]) -> None:
        # Dead letters go first: once a later row is in a shard, a retry of theirs is dropped as a repeat.
        await connection.write({(self.topics.dead_letters, 0): batches_of(refused)})
        batches = {
            (self.topics.shards, shard): batches_of_values(records) for shard, records in enumerate(logged)
        }
        sent_at_s = time.monotonic()
        acknowledged = await connection.write(batches)
        stamps_ms = [each.timestamp_ms for each in acknowledged.values()]
        if stamps_ms:
            if min(stamps_ms) < 0:
                raise ArmstreamError(f"topic {self.topics.shards} needs message.timestamp.type=LogAppendTime")
            self.context.clock.observe(min(stamps_ms), sent_at_s)

    def _watermark_is_due(self, within_ms: int) -> bool:
        return pacing.watermark_is_due(
            self.context.clock.now_ms() + within_ms,
            self._watermark_at_ms,
            self.context.has_news,
            self._catalog.table.checkpoint.earliest_close_ms,
        )

    def _watermark(self) -> bytes:
        self._watermark_at_ms = self.context.clock.now_ms()
        topics = {name: InputTopic(facts.id, facts.partitions, {}) for name, facts in self._facts.items()}
        for (name, number), source in self._sources.items():
            if source.mark_ms:
                topics[name].marks_ms[number] = source.mark_ms
        return pack(Watermark(self._described_at_ms, list(topics.values())))

    async def _check_inputs(self) -> None:
        """After the fetch: a partition that this does not list was created after every mark so far."""
        facts = await asyncio.to_thread(self._describe_inputs)
        for name, known in self._facts.items():
            if facts[name].id != known.id:
                raise UnavailableError(f"topic {name} was deleted and created again")
        for name, number in self.partitions:
            if number < facts[name].partitions and (name, number) not in self._sources:
                raise UnavailableError(f"partition {number} of {name} was assigned before it could be seen")
        self._facts = facts

    def _describe_inputs(self) -> dict[str, TopicFacts]:
        self._described_at_ms = self.context.clock.now_ms()
        facts = self.context.admin.describe(self._inputs)
        if missing := [name for name in self._inputs if name not in facts]:
            raise UnavailableError(f"topic {missing[0]} does not exist")
        return facts

    def _find_starts(self) -> dict[Partition, InputProgress]:
        context = self.context
        existing = [
            (name, number) for name, number in self.partitions if number < self._facts[name].partitions
        ]
        committed, sources = context.admin.committed() | context.finished, {}
        for (name, number), retained in context.admin.offset_ranges(existing).items():
            position, topic_id = committed.get((name, number), (0, ""))
            if topic_id != self._facts[name].id:
                position = retained.start
            elif position > retained.stop:
                raise ArmstreamError(
                    f"partition {number} of {name} ends at {retained.stop}, but was read up to {position}; "
                    "the broker lost records and would reuse their offsets, so recreate the topic"
                )
            elif position < retained.start:
                log.error("%s[%d] lost offsets %d to %d unread", name, number, position, retained.start - 1)
                context.health.expired.inc(retained.start - position)
            sources[name, number] = InputProgress(max(position, retained.start))
        return sources
