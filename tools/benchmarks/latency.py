"""Latencies and idle costs. Load is open-loop: a delay counts from when its event was due to be sent."""

import asyncio
import contextlib
import gc
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import uvloop

from tools.benchmarks import parts
from tools.benchmarks.backlog import Shape
from tools.benchmarks.figures import percentiles_ms, run_chosen
from tools.benchmarks.launch import Worker
from tools.benchmarks.steady import Phase, SteadyTraffic
from tools.kafka.local import LocalKafka

WARM_UP_S, MEASURED_S = 30, 30
EVENTS_PER_S = 20_000
REQUESTS_PER_S = 1_000
IDLE_S = 120
TRIALS = 10
PLAIN = Shape()


@contextlib.contextmanager
def running(on_kafka: bool, shape: Shape = PLAIN) -> Iterator[tuple[Worker, str, Path]]:
    """A ready worker, its broker, and the folder that its logs are stored in."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if on_kafka:
            kafka = stack.enter_context(LocalKafka())
            broker, stored, options = kafka.address, kafka.directory / "data", ["--broker", kafka.address]
        else:
            broker, stored, options = "", folder / "data", ["--data-dir", str(folder / "data")]
        worker = stack.enter_context(Worker(folder, shape, options))
        worker.wait_for("/readyz", worker.is_ready)
        yield worker, broker, stored


async def on_schedule(interval_s: float, warm_up_s: int = WARM_UP_S, measured_s: int = MEASURED_S):
    """Yields each due time, and whether the warm-up is over."""
    started = time.perf_counter()
    for step in range(round((warm_up_s + measured_s) / interval_s)):
        due = started + step * interval_s
        await asyncio.sleep(due - time.perf_counter())
        yield due, step * interval_s >= warm_up_s


def time_decisions(shape: Shape, phase: Phase) -> dict[str, float]:
    """The live part of `throughput`, for armstream alone."""
    entry = parts.Entry("armstream", "live")
    return parts.live(entry, SteadyTraffic([phase], shape, seed=1))[phase.events_per_s]


def exposure_to_decision():
    return time_decisions(PLAIN, Phase(EVENTS_PER_S, WARM_UP_S, MEASURED_S))


async def _request_delays(url: str) -> dict[str, float]:
    delays, failed = [], 0

    async def ask(due: float, measured: bool) -> None:
        nonlocal failed
        body = b'{"experiment":"checkout-0","unit":"%s"}' % str(uuid.uuid4()).encode()
        async with session.post(f"{url}/v1/assign", data=body) as response:
            await response.read()
        failed += response.status != 200
        if measured:
            delays.append(time.perf_counter() - due)

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as requests:
        async for due, measured in on_schedule(1 / REQUESTS_PER_S):
            requests.create_task(ask(due, measured))
    return percentiles_ms(delays) | {"failed": failed}


def _http(on_kafka: bool):
    with running(on_kafka) as (worker, _, _):
        before = worker.meter.cpu_seconds()
        return uvloop.run(_request_delays(worker.url)) | _core_share(worker, before)


def _core_share(worker: Worker, before: float) -> dict[str, float]:
    return {"share_of_a_core": round((worker.meter.cpu_seconds() - before) / (WARM_UP_S + MEASURED_S), 2)}


def http_embedded():
    return _http(on_kafka=False)


def http_kafka():
    return _http(on_kafka=True)


async def _feedback_delays(url: str) -> tuple[list[float], list[float]]:
    """From sending outcomes until the status shows them, and until new propensities are in use."""

    async def call(path: str, events=None):
        async with session.request("POST" if events else "GET", url + path, json=events) as response:
            response.raise_for_status()
            return await response.json()

    shown, steered = [], []
    async with aiohttp.ClientSession() as session:
        for trial, name in enumerate(Shape(TRIALS).experiment_names):
            decisions = await call(
                "/v1/assign", [{"experiment": name, "unit": f"{name}-{n}"} for n in range(500)]
            )
            buyers = [decision["unit"] for decision in decisions if decision["arm"] == "control"]
            await asyncio.sleep(trial / TRIALS)  # to meet watermarks and ticks at every phase
            sent_at = time.time()
            await call("/v1/outcomes", [{"unit": unit, "metric": "purchase"} for unit in buyers])
            while (await call(f"/v1/experiments/{name}"))["arms"][0]["so_far"]["purchase"] < len(buyers):
                await asyncio.sleep(0.02)
            shown.append(time.time() - sent_at)
            while (await call("/v1/assign", {"experiment": name, "unit": uuid.uuid4().hex}))["epoch"] == 0:
                await asyncio.sleep(0.02)
            steered.append(time.time() - sent_at)
    return shown, steered


def outcome_to_feedback():
    figures = {}
    for runtime in ("embedded", "kafka"):
        with running(runtime == "kafka", Shape(TRIALS)) as (worker, _, _):
            shown, steered = uvloop.run(_feedback_delays(worker.url))
            figures[runtime] = {"so_far": percentiles_ms(shown), "new_propensities": percentiles_ms(steered)}
    return figures


def idle():
    def stored_bytes(folder: Path) -> int:
        if (database := folder / "armstream.sqlite").exists():
            with contextlib.closing(sqlite3.connect(database)) as connection:
                return connection.execute("SELECT sum(length(data) + 40) FROM logs").fetchone()[0]
        return sum(file.stat().st_size for file in folder.glob("armstream.*/*.log"))

    with running(on_kafka=False) as embedded, running(on_kafka=True) as kafka:
        time.sleep(5)
        both = {"embedded": embedded, "kafka": kafka}
        before = {
            name: (w.meter.cpu_seconds(), stored_bytes(folder)) for name, (w, _, folder) in both.items()
        }
        time.sleep(IDLE_S)
        return {
            name: {
                "share_of_a_core": round((worker.meter.cpu_seconds() - before[name][0]) / IDLE_S, 4),
                "log_mb_a_day": round((stored_bytes(folder) - before[name][1]) / IDLE_S * 86_400 / 1e6, 1),
                "memory_mb": round(worker.meter.sample_memory() / 1e6),
            }
            for name, (worker, _, folder) in both.items()
        }


def help_text():
    delays = []
    for _ in range(TRIALS):
        started = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("armstream"), "--help"], check=True, capture_output=True
        )
        delays.append(time.perf_counter() - started)
    return percentiles_ms(delays)


if __name__ == "__main__":
    gc.disable()  # a pause here would be charged to the worker
    run_chosen(
        "latency.json",
        exposure_to_decision,
        http_embedded,
        http_kafka,
        outcome_to_feedback,
        idle,
        help_text,
    )
