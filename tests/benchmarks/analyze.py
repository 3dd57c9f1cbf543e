"""Rows a second for `analyze`, by format and size: python -m tests.benchmarks.analyze [--rows N]"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from stream_app.analysis import analyze

FORMATS = ("csv", "jsonl", "parquet")
REPEATS = 3


def write_logs(folder, rows):
    random = np.random.default_rng(0)
    chances = random.dirichlet([8] * 4, size=100).repeat(-(-rows // 100), axis=0)[:rows]
    arm = (random.random((rows, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    table = pa.table(
        {
            "unit": np.arange(rows),
            "arm": pa.array(["control", "green", "blue", "red"]).take(arm),
            "click": (random.random(rows) < 0.03 + 0.005 * arm).astype(np.int64),
            "propensity": chances[np.arange(rows), arm].round(6),
        }
    )
    pyarrow.csv.write_csv(table, folder / "log.csv")
    pyarrow.parquet.write_table(table, folder / "log.parquet")
    with (folder / "log.jsonl").open("wb") as file:
        for batch in table.to_batches(100_000):
            file.write(msgspec.json.Encoder().encode_lines(batch.to_pylist()))


def measure(path, propensity):
    """The least CPU time of the repeats, over all threads, and the process's peak memory in MB."""
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        result = analyze(path, arm="arm", reward="click", propensity=propensity)
        seconds.append(time.process_time() - start)
    assert result.effects[2].lower < 0.015 < result.effects[2].upper
    return min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="the small size; the large is ten times it")
    small = parser.parse_args().rows
    print("format        rows  propensity  million rows a CPU second  peak MB")
    # A process for each step, so that each peak is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for rows in (small, 10 * small):
            with tempfile.TemporaryDirectory() as folder:
                pool.submit(write_logs, Path(folder), rows).result()
                for name in FORMATS:
                    for propensity in (None, "propensity"):
                        seconds, peak = pool.submit(measure, Path(folder, f"log.{name}"), propensity).result()
                        weighted = "yes" if propensity else "no"
                        print(f"{name:8}{rows:10,}{weighted:>12}{rows / seconds / 1e6:27.1f}{peak:9.0f}")


if __name__ == "__main__":
    main()
