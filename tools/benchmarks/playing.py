"""Play a schedule to a contestant, open-loop: a delay counts from when its exposure was due to be sent.

The player shares the cores with the broker and the contestant, so it only writes bytes that are ready, and
notes when decisions come. It opens them afterwards.
"""

import gc
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import uvloop
from aiokafka.record.default_records import DefaultRecordBatch

from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.connection import connect
from tools.benchmarks import recount
from tools.benchmarks.backlog import PARTITIONS
from tools.benchmarks.contestants import PREFIX
from tools.benchmarks.draining import wait_for_decisions
from tools.benchmarks.figures import percentiles_ms
from tools.benchmarks.launch import Program
from tools.benchmarks.steady import STEP_MS, Schedule, produce_request

CONNECTING_S = 0.5


class Usage(NamedTuple):
    """In seconds."""

    clock: float
    cpu: float
    compiler: float
    player: float


def play(
    program: Program, broker: str, schedule: Schedule, decisions_by_end: int
) -> dict[int, dict[str, float]]:
    """The figures of each measured phase, by its rate."""
    requests = [produce_request(PREFIX, batches) if batches else b"" for batches in schedule.steps]
    spans, stopped = {}, threading.Event()
    gc.disable()  # a pause here would be charged to the contestant
    with ThreadPoolExecutor() as threads:
        try:
            reading = threads.submit(uvloop.run, _read(broker, decisions_by_end, stopped))
            start = phase_start = time.monotonic() + CONNECTING_S
            sending = threads.submit(_send, broker, requests, start, stopped)
            for phase in schedule.phases:
                if phase.measured_s:
                    edges = phase_start + phase.lead_in_s, phase_start + phase.seconds
                    spans[phase.events_per_s] = [_usage_at(program, edge) for edge in edges]
                phase_start += phase.seconds
            sending.result()
            wait_for_decisions(program, broker, decisions_by_end)
            read = reading.result(timeout=60)
        finally:
            stopped.set()
            gc.enable()
    ts, read_at = _open(read)
    due_at = start + schedule.due_s(ts)
    figures = {}
    for rate, (before, after) in spans.items():
        used = Usage(*np.subtract(after, before).tolist())
        delays = (read_at - due_at)[(before.clock <= due_at) & (due_at < after.clock)]
        figures[rate] = {"cores": round(used.cpu / used.clock, 3)} | percentiles_ms(delays)
        figures[rate] |= {
            "jit_share": round(used.compiler / used.cpu, 3),
            "player_cores": round(used.player / used.clock, 3),
        }
    return figures


def _usage_at(program: Program, moment: float) -> Usage:
    time.sleep(max(0, moment - time.monotonic()))
    return Usage(
        time.monotonic(), program.meter.cpu_seconds(), program.meter.compiler_seconds(), time.process_time()
    )


def _send(broker: str, requests: list[bytes], start: float, stopped: threading.Event) -> None:
    host, port = broker.split(":")
    with socket.create_connection((host, int(port))) as wire:
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for step, request in enumerate(requests):
            if stopped.is_set():
                return
            if (early_s := start + step * STEP_MS / 1000 - time.monotonic()) > 0:
                time.sleep(early_s)
            wire.sendall(request)


async def _read(
    broker: str, decisions_by_end: int, stopped: threading.Event
) -> list[tuple[float, memoryview]]:
    """Each batch of decisions from now on, with the time at which it came."""
    topic, read = f"{PREFIX}.decisions", []
    async with connect(KafkaSettings((broker,)), [topic]) as connection:
        positions = await connection.ends((topic, number) for number in range(PARTITIONS))
        while sum(positions.values()) < decisions_by_end and not stopped.is_set():
            fetched, now = await connection.fetch(positions, 500, 1 << 24, 1 << 20), time.monotonic()
            for part in fetched:
                positions[part.partition] = part.opened.next_offset
                read += [(now, batch.data) for batch in part.opened.batches]
    return read


def _open(read: list[tuple[float, memoryview]]) -> tuple[np.ndarray, np.ndarray]:
    """Each decision's `ts`, and when it came."""
    values = [[record.value for record in DefaultRecordBatch(bytes(batch))] for _, batch in read]
    decisions = recount.parse_decisions([value for batch in values for value in batch])
    return decisions["ts"].to_numpy(), np.repeat([at for at, _ in read], [len(batch) for batch in values])
