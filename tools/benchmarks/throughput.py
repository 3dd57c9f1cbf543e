"""Drain the same backlog with armstream and with its peers, and write the rates to build/bench.json.

Each contestant has a fresh broker and goes through the same steps:

1. It starts, and drains two warm-up backlogs of a fifth of the size, each through to its last window.
2. It is frozen while the real backlog is loaded, so that it finds all of it waiting.
3. It is timed, as the CPU of its whole process tree, until every decision is on the decisions topic and
   its totals hold every unit. What it then still spends, as on a last commit, is `trailing_cpu_seconds`.
4. It is stopped, and its decisions and totals are checked against a recount.

The peers' job is a little easier than armstream's. They draw with fixed propensities and learn nothing,
and they rely on both topics being keyed by unit and on each unit being in one experiment.
Kafka Streams is tuned for speed alone: its peak memory is the heap that it is given, not the least it needs.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import platform
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil
from kafka import KafkaConsumer, TopicPartition

from tools.benchmarks import recount
from tools.benchmarks.backlog import GRACE_MS, PARTITIONS, WINDOW_MS, Backlog, Shape, create_topics, load
from tools.benchmarks.contestants import COMMIT_INTERVAL_S, CONTESTANTS, PREFIX, Arena, Running
from tools.kafka.local import BUILD, KafkaUnavailable, LocalKafka

# A JVM recompiles much of its code when load resumes after a pause, so one warm-up is too few.
ROUND_SHARES = (0.2, 0.2, 1)
TICK_DELAY_S = (WINDOW_MS + GRACE_MS) / 1000 + 0.6
DECISIONS = f"{PREFIX}.decisions"


@functools.lru_cache(maxsize=1)
def backlogs(events: int, shape: Shape, seed: int) -> list[Backlog]:
    """The warm-ups and then the real backlog, which share no unit."""
    return [
        Backlog(round(events * share), shape, len(ROUND_SHARES) * seed + index)
        for index, share in enumerate(ROUND_SHARES)
    ]


def drain(
    running: Running, broker: str, backlog: Backlog, earlier: list[Backlog], prefix: str = PREFIX
) -> dict[str, float]:
    """Put a backlog in front of a contestant that has finished the `earlier` ones, and time it."""
    program, meter = running.program, running.program.meter
    exposures = sum(len(each.exposures.unit) for each in [*earlier, backlog])
    units = sum(len(each.units) for each in [*earlier, backlog])
    partitions = [TopicPartition(f"{prefix}.decisions", partition) for partition in range(PARTITIONS)]
    ticks = threading.Timer(TICK_DELAY_S, load, (broker, prefix, backlog.ticks))

    with contextlib.ExitStack() as cleanup:
        consumer = cleanup.enter_context(contextlib.closing(KafkaConsumer(bootstrap_servers=broker)))
        cleanup.callback(ticks.cancel)
        load_start = time.monotonic()
        with meter.frozen():
            load(broker, prefix, backlog.batches)
            cpu_start, wall_start = meter.cpu_seconds(), time.monotonic()
        ticks.start()
        program.wait_for("decisions", lambda: sum(consumer.end_offsets(partitions).values()) >= exposures)
        program.wait_for("windows to close", lambda: bool(running.totals()[..., 0].sum() >= units))
        cpu_end, wall_end = meter.cpu_seconds(), time.monotonic()

    meter.wait_until_quiet(at_least_s=COMMIT_INTERVAL_S)
    return {
        "events_per_cpu_second": round(backlog.events / (cpu_end - cpu_start)),
        "events_per_wall_second": round(backlog.events / (wall_end - wall_start)),
        "peak_memory_mb": round(meter.peak_memory_bytes / 1e6),
        "events": backlog.events,
        "cpu_seconds": round(cpu_end - cpu_start, 2),
        "trailing_cpu_seconds": round(meter.cpu_seconds() - cpu_end, 2),
        "frozen_seconds": round(wall_start - load_start, 2),
    }


def measure(name: str, events: int, shape: Shape, seed: int, tuning: dict[str, str]) -> dict[str, Any]:
    """One contestant's figures, once its output has passed the recount."""
    contestant = CONTESTANTS[name]
    rounds = backlogs(round(events * contestant.backlog_share), shape, seed)
    with LocalKafka() as kafka:
        create_topics(kafka.address, PREFIX, ["exposures", "outcomes", "decisions"])
        arena = Arena(kafka.address, kafka.directory / name, shape, contestant.tuning | tuning)
        arena.directory.mkdir()
        with contestant.start(arena) as running:
            for index, backlog in enumerate(rounds):
                figures = drain(running, kafka.address, backlog, earlier=rounds[:index])
            totals = running.totals()
        recount.check(rounds, recount.read_decisions(kafka.address, DECISIONS), totals)
    return figures | {"tuning": arena.tuning}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--events", type=int, default=5_000_000, help="slow peers get a share of these")
    parser.add_argument("--experiments", type=int, default=Shape.experiments)
    parser.add_argument("--arms", type=int, default=Shape.arms)
    parser.add_argument("--batch-records", type=int, default=Shape.batch_records, help="per producer batch")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--tune",
        nargs=3,
        action="append",
        default=[],
        metavar=("CONTESTANT", "SETTING", "VALUE"),
        help="such as: kafka_streams store rocksdb",
    )
    parser.add_argument("--out", type=Path, default=BUILD / "bench.json")
    options = parser.parse_args()
    for name, _, _ in options.tune:
        if name not in options.contestants:
            parser.error(f"--tune names {name}, which is not among {options.contestants}")
    return options


def main() -> None:
    options = parse_options()
    shape = Shape(options.experiments, options.arms, options.batch_records)
    report: dict[str, Any] = {
        "version": 1,
        "shape": dataclasses.asdict(shape) | {"partitions": PARTITIONS, "seed": options.seed},
        "machine": {
            "platform": platform.platform(),
            "python": platform.python_version(),
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
            "load_average_at_start": round(os.getloadavg()[0], 2),
        },
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{'':14}{'events':>12}{'per CPU-second':>16}{'per second':>12}{'peak MB':>9}", flush=True)
    for name in options.contestants:
        tuning = {setting: value for contestant, setting, value in options.tune if contestant == name}
        figures = measure(name, options.events, shape, options.seed, tuning)
        for figure, value in figures.items():
            report.setdefault(figure, {})[name] = value
        options.out.write_text(json.dumps(report, indent=2) + "\n")
        row = "{events:12,}{events_per_cpu_second:16,}{events_per_wall_second:12,}{peak_memory_mb:9,}"
        print(f"{name:14}{row.format(**figures)}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (KafkaUnavailable, recount.WrongOutput) as error:
        sys.exit(f"{type(error).__name__}: {error}")
