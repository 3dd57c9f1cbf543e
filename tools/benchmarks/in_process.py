"""The embedded runtime in batches over HTTP, and the Python API beside River and MABWiser.

The peers choose an arm and learn from its reward. They keep no unit, window, log or interval.
"""

import json
import random
import subprocess
import sys
import time
import urllib.request
import uuid

from stream_app import Experiment, Outcome
from tools.benchmarks.figures import run_chosen
from tools.benchmarks.latency import running
from tools.benchmarks.peers.bandit_libraries import BATCH_UNITS, RATES
from tools.kafka.local import BUILD, REPO

PEER_VERSIONS = ("mabwiser==2.7.4", "river==0.28.0")
SIZES = {"one_by_one": (5_000, 50_000), "batches": (100_000, 1_000_000)}


def embedded_batches():
    def post(path, events):
        urllib.request.urlopen(worker.url + path, events, timeout=60).close()

    figures = {}
    for units in SIZES["batches"]:
        bodies = []
        for _ in range(units // BATCH_UNITS):
            ids = [str(uuid.uuid4()) for _ in range(BATCH_UNITS)]
            exposures = [{"experiment": "checkout-0", "unit": unit} for unit in ids]
            outcomes = [
                {"unit": unit, "metric": "purchase", "id": unit} for unit in ids[: BATCH_UNITS * 3 // 10]
            ]
            bodies += [
                ("/v1/assign", json.dumps(exposures).encode()),
                ("/v1/outcomes", json.dumps(outcomes).encode()),
            ]
        with running(on_kafka=False) as (worker, _, stored):
            started = time.perf_counter()
            for request in bodies:
                post(*request)
            rate = 1.3 * units / (time.perf_counter() - started)
            size = sum(file.stat().st_size for file in stored.iterdir()) / (1.3 * units)
        figures[units] = {"events_per_second": round(rate), "bytes_per_event": round(size)}
    return figures


def _armstream(style: str, units: int) -> int:
    rng, started = random.Random(1), time.perf_counter()
    with Experiment("page", list(RATES), ["click"], "1m") as experiment:
        for first in range(0, units, BATCH_UNITS):
            batch = range(first, first + BATCH_UNITS)
            if style == "batches":
                decisions = experiment.assign_many(batch)
                experiment.track_many(
                    Outcome(d.unit, "click") for d in decisions if rng.random() < RATES[d.arm]
                )
            else:
                for unit in batch:
                    if rng.random() < RATES[experiment.assign(unit).arm]:
                        experiment.track(unit, "click")
            experiment.skip()
        assert experiment.status().closed == units
    return round(units / (time.perf_counter() - started))


def python_api():
    """Units a second."""
    python = BUILD / "bandits-venv/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_VERSIONS], check=True)
    _armstream("batches", BATCH_UNITS)  # loads the compiled loops
    figures = {}
    for style, sizes in SIZES.items():
        for units in sizes:
            command = [python, "-m", "tools.benchmarks.peers.bandit_libraries", style, str(units)]
            peers = json.loads(subprocess.run(command, cwd=REPO, check=True, capture_output=True).stdout)
            figures[f"{style} {units}"] = {"armstream": _armstream(style, units), **peers}
    return figures


if __name__ == "__main__":
    run_chosen("in_process.json", embedded_batches, python_api)
