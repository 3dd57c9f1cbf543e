"""How long a caller waits for the log when its answer can be had without it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from stream_app.errors import UnavailableError

# Half of the Python client's default timeout, and more for an array, which takes longer on a good day too.
WAIT_S = 0.5
WAIT_AN_EVENT_S = 0.0002
PAUSE_AFTER_FAILURE_S = 1.0

Attempt = Callable[[], Coroutine[Any, Any, list[bytes]]]


class Patience:
    """Only the first callers of an outage wait. The others are spared while an attempt is overdue."""

    def __init__(self) -> None:
        self._overdue: set[asyncio.Task[list[bytes] | None]] = set()
        self._paused_until_s = 0.0

    async def decisions(self, attempt: Attempt, events: int) -> list[bytes] | None:
        """None if the log fails or is slow."""
        if self._overdue or time.monotonic() < self._paused_until_s:
            return None
        task = asyncio.create_task(self._try(attempt))
        await asyncio.wait([task], timeout=WAIT_S + events * WAIT_AN_EVENT_S)
        if task.done():
            return task.result()
        self._overdue.add(task)
        task.add_done_callback(self._overdue.discard)
        return None

    async def _try(self, attempt: Attempt) -> list[bytes] | None:
        try:
            return await attempt()
        except UnavailableError:
            self._paused_until_s = time.monotonic() + PAUSE_AFTER_FAILURE_S
            return None
