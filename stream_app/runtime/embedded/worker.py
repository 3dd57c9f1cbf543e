"""The embedded worker: the pipeline behind the HTTP service, with a timer."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from stream_app.engine import pacing
from stream_app.engine.log.records import Command
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import UnavailableError
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.embedded.notifying import FolderLedger
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.notify.notifier import keep_notifying
from stream_app.runtime.notify.webhook import Webhook
from stream_app.service.backend import UnconfirmedError
from stream_app.service.health import Health

log = logging.getLogger(__name__)


class EmbeddedWorker:
    learns = knows_experiments = True
    call_spacing_s = 0.003

    def __init__(self, pipeline: Pipeline, webhook: Webhook | None = None) -> None:
        self.health = Health()
        self.ready = True
        self._pipeline, self._webhook = pipeline, webhook
        self._has_news = False
        self._pacer = pacing.Pacer(pipeline.store.shards)
        self._clock_offset_ms = max(wall_ms(), *pipeline.watermarks_ms) - time.monotonic_ns() // 10**6

    @property
    def table(self) -> PolicyTable:
        return self._pipeline.table

    async def refresh(self) -> None:
        self._pipeline.catch_up()

    async def execute(self, command: Command) -> None:
        if not self.ready:
            raise UnavailableError("the data folder cannot be written; retry shortly")
        try:
            with self._watching_the_store():
                self._pipeline.execute(command)
        except UnavailableError as error:  # a commit can fail after its bytes are on the disk
            raise UnconfirmedError(str(error)) from None

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes]:
        started = time.perf_counter()
        with self._watching_the_store():
            decisions = self._pipeline.assign(exposures, self._attend(), wall_ms(), self._pacer)
        self.health.decision_latency.observe(time.perf_counter() - started)
        self.health.count({("events", "exposure"): len(exposures)})
        self._has_news = True
        return decisions

    async def record(self, outcomes: Sequence[bytes]) -> None:
        if not self.ready:  # each try would load the whole state again
            raise UnavailableError("the data folder cannot be written; retry shortly")
        with self._watching_the_store():
            self._pipeline.record(outcomes, self._attend(), wall_ms(), self._pacer)
        self.health.count({("events", "outcome"): len(outcomes)})
        self._has_news = True

    async def run(self, stopping: asyncio.Event) -> None:
        notifying = asyncio.create_task(self._notify())
        try:
            await self._keep_ticking(stopping)
        finally:
            notifying.cancel()
            await asyncio.wait([notifying])

    async def _notify(self) -> None:
        if self._webhook:
            ledger = FolderLedger(self._pipeline.store)
            await keep_notifying(ledger.opening, self._webhook, lambda: self.table, self.health)

    async def _keep_ticking(self, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            started = time.perf_counter()
            self._tick()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), pacing.tick_interval_s(time.perf_counter() - started))
        # The last tick brings the stored status up to date with everything that was acknowledged.
        self._tick(everywhere=True)

    def _now_ms(self) -> int:
        """Arrival time is steady, so that a jump of the wall clock neither closes windows nor holds them."""
        return self._clock_offset_ms + time.monotonic_ns() // 10**6

    def _attend(self) -> int:
        """The time, once any outage before it is logged."""
        now_ms = self._now_ms()
        if outage := self._pacer.outage(now_ms):
            self._pipeline.excuse(outage)
        if outage or self.ready:
            self._pacer.note_attendance(now_ms)
        return now_ms

    def _tick(self, *, everywhere: bool = False) -> None:
        pacer = self._pacer
        with contextlib.suppress(UnavailableError), self._watching_the_store():
            self._pipeline.catch_up()
            now_ms = self._attend()
            # After a failure, only a write shows that the store works again.
            due = list(range(pacer.shards)) if everywhere or not self.ready else pacer.due(now_ms, self.table)
            if due or self._has_news:
                self._pipeline.advance(now_ms, due)
                pacer.note_watermarks(due, now_ms)
                self._has_news, self.ready = False, True
                self.health.watermarks_ms |= dict.fromkeys(due, wall_ms())

    @contextlib.contextmanager
    def _watching_the_store(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            if self.ready:
                log.error("%s; refusing events until the store can be written", error)
            self.ready = False
            raise
