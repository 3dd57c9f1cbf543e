"""Runs a worker as the whole of a process."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

import uvloop

from stream_app.runtime.memory import tune_for_batches
from stream_app.service.backend import Backend
from stream_app.service.server import HttpSettings, serving

log = logging.getLogger(__name__)

# A scrape or a heartbeat in another thread delays a decision by up to this, each time it takes a turn.
THREAD_SWITCH_S = 0.001

Job = Callable[[], Coroutine[Any, Any, None]]


class Worker(Backend, Protocol):
    def run(self, stopping: asyncio.Event) -> Coroutine[Any, Any, None]:
        """Work until `stopping` is set, then drain."""


def run_until_signalled(worker: Worker, http: HttpSettings, upkeep: Job) -> None:
    """`upkeep` runs beside it, and ends only by a failure."""
    tune_for_batches()
    sys.setswitchinterval(THREAD_SWITCH_S)
    uvloop.run(_run(worker, http, upkeep))


async def _run(worker: Worker, http: HttpSettings, upkeep: Job) -> None:
    signalled, stopping = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with serving(worker, http):
        log.info("listening on http://%s:%d", http.host, http.port)
        working, keeping = asyncio.create_task(worker.run(stopping)), asyncio.create_task(upkeep())
        for task in (working, keeping):
            task.add_done_callback(lambda _: signalled.set())
        await signalled.wait()
    keeping.cancel()
    stopping.set()
    await working
    with suppress(asyncio.CancelledError):
        await keeping
    log.info("stopped")
