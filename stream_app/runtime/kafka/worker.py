"""The Kafka worker: starts and stops the loops as Faust hands partitions over."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from stream_app.engine.learn import commands
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Command, Tick, read_tally_record
from stream_app.engine.pacing import Pacer
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.reading import Share
from stream_app.engine.writes import Commit, Partition
from stream_app.errors import UnavailableError
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka import commanding
from stream_app.runtime.kafka.assign_loop import AssignLoop
from stream_app.runtime.kafka.bookmarks import Bookmarks
from stream_app.runtime.kafka.carrier import Carrier
from stream_app.runtime.kafka.deployment import OLDER_WORKERS, KafkaDeployment
from stream_app.runtime.kafka.gateway import Gateway
from stream_app.runtime.kafka.group import Group
from stream_app.runtime.kafka.learn_loop import LearnLoop
from stream_app.runtime.kafka.loop import Context, until_one_ends
from stream_app.runtime.kafka.notifying import NotifyLoop
from stream_app.runtime.kafka.piles import PileWatch
from stream_app.runtime.kafka.policies import Policies
from stream_app.runtime.kafka.route_loop import RouteLoop
from stream_app.runtime.kafka.wire import bulk
from stream_app.runtime.notify.webhook import Webhook
from stream_app.runtime.start_file import warn_of_older_definitions
from stream_app.service.health import Health

log = logging.getLogger(__name__)

COMMIT_INTERVAL_S = 1.0
COMMIT_TIMEOUT_S = 3.0
REFRESH_TIMEOUT_S = 2.0
LEAVE_TIMEOUT_S = 5.0
UNREADY_WARNING_S = 30.0


class KafkaWorker:
    call_spacing_s = 0.008

    def __init__(
        self,
        deployment: KafkaDeployment,
        command: Apply | None,
        session_timeout_s: float,
        webhook: Webhook | None = None,
    ) -> None:
        bulk.warm_up()
        settings, shard_log = deployment.settings, deployment.shard_log
        self.health, self.learns = Health(), False
        self._deployment, self._command, self._topics = deployment, command, settings.topics
        self._group = Group(settings, session_timeout_s, self)
        self.table = PolicyTable(rows=self._group.policy_rows)
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()
        self._carrier = carrier = Carrier(settings, shard_log.id)
        context = Context(
            settings, deployment.admin, shard_log.partitions, carrier, self.health, self._failures.put_nowait
        )
        pacer = Pacer(shard_log.partitions)
        self._policies, self._gateway, self._assign = (
            Policies(context, self.table),
            Gateway(context, pacer, self.table),
            AssignLoop(context),
        )
        self._bookmarks, self._learn = Bookmarks(context), LearnLoop(context, self._policies)
        self._piles = PileWatch(context)
        self._notify = NotifyLoop(context, self._policies, webhook)
        self._route = RouteLoop(
            context, self._policies, self._bookmarks, pacer, self._assign.published, self._is_serving
        )
        carrier.hand_over, carrier.deliver = self._assign.hand_over, self._deliver
        self._stopping = self._is_assigned = self._has_started = False
        self._recorded_at_s = 0.0
        self._committed: dict[Partition, Commit] = {}
        self._committing: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self._hindrance() is None

    @property
    def knows_experiments(self) -> bool:
        return self._policies.has_caught_up

    def _is_serving(self) -> bool:
        """As far as route cannot tell for itself."""
        return self._gateway.takes_events and not self._learn.is_stalled

    def _hindrance(self) -> str | None:
        if not self._gateway.ready:
            return "it is not connected to Kafka"
        if not self._is_assigned:
            return "it waits for its group to share out the partitions"
        if self._learn.is_stalled:
            return "learn has stalled, so results and propensities stand still"
        if not self._assign.ready:
            return "its shards are loading"
        if not self._route.ready:
            return "route waits for learn, or for the input topics"
        return None

    async def refresh(self) -> None:
        try:
            await asyncio.wait_for(self._policies.catch_up(), REFRESH_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError("cannot read the experiments from Kafka; retry shortly") from None

    async def execute(self, command: Command) -> None:
        if not self._has_started:  # older workers may be running, and its own file has to come first
            raise UnavailableError("the worker is starting; retry shortly")
        await commanding.execute(command, self._deployment.settings, self._policies)

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes | None]:
        return await self._gateway.assign(exposures)

    async def record(self, outcomes: Sequence[bytes]) -> None:
        await self._gateway.record(outcomes)
        self._recorded_at_s = time.monotonic()

    async def run(self, stopping: asyncio.Event) -> None:
        self._policies.start()
        self._gateway.start()
        self._bookmarks.start()
        self._piles.start()
        work = asyncio.create_task(self._work())
        try:
            # The work goes on meanwhile, since Faust has to run for the worker to leave its group.
            await until_one_ends(
                stopping.wait(),
                self._raise_failure(),
                self._say_why_unready(),
                asyncio.wait_for(asyncio.shield(work), None),
            )
            await self._route.drain(self._recorded_at_s)
        finally:
            self._stopping = True
            await self.on_revoked()
            await asyncio.gather(
                self._gateway.stop(), self._policies.stop(), self._bookmarks.stop(), self._piles.stop()
            )
            await asyncio.wait([asyncio.create_task(self._group.stop())], timeout=LEAVE_TIMEOUT_S)
            work.cancel()

    async def on_revoked(self) -> None:
        self.learns = self._is_assigned = False
        await asyncio.gather(self._route.stop(), self._assign.stop(), self._learn.stop(), self._notify.stop())
        await self._commit()
        self._carrier.finished.clear()
        self.health.forget_partitions()

    async def on_assigned(self, partitions: list[Partition]) -> None:
        if self._stopping:
            return
        topics, self._is_assigned = self._topics, True
        self._assign.numbers = [number for topic, number in partitions if topic == topics.shards]
        self._route.share = Share(set(partitions), self._assign.numbers)
        self._assign.is_alone = len(self._assign.numbers) == self._deployment.shard_log.partitions
        self.learns = (topics.tallies, 0) in partitions
        log.info("assigned shards %s%s", self._assign.numbers, " and learn" if self.learns else "")
        self._route.start()
        self._assign.start()
        if self.learns:
            self._learn.start()
            self._notify.start()

    def _deliver(self, reply_to: bytes, lines: bytes) -> bool:
        is_own = self._gateway.deliver(reply_to, lines)
        self._assign.is_alone &= is_own  # a worker without a shard still takes requests
        return is_own

    async def _work(self) -> None:
        deployment, command = self._deployment, self._command
        await self._outlast_older_workers()
        await self._policies.catch_up()
        taken = self.table.checkpoint.position
        if command:
            warn_of_older_definitions(command, self.table)
            position = await asyncio.to_thread(deployment.submit, command, self.table)
        else:
            position = await asyncio.to_thread(deployment.append, pack(Tick(wall_ms())))
        self._route.start_position = await asyncio.to_thread(self._last_needed, taken, position)
        self._has_started = True
        member = asyncio.create_task(self._group.run(self._policies))
        while not member.done():
            await asyncio.wait([member], timeout=COMMIT_INTERVAL_S)
            await self._commit()
            commands.has_taken_effect(position, self.table)  # raises if another worker's came in between
        member.result()

    def _last_needed(self, taken: int, own: int) -> int:
        """The last record of the tally log that route has to wait for.

        After a crash learn first remakes the rows that it held back, and decisions need not wait for that.
        """
        if taken < 0 or not self._policies.is_pinned:
            return own
        needed = taken
        for raw in self._deployment.read((self._topics.tallies, 0), range(taken + 1, own + 1)):
            record = read_tally_record(raw.value or b"", raw.offset)
            if isinstance(record, Command) and (needed > taken or not commands.is_idle(record, self.table)):
                needed = raw.offset
        return needed

    async def _outlast_older_workers(self) -> None:
        """A new cluster, or one that has just started, may take a while to have the group's coordinator."""
        said = None
        while True:
            try:
                if not await asyncio.to_thread(self._deployment.admin.older_workers):
                    return
                why = OLDER_WORKERS
            except UnavailableError as error:
                why = str(error)
            if why != said:
                log.warning("waiting to start: %s", why)
                said = why
            await asyncio.sleep(COMMIT_INTERVAL_S)

    async def _commit(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                # One at a time, or they would pile up behind a silent coordinator.
                while self._committing and not self._committing.done():
                    await asyncio.wait([self._committing])
                finished = dict(self._carrier.finished)
                if finished and finished != self._committed:
                    self._committing = asyncio.create_task(self._send_commit(finished))
                    await asyncio.shield(self._committing)

    async def _send_commit(self, finished: dict[Partition, Commit]) -> None:
        if all(await asyncio.gather(self._group.commit(finished), self._bookmarks.save(finished))):
            self._committed = finished

    async def _say_why_unready(self) -> None:
        quiet_since_s = time.monotonic()
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            if (hindrance := self._hindrance()) is None:
                quiet_since_s = time.monotonic()
            elif time.monotonic() - quiet_since_s > UNREADY_WARNING_S:
                log.warning("the worker is not ready: %s", hindrance)
                quiet_since_s = time.monotonic()

    async def _raise_failure(self) -> None:
        raise await self._failures.get()
