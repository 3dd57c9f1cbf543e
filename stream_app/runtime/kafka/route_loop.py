"""Runs route on this worker's input partitions."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stream_app.engine import pacing
from stream_app.engine.route.reading import Fetch, Read, Share, Survey
from stream_app.engine.route.stage import InputsChangedError, RouteStage
from stream_app.engine.writes import DeadLetter, Partition
from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.bookmarks import Bookmarks
from stream_app.runtime.kafka.dead_letters import letter_for
from stream_app.runtime.kafka.loop import Context, Loop
from stream_app.runtime.kafka.policies import Policies
from stream_app.runtime.kafka.registry.catalog import Catalog
from stream_app.runtime.kafka.registry.lookups import Lookups
from stream_app.runtime.kafka.wire.batches import Opened
from stream_app.runtime.kafka.wire.bulk import chunks
from stream_app.runtime.kafka.wire.connection import Connection, Fetched, MissingOffsetError, connect
from stream_app.runtime.kafka.wire.records import Message

log = logging.getLogger(__name__)

FETCH_BYTES = 3 * 1024 * 1024
PARTITION_BYTES = 768 * 1024
# Avro and Protobuf take far longer a byte than JSON, and HTTP waits while a fetch is routed.
SCHEMA_FETCH_BYTES = 256 * 1024
IDLE_WAIT_MS = 500
DRAIN_TIMEOUT_S = 3.0
# Under a steady trickle, fetching no more often than this makes batches worth their fixed cost.
MIN_FETCH_INTERVAL_S = 0.012
# Nobody waits for an outcome, so while records keep coming those are fetched in fewer and larger batches.
OUTCOME_FETCH_INTERVAL_S = 0.2


class RouteLoop(Loop):
    stage: RouteStage

    def __init__(
        self,
        context: Context,
        policies: Policies,
        bookmarks: Bookmarks,
        pacer: pacing.Pacer,
        published: Callable[[int], int | None],
        is_serving: Callable[[], bool],
    ) -> None:
        super().__init__(context)
        self.share = Share([], [])
        self.start_position = 0  # routing waits for this record of the tally log, and so for earlier commands
        self._policies, self._bookmarks = policies, bookmarks
        self._pacer, self._published, self._is_serving = pacer, published, is_serving
        self._failures_surveyed = self._letter_bytes = 0
        self._emptied_at_s: dict[Partition, float] = {}
        self._resting: set[Partition] = set()
        self._rest_ends_s = 0.0
        self._lookups = Lookups(Catalog(context.settings.registry), context.health)

    async def run(self) -> None:
        await self._policies.reach_command(self.start_position)
        while True:
            try:
                await self._route()
            except InputsChangedError as change:  # HTTP does not depend on the inputs, so it stays ready
                log.info("%s; reading the inputs afresh", change)
            finally:
                self._lookups.stop()

    async def _route(self) -> None:
        context, topics, admin = self.context, self.topics, self.context.admin
        self.stage = stage = RouteStage(
            self._pacer,
            (topics.exposures, topics.outcomes),
            self._policies.table,
            self.share,
            self._published,
            self._lookups.schemas,
        )
        letter_settings = (await asyncio.to_thread(admin.configs, [topics.dead_letters]))[topics.dead_letters]
        self._letter_bytes = int(letter_settings["max.message.bytes"])
        facts = await asyncio.to_thread(admin.describe, stage.topics, or_forbidden=True)
        retained = await asyncio.to_thread(admin.offset_ranges, stage.owned(facts))
        finished = self.carrier.finished
        committed = await asyncio.to_thread(admin.committed) | finished
        if any(offsets.stop and each not in committed for each, offsets in retained.items()):
            committed = await self._bookmarks.load() | committed
        if any(offsets.stop < committed.get(each, (0, ""))[0] for each, offsets in retained.items()):
            retained = await asyncio.to_thread(admin.offset_ranges, list(retained))  # a commit may be newer
        opening = stage.start(facts, retained, committed)
        for partition in [each for each in finished if each not in retained and each[0] != topics.shards]:
            del finished[partition]  # Kafka refuses a commit for a topic that is gone
        async with connect(
            context.settings, [topics.shards, topics.dead_letters, topics.policies, *facts]
        ) as connection:
            await self.carrier.carry_out(connection, opening)
            # From its first fetch on it knows how early a record can be, whatever the producer's clock says.
            await self._step(connection, 0)
            self.ready = True
            while True:
                started_s, is_busy = (
                    time.monotonic(),
                    stage.watermark_is_due(self.carrier.clock.now_ms() + IDLE_WAIT_MS),
                )
                await self._step(connection, pacing.BUSY_WATERMARK_MS if is_busy else IDLE_WAIT_MS)
                await asyncio.sleep(started_s + MIN_FETCH_INTERVAL_S - time.monotonic())

    async def drain(self, arrived_by_s: float) -> None:
        """Wait a little until its outcomes from before this time are logged, and so in any later backup."""
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_S):
                while self.ready and any(
                    self._emptied_at_s.get(each, 0) < arrived_by_s
                    for each in self.stage.positions()
                    if each[0] == self.topics.outcomes
                ):
                    await asyncio.sleep(MIN_FETCH_INTERVAL_S)

    async def _step(self, connection: Connection, wait_ms: int) -> None:
        stage, now_ms, failures = self.stage, self.carrier.clock.now_ms, connection.failures
        positions, max_bytes = stage.to_fetch(), FETCH_BYTES
        if (rest_s := self._rest_ends_s - time.monotonic()) > 0:
            positions = {
                partition: at for partition, at in positions.items() if partition not in self._resting
            }
            wait_ms = min(wait_ms, math.ceil(rest_s * 1000))
        else:
            self._resting.clear()
        if any(source.needs_registry for source in self._policies.table.sources.sources.values()):
            # One partition's backlog fills so small a fetch, so inputs that are up to date go before it.
            lag, max_bytes = self.context.health.lag, SCHEMA_FETCH_BYTES
            positions = dict(sorted(positions.items(), key=lambda item: lag.get(item[0]) != 0))
        try:
            fetched = await connection.fetch(positions, wait_ms, max_bytes, PARTITION_BYTES)
        except MissingOffsetError as error:
            raise UnavailableError(str(error)) from None
        fetches, survey = self._by_topic(fetched), None
        if stage.needs_survey(
            fetches, now_ms(), after_failure=connection.failures != self._failures_surveyed
        ):
            survey = await self._survey(connection)
        serving = connection.failures == failures and self._is_serving()
        while (writes := stage.step(fetches, survey, now_ms(), serving=serving)) is None:
            survey = await self._survey(connection)
            await self._policies.catch_up()
        async with self.busy:
            await self.carrier.carry_out(connection, writes, partial(self._letters, fetched))
        self.context.health.count(stage.counts)
        stage.counts.clear()
        may_rest = any(fetch.reads for fetch in fetches)
        resting = {fetch.topic for fetch in fetches if may_rest and stage.has_only_outcomes(fetch.topic)}
        for part in fetched:
            self.context.health.lag[part.partition] = max(0, part.end_offset - part.opened.next_offset)
            if part.opened.next_offset >= part.end_offset:
                self._emptied_at_s[part.partition] = part.asked_at_s
                if part.partition[0] in resting:
                    self._rest(part.partition)
        for partition, hold in stage.holds.items():
            fetched_end = [part.end_offset for part in fetched if part.partition == partition]
            if end := max([*fetched_end, survey.log_ends.get(partition, 0) if survey else 0]):
                self.context.health.lag[partition] = max(0, end - hold.offset)
        self._lookups.attend(stage)

    def _rest(self, partition: Partition) -> None:
        if not self._resting:
            self._rest_ends_s = time.monotonic() + OUTCOME_FETCH_INTERVAL_S
        self._resting.add(partition)

    def _by_topic(self, fetched: list[Fetched]) -> list[Fetch]:
        reads: dict[str, tuple[list[Read], list[Read]]] = defaultdict(lambda: ([], []))
        opened: dict[str, list[Opened]] = defaultdict(list)
        for part in fetched:
            (topic, number), batches = part.partition, part.opened.batches
            stamp_ms = batches[-1].timestamp_ms if batches and batches[-1].stamped_by_broker else 0
            asked_at_ms = self.carrier.clock.at_ms(part.asked_at_s)
            reads[topic][not batches].append(
                Read(number, part.opened.next_offset, part.end_offset, asked_at_ms, stamp_ms)
            )
            opened[topic] += [part.opened] if batches else []
        return [
            Fetch(topic, full, partial(chunks, opened[topic]), empty)
            for topic, (full, empty) in reads.items()
        ]

    async def _survey(self, connection: Connection) -> Survey:
        self._failures_surveyed = connection.failures
        at_ms, changelog = self.carrier.clock.now_ms(), (self.topics.policies, 0)
        ends, facts = await asyncio.gather(
            connection.ends([*self.stage.positions(), changelog]),
            asyncio.to_thread(self.context.admin.describe, self.stage.topics, or_forbidden=True),
        )
        return Survey(at_ms, facts, ends, ends.get(changelog))

    def _letters(self, fetched: list[Fetched], letters: list[DeadLetter]) -> list[Message]:
        offsets = defaultdict(set)
        for letter in letters:
            offsets[letter.partition].add(letter.offset)
        records = {
            (part.partition, record.offset): record
            for part in fetched
            if part.partition in offsets
            for record in part.opened.records_at(offsets[part.partition])
        }
        return [
            letter_for(each, records[each.partition, each.offset], self._letter_bytes) for each in letters
        ]
