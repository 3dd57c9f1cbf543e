"""What the stages of a Kafka worker share, and how one is kept running."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from aiokafka.errors import KafkaError

from stream_app.errors import FormatError, UnavailableError
from stream_app.runtime.kafka.admin import Admin, Partition
from stream_app.runtime.kafka.broker_clock import BrokerClock
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.connection import MissingOffsetError
from stream_app.service.health import Health

log = logging.getLogger(__name__)

RESTART_PAUSE_S = 1.0
FINISH_TIMEOUT_S = 4.0


@dataclass
class Context:
    settings: KafkaSettings
    admin: Admin
    shards: int
    health: Health
    fail: Callable[[BaseException], None]  # ends the worker
    clock: BrokerClock = field(default_factory=BrokerClock)
    # By partition: the offset before which all output is acknowledged, and the id of its topic.
    finished: dict[Partition, tuple[int, str]] = field(default_factory=dict)
    # Whether this worker has logged events since its last watermark.
    has_news: bool = False


class Stage(ABC):
    """A loop that starts again from acknowledged positions after any error from Kafka."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.topics = context.settings.topics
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
        task.cancel()
        await asyncio.wait([task])

    async def _keep_running(self) -> None:
        while True:
            try:
                await self.run()
            except (KafkaError, UnavailableError) as error:
                log.error("%s starts again after an error: %s", type(self).__name__, error)
                await asyncio.sleep(RESTART_PAUSE_S)
            except MissingOffsetError as error:
                return self.context.fail(FormatError(f"{error}, so results cannot be rebuilt from the log"))
            except Exception as error:
                return self.context.fail(error)
