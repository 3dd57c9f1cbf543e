"""Delivers notifications to one sink, in order for each experiment, and tries again after a failure."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from stream_app.model.notification import Notification
from stream_app.runtime.clock import wall_ms
from stream_app.service.health import Health

log = logging.getLogger(__name__)

AT_ONCE = 4
TIMEOUT_S = 10.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 300.0
GIVE_UP_AFTER_MS = 24 * 3_600_000
# A refusal may be of a receiver that is being deployed, so it gets some minutes.
MOST_REFUSALS = 10
MOST_WAITING = 200  # of one experiment, all of whose arms may fail at once
WARNING_INTERVAL_S = 60


class DeliveryError(Exception):
    """Its message is logged, so it quotes neither an address nor an answer."""

    def __init__(self, cause: str, *, is_refusal: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.is_refusal, self.retry_after_s = is_refusal, retry_after_s


class Sink(Protocol):
    name: str

    async def send(self, notification: Notification) -> None:
        """Raises DeliveryError."""


@dataclass
class _Line:
    """One experiment's notifications, and how the first has fared."""

    waiting: deque[Notification] = field(default_factory=deque)
    pause_s: float = 0
    refusals: int = 0


class Courier:
    def __init__(self, sink: Sink, health: Health, on_done: Callable[[str, Notification], None]) -> None:
        """`on_done` gets the sink's name and each notification that was delivered or given up."""
        self._sink, self._health, self._on_done = sink, health, on_done
        self._lines: dict[str, _Line] = {}
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._quiet_until_s = 0.0

    def add(self, notification: Notification) -> None:
        name = notification.experiment
        if name not in self._lines:
            self._lines[name] = _Line()
            self._due.put_nowait(name)
        waiting = self._lines[name].waiting
        waiting.append(notification)
        if len(waiting) > MOST_WAITING:
            self._give_up(waiting[1], "too many wait behind it")  # the first may be on its way
            del waiting[1]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(AT_ONCE):
                tasks.create_task(self._deliver())

    async def _deliver(self) -> None:
        while True:
            name = await self._due.get()
            line = self._lines[name]
            try:
                await self._send(line.waiting[0])
            except DeliveryError as error:
                self._fail(name, error)
                await asyncio.sleep(FIRST_PAUSE_S)  # or a thousand experiments would each try at once
            else:
                self._finish(line.waiting[0], "delivered")
                self._move_on(name)

    async def _send(self, notification: Notification) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await self._sink.send(notification)
        except TimeoutError:
            raise DeliveryError(f"no answer in {TIMEOUT_S:g} s") from None

    def _fail(self, name: str, error: DeliveryError) -> None:
        line = self._lines[name]
        line.refusals += error.is_refusal
        self._health.count({("notifications", self._sink.name, "failed"): 1})
        if line.refusals >= MOST_REFUSALS or wall_ms() - line.waiting[0].ts >= GIVE_UP_AFTER_MS:
            self._give_up(line.waiting[0], str(error))
            self._move_on(name)
            return
        if time.monotonic() >= self._quiet_until_s:
            self._quiet_until_s = time.monotonic() + WARNING_INTERVAL_S
            log.warning("cannot notify the %s, and will try again: %s", self._sink.name, error)
        line.pause_s = min(max(2 * line.pause_s, FIRST_PAUSE_S, error.retry_after_s), LONGEST_PAUSE_S)
        asyncio.get_running_loop().call_later(line.pause_s, self._due.put_nowait, name)

    def _move_on(self, name: str) -> None:
        waiting = self._lines.pop(name).waiting
        waiting.popleft()
        if waiting:
            self._lines[name] = _Line(waiting)
            self._due.put_nowait(name)

    def _give_up(self, notification: Notification, cause: str) -> None:
        what = f"notification {notification.id} of experiment {notification.experiment!r}"
        log.error("gave up sending %s to the %s: %s", what, self._sink.name, cause)
        self._finish(notification, "given_up")

    def _finish(self, notification: Notification, fate: str) -> None:
        self._health.count({("notifications", self._sink.name, fate): 1})
        self._on_done(self._sink.name, notification)
