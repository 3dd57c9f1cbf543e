"""Give armstream and its peers the same traffic, and write what it cost each to build/bench.json.

backlog             150-byte events that wait, with windows of seconds. Two smaller backlogs warm up.
live                The same events at steady rates: a warm-up, and then each rate in turn.
production_backlog  Segment's calls of 1 KB, 95% of which match nothing, for 50 experiments with segments,
production_live     and millions of windows that stay open for days.

CPU is that of a contestant's whole process tree, and `jit_share` is the part that a JVM spent compiling.
Decisions and totals are checked against a recount before its figures count.

The peers' job is a little easier than armstream's. They draw with fixed propensities and learn nothing,
and they rely on every topic being keyed by unit and on each unit being in one experiment.
On the JVM they are tuned for CPU alone: their peak memory is the heap that they are given.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tools.benchmarks import jvm, parts, recount, steady
from tools.benchmarks.backlog import GRACE_MS, PARTITIONS, UNITS_PER_MS, WINDOW_MS, Backlog, Shape
from tools.benchmarks.contestants import CONTESTANTS
from tools.benchmarks.production import ProductionShape, ProductionTraffic
from tools.kafka.local import BUILD, KafkaUnavailable

# A JVM recompiles much of its code when load resumes after a pause, so one warm-up is too few.
ROUND_SHARES = (0.2, 0.2, 1)
WARM_UP_EVENTS_PER_S = 20_000
# By then the windows that close are those of the new rate.
LEAD_IN_S = (WINDOW_MS + GRACE_MS) / 1000 + 1
PRODUCTION_LEAD_IN_S = 3
KEY_PREFIXES = {
    "backlog": "",
    "live": "live_",
    "production_backlog": "production_",
    "production_live": "production_live_",
}

Measure = Callable[[parts.Entry], dict[Any, Any]]


def _shape(options: argparse.Namespace) -> Shape:
    return Shape(options.experiments, options.arms, options.batch_records)


def _phases(options: argparse.Namespace, lead_in_s: float) -> list[steady.Phase]:
    warm_up = steady.Phase(WARM_UP_EVENTS_PER_S, options.warm_up, 0)
    return [warm_up, *(steady.Phase(rate, lead_in_s, options.seconds) for rate in options.rates)]


def backlog(options: argparse.Namespace) -> Measure:
    @functools.lru_cache(maxsize=1)
    def rounds(events: float) -> list[Backlog]:
        """They share no unit."""
        return [
            Backlog(round(events * share), _shape(options), len(ROUND_SHARES) * options.seed + index)
            for index, share in enumerate(ROUND_SHARES)
        ]

    return lambda entry: parts.backlog(
        entry, rounds(options.events * CONTESTANTS[entry.contestant].backlog_share)
    )


def live(options: argparse.Namespace) -> Measure:
    traffic = steady.SteadyTraffic(_phases(options, LEAD_IN_S), _shape(options), options.seed)
    return lambda entry: parts.live(entry, traffic)


def production_backlog(options: argparse.Namespace) -> Measure:
    edges = np.cumsum([0, *(round(options.calls * share) for share in ROUND_SHARES)]).tolist()
    traffic = ProductionTraffic(options.open_windows, np.arange(edges[-1]) // UNITS_PER_MS, options.seed)
    calls = [traffic.calls(*span) for span in itertools.pairwise(edges)]
    rounds = [(each, traffic.as_backlog(each)) for each in calls]
    return lambda entry: parts.production_backlog(entry, traffic, rounds)


def production_live(options: argparse.Namespace) -> Measure:
    phases = _phases(options, PRODUCTION_LEAD_IN_S)
    traffic = ProductionTraffic(
        options.open_windows, steady.spread(phases, steady.events_of(phases)), options.seed
    )
    schedule = traffic.as_schedule(phases)
    return lambda entry: parts.production_live(entry, traffic, schedule)


# Each makes its traffic once, and returns what measures a contestant on it.
PARTS = {prepare.__name__: prepare for prepare in (backlog, live, production_backlog, production_live)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument(
        "--events", type=int, default=5_000_000, help="of the backlog; slow peers get a share"
    )
    parser.add_argument("--calls", type=int, default=3_000_000, help="of the production backlog")
    parser.add_argument("--open-windows", type=int, default=2_000_000, help="before the production parts")
    parser.add_argument(
        "--rates", nargs="+", type=int, default=[2_000, 20_000, 60_000], help="events a second"
    )
    parser.add_argument("--seconds", type=float, default=15, help="measured at each rate")
    parser.add_argument("--warm-up", type=float, default=40, help="seconds, before the first rate")
    parser.add_argument("--experiments", type=int, default=Shape.experiments, help="of backlog and live")
    parser.add_argument("--arms", type=int, default=Shape.arms, help="of backlog and live")
    parser.add_argument("--batch-records", type=int, default=Shape.batch_records, help="of the backlog")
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
    if not any(entries_of(part, options) for part in options.parts):
        parser.error(f"none of {options.contestants} runs any of {options.parts}")
    return options


def entries_of(part: str, options: argparse.Namespace) -> list[parts.Entry]:
    return [
        parts.Entry(name, part, {setting: value for whose, setting, value in options.tune if whose == name})
        for name in options.contestants
        if part in CONTESTANTS[name].tunings
    ]


def new_report(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "version": 1,
        "shape": dataclasses.asdict(_shape(options)) | {"partitions": PARTITIONS, "seed": options.seed},
        "production_shape": dataclasses.asdict(ProductionShape()) | {"open_windows": options.open_windows},
        "live_load": {"step_ms": steady.STEP_MS, "warm_up_s": options.warm_up, "measured_s": options.seconds},
        "machine": {
            "platform": platform.platform(),
            "python": platform.python_version(),
            "jdk": jvm.newest_jdk().name,
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
            "load_average_at_start": round(os.getloadavg()[0], 2),
        },
        "part_seconds": {},
    }


def record(report: dict[str, Any], entry: parts.Entry, figures: dict[Any, Any]) -> None:
    """Under each figure's name, then the rate if it is live, and then the contestant."""
    prefix, name = KEY_PREFIXES[entry.part], entry.contestant
    report.setdefault(f"{prefix}tuning", {})[name] = entry.tuning
    for rate, own in figures.items() if entry.part.endswith("live") else [(None, figures)]:
        for figure, value in own.items():
            table = report.setdefault(prefix + figure, {})
            (table.setdefault(str(rate), {}) if rate else table)[name] = value
        row = "  ".join(f"{figure} {value:,}" for figure, value in own.items())
        print(f"    {f'{rate:6,} a second:  ' if rate else ''}{row}", flush=True)


def main() -> None:
    options, started = parse_options(), time.monotonic()
    report = new_report(options)
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def announce(what: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - started), 60)
        print(f"{minutes}:{seconds:02} {what}", flush=True)

    for part in options.parts:
        if entries := entries_of(part, options):
            announce(f"{part}: making the traffic")
            part_started, measure = time.monotonic(), PARTS[part](options)
            for entry in entries:
                announce(f"{part}: {entry.contestant}")
                record(report, entry, measure(entry))
                report["part_seconds"][part] = round(time.monotonic() - part_started)
                options.out.write_text(json.dumps(report, indent=2) + "\n")
    announce(f"done: {options.out}")


if __name__ == "__main__":
    try:
        main()
    except (KafkaUnavailable, recount.WrongOutput) as error:
        sys.exit(f"{type(error).__name__}: {error}")
