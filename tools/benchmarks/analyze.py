"""The widths of `analyze`'s intervals, and its speed: python -m tools.benchmarks.analyze [--rows N]"""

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
ROWS_A_UNIT = 5
SPEED_CASES = {
    "rows": {"independent_rows": True, "split": "even"},
    "propensity": {"independent_rows": True, "propensity": "propensity"},
    "unit": {"unit": "unit", "split": "even", "reward_range": (0, ROWS_A_UNIT)},
}
WIDTH_UNITS = 20_000
# Each arm's chances in the log's first and second half, one conversion's worth, and options to compare.
WIDTH_CASES = {
    "even split": ([[0.5, 0.5]] * 2, 1, {"split": "even", "reward_range": (0, 1)}),
    "90/10 split": ([[0.9, 0.1]] * 2, 1, {"split": {"0": 9, "1": 1}, "reward_range": (0, 1)}),
    "even split, revenue": ([[0.5, 0.5]] * 2, 100, {"split": "even", "reward_range": (0, 100)}),
    "propensities, 2 arms": ([[0.7, 0.3], [0.3, 0.7]], 1, {"min_propensity": 0.3}),
    "propensities, 3 arms": ([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]], 1, {"min_propensity": 0.2}),
}


def draw_arms(random, chances):
    arm = (random.random((len(chances), 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return arm, chances[np.arange(len(arm)), arm]


def print_widths(path):
    """Against a 95% z-interval for the first pair alone, read once."""
    print("width over a z-interval's  default  with options")
    for name, (halves, worth, options) in WIDTH_CASES.items():
        random = np.random.default_rng(0)
        arm, propensity = draw_arms(random, np.repeat(halves, WIDTH_UNITS // 2, axis=0))
        reward = (random.random(WIDTH_UNITS) < 0.05) * worth
        columns = {"arm": arm, "reward": reward} | ({} if "split" in options else {"propensity": propensity})
        pyarrow.parquet.write_table(pa.table(columns), path)
        z_width = 2 * 1.96 * np.sqrt(reward.var() * (propensity[arm < 2] ** -2).sum()) / WIDTH_UNITS
        effects = [analyze(path, **{c: c for c in columns}, **given).effects[0] for given in ({}, options)]
        default, informed = ((effect.upper - effect.lower) / z_width for effect in effects)
        print(f"{name:25}{default:9.1f}{informed:14.1f}")


def write_logs(folder, rows):
    random = np.random.default_rng(0)
    chances = random.dirichlet([8] * 4, size=100).repeat(-(-rows // 100), axis=0)[:rows]
    draws = draw_arms(random, chances[::ROWS_A_UNIT])
    arm, propensity = (each.repeat(ROWS_A_UNIT)[:rows] for each in draws)
    table = pa.table(
        {
            "unit": np.arange(rows) // ROWS_A_UNIT,
            "arm": pa.array(["control", "green", "blue", "red"]).take(arm),
            "click": (random.random(rows) < 0.03 + 0.005 * arm).astype(np.int64),
            "propensity": propensity.round(6),
        }
    )
    pyarrow.csv.write_csv(table, folder / "log.csv")
    pyarrow.parquet.write_table(table, folder / "log.parquet")
    with (folder / "log.jsonl").open("wb") as file:
        for batch in table.to_batches(100_000):
            file.write(msgspec.json.Encoder().encode_lines(batch.to_pylist()))


def measure(path, options):
    """The least CPU time of the repeats, over all threads, and the process's peak memory in MB."""
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        result = analyze(path, arm="arm", reward="click", **options)
        seconds.append(time.process_time() - start)
    assert (
        result.effects[2].lower < 0.015 * (ROWS_A_UNIT if "unit" in options else 1) < result.effects[2].upper
    )
    return min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="the small size; the large is ten times it")
    small = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        print_widths(Path(folder, "log.parquet"))
    print("\nformat        rows     read as  million rows a CPU second  peak MB")
    # A process for each step, so that each peak is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for rows in (small, 10 * small):
            with tempfile.TemporaryDirectory() as folder:
                pool.submit(write_logs, Path(folder), rows).result()
                for name in FORMATS:
                    for case, options in SPEED_CASES.items():
                        seconds, peak = pool.submit(measure, Path(folder, f"log.{name}"), options).result()
                        print(f"{name:8}{rows:10,}{case:>12}{rows / seconds / 1e6:27.1f}{peak:9.0f}")


if __name__ == "__main__":
    main()
