"""Times export and replay from a data folder, a broker and an archive, at one size and at ten times it.

python -m tools.benchmarks.audit [--events 500000] [--block 1000] [--no-broker]

Each figure is one whole command in a new process: its CPU time, loading included, and its peak memory.
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from stream_app.audit.folder import FolderLogs
from stream_app.cli.options import Target
from stream_app.engine.log.records import Apply
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from tools.benchmarks.figures import run_at_two_sizes
from tools.kafka.loading import append, load_logs
from tools.support.shop import CONFIG, START_MS
from tools.support.workers import ARMSTREAM, new_prefix

SHARDS = 8
EVENTS_A_SECOND = 50_000
WATERMARK_MS = 250
RETURNING_SHARE = 0.1
OUTCOME_SHARE = 0.3


def fill(folder, events, block):
    """UUID units; a tenth return and three tenths have an outcome with an id. Returns the events logged."""
    rng, sent, advanced_ms = random.Random(1), 0, START_MS
    with closing(Store(folder, create=True, shards=SHARDS)) as store:
        pipeline = Pipeline(store)
        pipeline.execute(Apply(START_MS, parse_definitions(CONFIG).experiments))
        while sent < events:
            now_ms = START_MS + sent * 1000 // EVENTS_A_SECOND
            units = [str(uuid.UUID(int=rng.getrandbits(128))).encode() for _ in range(block * SHARDS)]
            visitors = units + [unit for unit in units if rng.random() < RETURNING_SHARE]
            buyers = [unit for unit in units if rng.random() < OUTCOME_SHARE]
            pipeline.assign([b'{"experiment":"checkout","unit":"%s"}' % unit for unit in visitors], now_ms)
            outcome = b'{"unit":"%s","metric":"%s","value":19.9,"id":"order-%d"}'
            metrics = b"purchase", b"revenue"
            pipeline.record([outcome % (u, metrics[n % 2], sent + n) for n, u in enumerate(buyers)], now_ms)
            sent += len(visitors) + len(buyers)
            if now_ms - advanced_ms >= WATERMARK_MS:
                pipeline.advance(advanced_ms := now_ms)
        pipeline.advance(now_ms + 60_000)
    return sent


def copy_to_broker(folder, address):
    """Returns the options that name the copy."""
    prefix = new_prefix()
    target = Target(address, topic_prefix=prefix)
    with closing(Store(folder)) as store, target.open(create=True, shards=SHARDS) as deployment:
        logs = FolderLogs(store)
        load_logs(deployment, logs)
        for shard in range(SHARDS):
            lines = (line for entry in logs.read("decisions", shard) for line in entry.data.splitlines())
            append(deployment, "decisions", lines, shard)
    return "--broker", address, "--topic-prefix", prefix


def measure(*arguments):
    with tempfile.TemporaryFile() as out:
        started = time.monotonic()
        process = subprocess.Popen([*ARMSTREAM, *map(str, arguments), "--json"], stdout=out, stderr=out)
        process.returncode, usage = os.wait4(process.pid, 0)[1:]
        out.seek(0)
        assert process.returncode == 0, out.read().decode()
    return {
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 2),
        "wall_s": round(time.monotonic() - started, 2),
        "peak_mb": usage.ru_maxrss // 1024,
    }


def measure_size(events, block, kafka):
    with tempfile.TemporaryDirectory() as name:
        folder, archive = Path(name, "data"), Path(name, "archive")
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            events = pool.submit(fill, folder, events, block).result()
            broker = kafka and pool.submit(copy_to_broker, folder, kafka.address).result()
        commands = {
            "export from a folder": ("export", "--data-dir", folder, "--out", archive),
            "replay a folder": ("replay", "--data-dir", folder),
            "replay an archive": ("replay", archive),
            "explain from an archive": ("explain", "checkout", "u1", "--archive", archive),
            "status of an archive": ("status", "--archive", archive),
        }
        if broker:
            commands["export from a broker"] = "export", *broker, "--out", Path(name, "other")
            commands["replay a broker"] = "replay", *broker
        for job, arguments in commands.items():
            result = {"job": job, "events": events, **measure(*arguments)}
            yield result | {"events_per_cpu_s": round(events / result["cpu_s"])}
        size = sum(path.stat().st_size for path in archive.rglob("*.parquet"))
        yield {"job": "the archive's size", "events": events, "bytes_per_event": round(size / events)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=500_000, help="the smaller size")
    parser.add_argument("--block", type=int, default=1_000, help="new units in a block of the shard log")
    parser.add_argument("--no-broker", action="store_true")
    options = parser.parse_args()
    run_at_two_sizes(
        "bench-audit.json",
        lambda size, kafka: measure_size(size, options.block, kafka),
        options.events,
        options.no_broker,
    )


if __name__ == "__main__":
    main()
