"""A worker's rate, memory, pauses and restart as units grow, and how two workers share one experiment.

The largest run stores about 30 GB in the temporary folder.
"""

import contextlib
import json
import time
import urllib.request
from pathlib import Path

from tools.benchmarks.backlog import Backlog, Shape, create_topics, load
from tools.benchmarks.figures import run_chosen
from tools.benchmarks.launch import Worker
from tools.kafka.local import LocalKafka

EVENTS_A_MILLION_UNITS = 1_406_000
PREFIX, EXPERIMENT = "armstream", "checkout-0"


def fill(broker: str, million_units: int) -> tuple[int, int]:
    """Load a backlog, and return its events and units."""
    create_topics(broker, PREFIX, ["exposures", "outcomes"])
    events = units = 0
    for seed in range(million_units):
        backlog = Backlog(EVENTS_A_MILLION_UNITS, Shape(), seed)
        load(broker, PREFIX, backlog.batches)
        events, units = events + EVENTS_A_MILLION_UNITS, units + len(backlog.units)
    return events, units


def drain(workers: list[Worker], units: int) -> float:
    """Wait until the units are closed, and return the longest that a probe went unanswered."""
    pauses = [0.0]

    def done() -> bool:
        started = time.perf_counter()
        workers[0].is_ready()
        pauses.append(time.perf_counter() - started)
        return len(pauses) % 4 == 0 and workers[0].status(EXPERIMENT)["closed"] == units

    workers[0].wait_for("windows to close", done, timeout_s=1800)
    return max(pauses)


def serves_every_shard(worker: Worker) -> bool:
    body = json.dumps([{"experiment": EXPERIMENT, "unit": unit} for unit in range(200)]).encode()
    try:
        urllib.request.urlopen(f"{worker.url}/v1/assign", body, timeout=30).close()
    except OSError:
        return False
    return True


def topic_bytes(folder: Path, role: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(f"data/{PREFIX}.{role}-*/*.log"))


def _at_size(million_units: int):
    with LocalKafka() as kafka:
        events, units = fill(kafka.address, million_units)
        options = kafka.directory, Shape(), ["--broker", kafka.address]
        with Worker(*options) as worker:
            worker.wait_for("/readyz", worker.is_ready)
            before = worker.meter.cpu_seconds()
            longest_pause_s = drain([worker], units)
            figures = {
                "units": units,
                "events_per_cpu_second": round(events / (worker.meter.cpu_seconds() - before)),
                "longest_pause_s": round(longest_pause_s, 2),
                "peak_memory_mb": round(worker.meter.peak_memory_bytes / 1e6),
            }
            time.sleep(5)
            figures["memory_mb"] = round(worker.meter.sample_memory() / 1e6)
            for role in ("shards", "decisions", "tallies", "snapshots"):
                figures[f"{role}_bytes_per_event"] = round(topic_bytes(kafka.directory, role) / events, 2)
        for ending in ("sigterm", "kill_9"):
            started = time.perf_counter()
            with Worker(*options) as worker:
                worker.wait_for("decisions", lambda: serves_every_shard(worker))
                figures[f"serving_after_{ending}_s"] = round(time.perf_counter() - started, 1)
                figures["memory_after_restart_mb"] = round(worker.meter.sample_memory() / 1e6)
                worker.kill()
    return figures


def units_5m():
    return _at_size(5)


def units_10m():
    return _at_size(10)


def units_50m():
    return _at_size(50)


def second_worker():
    backlog, cpu_seconds = Backlog(5_000_000, Shape(), seed=1), {}
    for count in (1, 2):
        with LocalKafka() as kafka, contextlib.ExitStack() as stack:
            options = ["--broker", kafka.address, "--session-timeout", "60"]
            workers = [stack.enter_context(Worker(kafka.directory, Shape(), options)) for _ in range(count)]
            for worker in workers * 2:  # twice, since the second to join makes the first rebalance
                worker.wait_for("/readyz", worker.is_ready)
            with contextlib.ExitStack() as freeze:
                for worker in workers:
                    freeze.enter_context(worker.meter.frozen())
                load(kafka.address, PREFIX, backlog.batches)
                before = [worker.meter.cpu_seconds() for worker in workers]
            drain(workers, len(backlog.units))
            cpu_seconds[count] = [w.meter.cpu_seconds() - at for w, at in zip(workers, before, strict=True)]
    return {
        "shares": [round(each / sum(cpu_seconds[2]), 2) for each in cpu_seconds[2]],
        "cpu_over_one_worker": round(sum(cpu_seconds[2]) / sum(cpu_seconds[1]), 2),
    }


if __name__ == "__main__":
    run_chosen("scale.json", second_worker, units_5m, units_10m, units_50m)
