"""Joins concurrent requests into one call, so that they share a write to the log."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from stream_app.errors import UnavailableError

MAX_WAITING_EVENTS = 100_000
MAX_WAITING_BYTES = 64 * 1024 * 1024
MAX_CALLS_AT_ONCE = 4
# Callers who each wait for their answer send no more, however long a call is held. So they are counted this
# often, and in between a call goes as soon as it has that many.
RECOUNT_S = 0.1

R = TypeVar("R")


class OverloadedError(UnavailableError):
    pass


class Batcher(Generic[R]):
    def __init__(self, handle: Callable[[Sequence[bytes]], Awaitable[R]], spacing_s: float) -> None:
        """A call that would follow the last within `spacing_s` waits for more requests."""
        self._handle, self._spacing_s = handle, spacing_s
        self._requests = self._enough = 0
        self._next_call_s = self._recount_s = 0.0
        self._release = asyncio.Event()
        self._events: list[bytes] = []
        self._bytes = 0
        self._call: asyncio.Task[R] | None = None
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def submit(self, events: Sequence[bytes]) -> tuple[R, slice]:
        """The result of the whole batch, and the place of these events in it."""
        size = sum(map(len, events))
        is_full = (
            len(self._events) + len(events) > MAX_WAITING_EVENTS or self._bytes + size > MAX_WAITING_BYTES
        )
        if is_full and self._events:  # a source can make more than the limit of one request
            raise OverloadedError("too many events are waiting; retry shortly")
        place = slice(len(self._events), len(self._events) + len(events))
        self._events += events
        self._bytes += size
        self._requests += 1
        if self._requests == self._enough:
            self._release.set()
        if self._call is None:
            self._call = asyncio.create_task(self._run())
        return await asyncio.shield(self._call), place

    async def _run(self) -> R:
        await self._gather()
        async with self._slots:
            self._requests, self._next_call_s = 0, time.monotonic() + self._spacing_s
            events, self._events, self._bytes, self._call = self._events, [], 0, None
            return await self._handle(events)

    async def _gather(self) -> None:
        now_s = time.monotonic()
        recounts = now_s >= self._recount_s
        if now_s < self._next_call_s and (recounts or self._requests < self._enough):
            self._release.clear()
            self._enough = 0 if recounts else self._enough
            timer = asyncio.get_running_loop().call_later(self._next_call_s - now_s, self._release.set)
            await self._release.wait()
            timer.cancel()
            if recounts:
                self._enough, self._recount_s = self._requests, now_s + RECOUNT_S
