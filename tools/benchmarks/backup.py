"""Times backup and restore on both runtimes, at one size and at ten times it.

python -m tools.benchmarks.backup [--units 1000000] [--shards 8] [--no-broker]

Each figure is one whole command in a new process: its CPU time, loading included, and its peak memory.
"""

import argparse
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from stream_app.engine.log.records import Apply
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import FILE_NAME, Store
from tools.benchmarks.audit import measure
from tools.benchmarks.figures import run_at_two_sizes
from tools.support.shop import START_MS
from tools.support.workers import new_prefix

ROUNDS = 200
ROUND_MS = 60_000
OUTCOME_SHARE = 0.1
CONFIG = f"""
[experiments.checkout]
arms = ["control", "green", "blue"]
metrics = [{{ name = "revenue", kind = "sum", range = [0, 500] }}]
window = "{ROUNDS * ROUND_MS // 5}ms"
grace = "1s"
"""


def fill(folder, units, shards):
    """At the end a fifth of the units have an open window. A tenth of all have had an outcome."""
    rng = random.Random(1)
    with closing(Store(folder, create=True, shards=shards)) as store:
        pipeline = Pipeline(store)
        pipeline.execute(Apply(START_MS, parse_definitions(CONFIG).experiments))
        for now_ms in range(START_MS, START_MS + ROUNDS * ROUND_MS, ROUND_MS):
            ids = [b"%032x" % rng.getrandbits(128) for _ in range(units // ROUNDS)]
            pipeline.assign([b'{"experiment":"checkout","unit":"%s"}' % unit for unit in ids], now_ms)
            buyers = ids[: int(len(ids) * OUTCOME_SHARE)]
            order = b'{"unit":"%s","metric":"revenue","value":%.2f,"id":"order-%s"}'
            pipeline.record([order % (unit, rng.uniform(1, 200), unit) for unit in buyers], now_ms)
            pipeline.advance(now_ms)


def measure_size(units, shards, kafka):
    with tempfile.TemporaryDirectory() as name:
        folder, backup = Path(name, "data"), Path(name, "backup")
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(fill, folder, units, shards).result()
        source = "backup", "--data-dir", folder, "--out"
        commands = {
            "back up a folder": (*source, backup),
            "restore to a folder": ("restore", backup, "--data-dir", Path(name, "restored")),
            "back up a folder into twice the shards": (*source, Path(name, "split"), "--shards", 2 * shards),
        }
        if kafka:
            broker = "--broker", kafka.address, "--topic-prefix", new_prefix()
            commands["restore to a broker"] = "restore", backup, *broker
            commands["back up a broker"] = "backup", *broker, "--out", Path(name, "other")
        for job, arguments in commands.items():
            yield {"job": job, "units": units, **measure(*arguments)}
        sizes = {"backup_mb": backup, "folder_mb": folder / FILE_NAME}
        yield {"job": "sizes", "units": units} | {
            k: round(p.stat().st_size / 1e6, 1) for k, p in sizes.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--units", type=int, default=1_000_000, help="the smaller size")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--no-broker", action="store_true")
    options = parser.parse_args()
    run_at_two_sizes(
        "bench-backup.json",
        lambda size, kafka: measure_size(size, options.shards, kafka),
        options.units,
        options.no_broker,
    )


if __name__ == "__main__":
    main()
