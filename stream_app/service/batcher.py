"""Joins concurrent requests into one call, so that they share a write to the log."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from stream_app.errors import UnavailableError

MAX_WAITING_EVENTS = 100_000
MAX_WAITING_BYTES = 64 * 1024 * 1024
MAX_CALLS_AT_ONCE = 4

R = TypeVar("R")


class OverloadedError(UnavailableError):
    pass


class Batcher(Generic[R]):
    def __init__(self, handle: Callable[[Sequence[bytes]], Awaitable[R]]) -> None:
        self._handle = handle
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
        if self._call is None:
            self._call = asyncio.create_task(self._run())
        return await asyncio.shield(self._call), place

    async def _run(self) -> R:
        async with self._slots:
            events, self._events, self._bytes, self._call = self._events, [], 0, None
            return await self._handle(events)
