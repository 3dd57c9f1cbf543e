"""The Kafka worker: starts and stops the stages as Faust hands partitions over."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from aiokafka.errors import KafkaError

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply
from stream_app.engine.log.rows import PolicyTable
from stream_app.errors import UnavailableError
from stream_app.model.config import ExperimentConfig
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka.admin import Partition
from stream_app.runtime.kafka.assign_stage import AssignStage
from stream_app.runtime.kafka.catalog import Catalog
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.gateway import Gateway
from stream_app.runtime.kafka.group import Group
from stream_app.runtime.kafka.learn_stage import LearnStage
from stream_app.runtime.kafka.route_stage import RouteStage
from stream_app.runtime.kafka.stage import Context, Stage
from stream_app.service.health import Health

log = logging.getLogger(__name__)

COMMIT_INTERVAL_S = 1.0
COMMIT_TIMEOUT_S = 3.0
REFRESH_TIMEOUT_S = 2.0
LEAVE_TIMEOUT_S = 5.0


class KafkaWorker:
    def __init__(
        self, deployment: KafkaDeployment, experiments: list[ExperimentConfig], session_timeout_s: float
    ) -> None:
        deployment.admin.check_group()
        self.health = Health()
        self._deployment, self._experiments = deployment, experiments
        self._session_timeout_s = session_timeout_s
        self._topics = deployment.settings.topics
        self._context = Context(
            deployment.settings, deployment.admin, deployment.shards, self.health, self._fail
        )
        self._catalog = Catalog(self._context)
        self._gateway = Gateway(self._context, self._catalog)
        self._route = RouteStage(self._context, self._catalog)
        self._assign = AssignStage(self._context, self._gateway)
        self._learn: LearnStage | None = None
        self._owns_tallies = self._stopping = False
        self._committed: dict[Partition, tuple[int, str]] = {}
        self._committing: asyncio.Task[None] | None = None
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()

    @property
    def table(self) -> PolicyTable:
        return self._catalog.table

    @property
    def ready(self) -> bool:
        return self._route.ready and self._assign.ready and self._gateway.ready

    @property
    def learns(self) -> bool:
        return self._owns_tallies

    async def refresh(self) -> None:
        try:
            await asyncio.wait_for(self._catalog.reach_end(), REFRESH_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError("cannot read the experiments from Kafka; retry shortly") from None

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes | None]:
        return await self._gateway.assign(exposures)

    async def record(self, outcomes: Sequence[bytes]) -> None:
        await self._gateway.record(outcomes)

    async def run(self, stopping: asyncio.Event) -> None:
        self._group = Group(self._deployment.settings, self._session_timeout_s, self)
        self._learn = LearnStage(self._context, self._catalog, self._group.policy_rows)
        self._catalog.start()
        self._gateway.start()
        tasks = [asyncio.create_task(job) for job in (stopping.wait(), self._raise_failure(), self._work())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._stopping = True
            await self.on_revoked()
            await asyncio.gather(self._gateway.stop(), self._catalog.stop())
            await asyncio.wait([asyncio.create_task(self._group.stop())], timeout=LEAVE_TIMEOUT_S)
            for task in tasks:
                task.cancel()

    async def on_revoked(self) -> None:
        self._owns_tallies = False
        if self._learn:
            self._learn.table_recovered.clear()
        stages: list[Stage | None] = [self._route, self._assign, self._learn]
        await asyncio.gather(*(stage.stop() for stage in stages if stage))
        await self._commit()
        self._context.finished.clear()
        self.health.forget_partitions()

    async def on_assigned(self, partitions: list[Partition]) -> None:
        if self._stopping:
            return
        topics = self._topics
        self._route.partitions = [p for p in partitions if p[0] in (topics.exposures, topics.outcomes)]
        self._assign.numbers = [number for topic, number in partitions if topic == topics.shards]
        self._owns_tallies = (topics.tallies, 0) in partitions
        log.info("assigned shards %s%s", self._assign.numbers, " and learn" if self._owns_tallies else "")
        self._route.start()
        self._assign.start()
        if self._learn and self._owns_tallies:
            self._learn.start()

    async def on_table_recovered(self) -> None:
        if self._learn:
            self._learn.table_recovered.set()

    async def _work(self) -> None:
        await self._catalog.reach_end()
        command = Apply(wall_ms(), self._experiments)
        commands.check(command, self.table.experiments)
        self._route.start_position = await asyncio.to_thread(self._deployment.append, command)
        member = asyncio.create_task(self._group.run())
        while not member.done():
            await asyncio.wait([member], timeout=COMMIT_INTERVAL_S)
            await self._commit()
            if command.experiments and self.table.checkpoint.position >= self._route.start_position:
                # A worker that started at the same time may have created these experiments otherwise.
                commands.check(command, self.table.experiments)
                command.experiments = []
        member.result()

    async def _commit(self) -> None:
        """A commit that fails costs only repeats, which readers drop."""
        with suppress(TimeoutError):
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                # One at a time, or they would pile up behind a silent coordinator.
                while self._committing and not self._committing.done():
                    await asyncio.wait([self._committing])
                finished = dict(self._context.finished)
                if finished and finished != self._committed:
                    self._committing = asyncio.create_task(self._send_commit(finished))
                    await asyncio.shield(self._committing)

    async def _send_commit(self, finished: dict[Partition, tuple[int, str]]) -> None:
        with suppress(KafkaError):
            await self._group.commit(finished)
            self._committed = finished

    def _fail(self, error: BaseException) -> None:
        self._failures.put_nowait(error)

    async def _raise_failure(self) -> None:
        raise await self._failures.get()
