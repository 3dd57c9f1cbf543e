"""Disk, memory and restart time of a data folder over a simulated year, with and without a retention.

An experiment with a 7-day window starts every 5 days, and ends after 20.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Change, Save
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from stream_app.runtime.warm_up import warm_up
from stream_app.upkeep.cutting import cut
from stream_app.upkeep.retention import Retention
from tools.benchmarks.figures import peak_mb
from tools.support.rig import T0, design

DAY_MS = 86_400_000
STEP_MS = DAY_MS // 4
START_EVERY_DAYS, RUN_DAYS, MONTH_DAYS = 5, 20, 30


def live(folder, days, units_a_day, retention):
    """Yields each day's number when it ends."""
    rng, cut_at = random.Random(0), -1
    with closing(Store(folder, create=True, shards=2)) as store:
        pipeline = Pipeline(store)
        for day in range(days):
            starts = range(day - day % START_EVERY_DAYS, day - RUN_DAYS, -START_EVERY_DAYS)
            running = [f"test-{start}" for start in starts if start >= 0]
            if day % START_EVERY_DAYS == 0:
                pipeline.execute(Apply(T0 + day * DAY_MS, [design(running[0], window="7d")]))
                if day >= RUN_DAYS:
                    pipeline.execute(Change(T0 + day * DAY_MS, f"test-{day - RUN_DAYS}", "shipped", "green"))
            for now_ms in range(T0 + day * DAY_MS, T0 + (day + 1) * DAY_MS, STEP_MS):
                _serve(pipeline, rng, running, units_a_day * STEP_MS // DAY_MS, now_ms)
                if retention.save_is_due(pipeline.table.retention, now_ms):
                    EmbeddedDeployment(store).append(pack(Save(now_ms, retention.duration_ms)))
                pipeline.advance(now_ms)
                if (position := retention.place_to_cut(pipeline.table.retention, now_ms)) > cut_at:
                    with EmbeddedDeployment(Store(folder)) as deployment:
                        cut(deployment, cut_at := position)
            yield day + 1


def _serve(pipeline, rng, running, count, now_ms):
    units = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(count)]
    exposures = [{"experiment": rng.choice(running), "unit": unit} for unit in units]
    pipeline.assign([json.dumps(each).encode() for each in exposures], now_ms)
    orders = [{"unit": unit, "metric": "purchase", "id": unit} for unit in units if rng.random() < 0.2]
    pipeline.record([json.dumps(each).encode() for each in orders], now_ms)


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def _restart(folder):
    """In a new process, beside the one that holds the folder."""
    warm_up()
    store, started = Store(folder), time.process_time()
    store.lock = lambda: None
    Pipeline(store)
    print(f"{time.process_time() - started:.2f} | {peak_mb()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=360)
    parser.add_argument("--units-a-day", type=int, default=20_000)
    parser.add_argument("--retention", default="30d", help='or "none"')
    parser.add_argument("--restart", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.restart:
        return _restart(given.restart)
    retention = Retention.parse(None if given.retention == "none" else given.retention)
    print("| Month | Disk, MB | Restart, CPU s | Its peak memory, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for day in live(Path(name), given.days, given.units_a_day, retention):
            if day % MONTH_DAYS == 0:
                command = [sys.executable, "-m", __spec__.name, "--restart", name]
                restart = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
                print(f"| {day // MONTH_DAYS} | {disk_bytes(Path(name)) / 1e6:.0f} | {restart} |", flush=True)
    return None


if __name__ == "__main__":
    main()
