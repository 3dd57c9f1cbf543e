"""Runs a worker as the whole of a process."""

import asyncio
import ctypes
import gc
import logging
import platform
import signal
import sys
from collections.abc import Coroutine
from typing import Any, Protocol

import uvloop

from stream_app.service.backend import Backend
from stream_app.service.server import HttpSettings, serving

log = logging.getLogger(__name__)

# Batches make many short-lived objects and few cycles, so the default threshold wastes time.
GC_THRESHOLD = 200_000
# A scrape or a heartbeat in another thread delays a decision by up to this, each time it takes a turn.
THREAD_SWITCH_S = 0.001
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, by their numbers in malloc.h.
MALLOC_THRESHOLDS = {-1: 128 * 1024 * 1024, -3: 16 * 1024 * 1024}


class Worker(Backend, Protocol):
    def run(self, stopping: asyncio.Event) -> Coroutine[Any, Any, None]:
        """Work until `stopping` is set, then drain."""


def run_until_signalled(worker: Worker, http: HttpSettings) -> None:
    _keep_freed_memory()
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(THREAD_SWITCH_S)
    uvloop.run(_run(worker, http))


def _keep_freed_memory() -> None:
    """glibc would hand each batch's buffers back to the kernel, and fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, size_bytes in MALLOC_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(parameter, size_bytes)


async def _run(worker: Worker, http: HttpSettings) -> None:
    signalled, stopping = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with serving(worker, http):
        log.info("listening on http://%s:%d", http.host, http.port)
        working = asyncio.create_task(worker.run(stopping))
        working.add_done_callback(lambda _: signalled.set())
        await signalled.wait()
    stopping.set()
    await working
    log.info("stopped")
