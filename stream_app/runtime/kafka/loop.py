"""What the loops of a Kafka worker share, and how one is kept running."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stream_app.errors import FormatError, UnavailableError
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.connection import MissingOffsetError

if TYPE_CHECKING:  # they bring in numba and Prometheus's client, which a `disable` should not wait for
    from stream_app.runtime.kafka.carrier import Carrier
    from stream_app.service.health import Health

log = logging.getLogger(__name__)

RESTART_PAUSE_S = 1.0
FINISH_TIMEOUT_S = 4.0


@dataclass
class Context:
    settings: KafkaSettings
    admin: Admin
    shards: int
    carrier: "Carrier"
    health: "Health"
    fail: Callable[[BaseException], None]  # ends the worker


class Loop(ABC):
    """It starts again from acknowledged positions after any error from Kafka."""

    def __init__(self, context: Context) -> None:
        self.context, self.carrier, self.topics = context, context.carrier, context.settings.topics
        self.ready = False
        # Held from taking input until its output is acknowledged, so that a handover repeats nothing.
        self.busy = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    @abstractmethod
    async def run(self) -> None: ...

    def start(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        task, self._task = self._task, None
        if task is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(FINISH_TIMEOUT_S), self.busy:
                task.cancel()
        while not task.done():  # aiokafka swallows a cancellation that comes while it closes a client
            task.cancel()
            await asyncio.wait([task], timeout=RESTART_PAUSE_S)

    async def _keep_running(self) -> None:
        while True:
            try:
                await self.run()
            except UnavailableError as error:
                log.error("%s starts again after an error: %s", type(self).__name__, error)
            except MissingOffsetError as error:
                return self.context.fail(FormatError(f"{error}, so results cannot be rebuilt from the log"))
            except Exception as error:
                return self.context.fail(error)
            finally:
                self.ready = False
            await asyncio.sleep(RESTART_PAUSE_S)


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    """And clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()
